"""The embedding, with window gather, transposition and instance norm in the product's loads.

Further programs of the same launch write the cycle's look-back Z for the layers.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.cycle import Cycle, gather, gather_twin
from carnet.kernels.dispatch import Operation, launch, precise
from carnet.kernels.language import begin, cdiv, jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.norm import EPSILON, load_statistics, store_statistics
from carnet.kernels.product import (
    add_product,
    gelu,
    lanes,
    load_tile,
    load_vector,
    locate,
    store_tile,
    strided,
)
from carnet.kernels.tiles import row_tile, tile_for
from carnet.kernels.window import Window, store_transposed, transposed, window_rows


class Embedded(NamedTuple):
    out: Tensor  # [B·C, d]
    active: Tensor  # its GELU
    normed: Tensor | None  # [B·C, T], the product's input
    statistics: Tensor | None  # [B·C, 2], each row's mean and deviation
    z: Tensor | None  # [B·C, T], if a cycle was given


def _twin(
    weight: Tensor,
    bias: Tensor,
    window: Window,
    *,
    norm: bool,
    cycle: Cycle | None = None,
    add: Tensor | None = None,
    dropout: Dropout | None = None,
    keep: bool = False,
) -> Embedded:
    """Embed each channel of `window` as a row, after instance norm if `norm`.

    Contiguous `add` [B·C, d] joins before the dropout.
    """
    x, statistics = window.by_row(precise(weight.dtype)), None
    if norm:
        mean = x.mean(1, keepdim=True)
        deviation = x.sub_(mean).square().mean(1, keepdim=True).add_(EPSILON).sqrt_()
        x, statistics = x.div_(deviation), torch.cat([mean, deviation], 1)
    x = x.to(weight.dtype)
    out = F.linear(x, weight, bias.to(x.dtype))
    out = drop_twin(out if add is None else out.add_(add), dropout)
    z = None if cycle is None else gather_twin(cycle, x.shape[1], x.dtype)
    return Embedded(out, F.gelu(out), x if keep else None, statistics, z)


@jit
def _normalised(source: tl.tuple, step: tl.tensor, stop: tl.tensor) -> tl.tensor:
    x = (transposed(source, step, stop) - source[3][:, None]) * source[4][:, None]
    return tl.where((step < stop)[None, :], x, 0.0)


@kernel
def _embed(
    weight: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    table: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    normed: tl.tensor,
    statistics: tl.tensor,
    z: tl.tensor,
    values: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    sample_stride: tl.tensor,
    step_stride: tl.tensor,
    channel_stride: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    W: tl.constexpr,
    ACROSS: tl.constexpr,
    EPSILON: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    DTYPE: tl.constexpr = weight.dtype.element_ty
    row, column = locate(ACROSS * BN, BM, BN)
    if z is not None:  # noqa: SIM102 (one test is made by the compiler, one by the program)
        if tl.program_id(0) % ACROSS == ACROSS - 1:
            for first in range(0, T, BK):
                step = first + tl.arange(0, BK)
                tile = gather(table, phase, row, rows, channels, step, W)
                store_tile(z, T, row, rows, step, T, tile)
            return
    leads = tl.program_id(0) % ACROSS == 0
    start, live, stride = window_rows(
        row, values, samples, rows, channels, sample_stride, step_stride, channel_stride
    )
    mean, scale = tl.zeros((BM,), tl.float32), tl.full((BM,), 1.0, tl.float32)
    if statistics is not None:
        # Summing differences from the first step keeps a constant channel's mean exact.
        mean = tl.load(start, live, 0.0).to(tl.float32)
        offset, square = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)
        for first in range(0, T, BK):
            x = _normalised((start, live, stride, mean, scale), first + tl.arange(0, BK), T)
            offset += tl.sum(x, 1)
        mean += offset / T
        for first in range(0, T, BK):
            x = _normalised((start, live, stride, mean, scale), first + tl.arange(0, BK), T)
            square += tl.sum(x * x, 1)
        deviation = tl.sqrt_rn(square / T + EPSILON)
        scale = 1 / deviation
        if leads:
            store_statistics(statistics, row, rows, mean, deviation)
    right, total = lanes(weight, column, N, T, 1), tl.zeros((BM, BN), tl.float32)
    for first in tl.range(0, T, BK, num_stages=1):
        step = first + tl.arange(0, BK)
        x = _normalised((start, live, stride, mean, scale), step, T)
        if normed is not None:
            store_tile(normed, T, row, tl.where(leads, rows, 0), step, T, x)
        total = add_product(total, x, strided(right, step, T), DTYPE)
    total += load_vector(bias, column, N)
    if add is not None:
        total += load_tile(add, N, row, rows, column, N)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    store_tile(out, N, row, rows, column, N, total)
    store_tile(active, N, row, rows, column, N, gelu(total, DTYPE))


def _launcher(
    weight: Tensor,
    bias: Tensor,
    window: Window,
    *,
    norm: bool,
    cycle: Cycle | None = None,
    add: Tensor | None = None,
    dropout: Dropout | None = None,
    keep: bool = False,
) -> Embedded:
    rows, (width, steps) = window.rows, weight.shape
    result = Embedded(
        weight.new_empty(rows, width),
        weight.new_empty(rows, width),
        weight.new_empty(rows, steps) if keep else None,
        weight.new_empty(rows, 2, dtype=torch.float32) if norm else None,
        weight.new_empty(rows, steps) if cycle else None,
    )
    tile = tile_for("gathering", rows, weight.dtype, width, steps)
    across = cdiv(width, tile.BN) + (cycle is not None)
    launch(
        _embed,
        (cdiv(rows, tile.BM) * across,),
        *(weight, bias, add, *(cycle or (None, None)), *result),
        **window.arguments(),
        **dropout_arguments(dropout),
        N=width,
        T=steps,
        W=len(cycle.table) if cycle else 0,
        ACROSS=across,
        EPSILON=EPSILON,
        **tile._asdict(),
    )
    return result


embed = Operation(_launcher, _twin)


def _backward_twin(
    d_normed: Tensor,
    normed: Tensor,
    statistics: Tensor | None,
    d_forecast: Tensor | None,
    forecast: Tensor | None,
    channels: int,
) -> Tensor:
    """The gradient of x [B, T, C], from that of the embedding's input `normed` [B·C, T].

    Where the statistics also rescale a forecast, their gradient has a share from `forecast`
    [B·C, H], the projection before rescaling, and from its gradient `d_forecast`.
    """
    d_x, steps = d_normed, normed.shape[1]
    if statistics is not None:
        shift, stretch = -d_x.sum(1, keepdim=True), -(d_x * normed).sum(1, keepdim=True)
        if d_forecast is not None and forecast is not None:
            shift += d_forecast.to(d_x.dtype).sum(1, keepdim=True)
            stretch += (d_forecast * forecast).sum(1, keepdim=True)
        d_x = (d_x + (shift + normed * stretch) / steps) / statistics[:, 1:]
    return d_x.view(-1, channels, steps).mT.contiguous()


@jit
def _moments(
    gradient: tl.tensor,
    value: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tuple:
    plain, paired = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    for first in range(0, N, BN):
        column = first + tl.arange(0, BN)
        tile = load_tile(gradient, N, row, rows, column, N)
        plain += tl.sum(tile, 1)
        paired += tl.sum(tile * load_tile(value, N, row, rows, column, N), 1)
    return plain, paired


@kernel
def _embed_backward(
    d_normed: tl.tensor,
    normed: tl.tensor,
    statistics: tl.tensor,
    d_forecast: tl.tensor,
    forecast: tl.tensor,
    d_x: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    T: tl.constexpr,
    H: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    if statistics is not None:
        shift, stretch = 0.0, 0.0
        if forecast is not None:
            shift, stretch = _moments(d_forecast, forecast, row, rows, H, BN)
        own_shift, own_stretch = _moments(d_normed, normed, row, rows, T, BN)
        shift, stretch = (shift - own_shift)[:, None] / T, (stretch - own_stretch)[:, None] / T
        deviation = load_statistics(statistics, row, rows)[1]
    for first in range(0, T, BN):
        step = first + tl.arange(0, BN)
        tile = load_tile(d_normed, T, row, rows, step, T)
        if statistics is not None:
            tile = (tile + shift + load_tile(normed, T, row, rows, step, T) * stretch) / deviation
        store_transposed(d_x, row, rows, channels, step, T, tile)


def _backward_launcher(
    d_normed: Tensor,
    normed: Tensor,
    statistics: Tensor | None,
    d_forecast: Tensor | None,
    forecast: Tensor | None,
    channels: int,
) -> Tensor:
    rows, steps = normed.shape
    d_x = d_normed.new_empty(rows // channels, steps, channels)
    tile = row_tile(rows, 32)
    launch(
        _embed_backward,
        (cdiv(rows, tile["BM"]),),
        *(d_normed, normed, statistics, d_forecast, forecast, d_x),
        *(rows, channels, steps, 0 if forecast is None else forecast.shape[1]),
        **tile,
    )
    return d_x


embed_backward = Operation(_backward_launcher, _backward_twin)
