"""The embedding. One launch reads and normalises the windows as rows, and a second multiplies.

Further programs of the first launch write the cycle's look-back Z for the layers.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.cycle import Cycle, gather, gather_twin
from carnet.kernels.dispatch import Operation, launch, precise
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.norm import EPSILON, load_statistics, store_statistics
from carnet.kernels.product import (
    gelu,
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    rounded,
    store_tile,
    weighted,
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
def _look_back(
    table: tl.tensor,
    phase: tl.tensor,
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
    T: tl.constexpr,
    W: tl.constexpr,
    EPSILON: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    if z is not None:  # noqa: SIM102 (one test is made by the compiler, one by the program)
        if tl.program_id(1) == 1:
            for first in range(0, T, BN):
                step = first + tl.arange(0, BN)
                tile = gather(table, phase, row, rows, channels, step, W)
                store_tile(z, T, row, rows, step, T, tile)
            return
    start, live, stride = window_rows(
        row, values, samples, rows, channels, sample_stride, step_stride, channel_stride
    )
    mean, scale = tl.zeros((BM,), tl.float32), tl.full((BM,), 1.0, tl.float32)
    if statistics is not None:
        # Summing differences from the first step keeps a constant channel's mean exact.
        mean = tl.load(start, live, 0.0).to(tl.float32)
        offset, square = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for first in range(0, T, BN):
            offset += _normalised((start, live, stride, mean, scale), first + tl.arange(0, BN), T)
        mean += tl.sum(offset, 1) / T
        for first in range(0, T, BN):
            x = _normalised((start, live, stride, mean, scale), first + tl.arange(0, BN), T)
            square += x * x
        deviation = tl.sqrt_rn(tl.sum(square, 1) / T + EPSILON)
        scale = 1 / deviation
    for first in range(0, T, BN):
        step = first + tl.arange(0, BN)
        x = _normalised((start, live, stride, mean, scale), step, T)
        store_tile(normed, T, row, rows, step, T, x)
    if statistics is not None:
        store_statistics(statistics, row, rows, mean, deviation)


@kernel
def _embed(
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, column = locate(N, BM, BN)
    total = weighted(lanes(normed, row, rows, T, 1), lanes(weight, column, N, T, 1), T, BK)
    total += load_vector(bias, column, N)
    if add is not None:
        total += load_tile(add, N, row, rows, column, N)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    total = rounded(total, out.dtype.element_ty)
    store_tile(out, N, row, rows, column, N, total)
    store_tile(active, N, row, rows, column, N, gelu(total, weight.dtype.element_ty))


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
    out, active, normed = (weight.new_empty(rows, n) for n in (width, width, steps))
    statistics = weight.new_empty(rows, 2, dtype=torch.float32) if norm else None
    z = weight.new_empty(rows, steps) if cycle else None
    tile = row_tile(rows, steps, 128)
    launch(
        _look_back,
        (cdiv(rows, tile["BM"]), 2 if cycle else 1),
        *(*(cycle or (None, None)), normed, statistics, z),
        **window.arguments(),
        T=steps,
        W=len(cycle.table) if cycle else 0,
        EPSILON=EPSILON,
        **tile,
    )
    tile = tile_for("product", rows, weight.dtype, width, steps)
    launch(
        _embed,
        grid_for(tile, rows, width),
        *(normed, weight, bias, add, out, active, rows, window.values.shape[2]),
        **dropout_arguments(dropout),
        N=width,
        T=steps,
        **tile,
    )
    return Embedded(out, active, normed if keep else None, statistics, z)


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
    tile = row_tile(rows, steps, 32)
    launch(
        _embed_backward,
        (cdiv(rows, tile["BM"]),),
        *(d_normed, normed, statistics, d_forecast, forecast, d_x),
        *(rows, channels, steps, 0 if forecast is None else forecast.shape[1]),
        **tile,
    )
    return d_x


embed_backward = Operation(_backward_launcher, _backward_twin)
