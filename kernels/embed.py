"""The embedding, with window gather, transposition and instance norm in the product's loads."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch, precise
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.norm import EPSILON, load_statistics, store_statistics
from carnet.kernels.product import (
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    store_tile,
    weighted,
)
from carnet.kernels.tiles import row_tile, tile_for
from carnet.kernels.window import Window, store_transposed, transposed, window_rows


class Embedded(NamedTuple):
    out: Tensor  # [B·C, d]
    normed: Tensor | None  # [B·C, T], the product's input
    statistics: Tensor | None  # [B·C, 2], each row's mean and deviation


def _twin(
    weight: Tensor, bias: Tensor, window: Window, norm: bool, dropout: Dropout | None, keep: bool
) -> Embedded:
    """Embed each channel of `window` as a row, after instance norm if `norm`."""
    x, statistics = window.by_row(precise(weight.dtype)), None
    if norm:
        mean = x.mean(1, keepdim=True)
        deviation = x.sub_(mean).square().mean(1, keepdim=True).add_(EPSILON).sqrt_()
        x, statistics = x.div_(deviation), torch.cat([mean, deviation], 1)
    x = x.to(weight.dtype)
    out = drop_twin(F.linear(x, weight, bias.to(x.dtype)), dropout)
    return Embedded(out, x if keep else None, statistics)


@jit
def _normalised(source: tl.tuple, step: tl.tensor, stop: tl.tensor) -> tl.tensor:
    x = (transposed(source, step, stop) - source[3][:, None]) * source[4][:, None]
    return tl.where((step < stop)[None, :], x, 0.0)


@kernel
def _embed(
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    statistics: tl.tensor,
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
    EPSILON: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, column = locate(N, BM, BN)
    leads = tl.program_id(0) % ((N + BN - 1) // BN) == 0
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
    source = (start, live, stride, mean, scale)
    if normed is not None:  # noqa: SIM102 (one test is made by the compiler, one by the program)
        if leads:
            for first in range(0, T, BK):
                step = first + tl.arange(0, BK)
                store_tile(normed, T, row, rows, step, T, _normalised(source, step, T))
    total = weighted(_normalised, source, lanes(weight, column, N, T, 1), T, BK)
    total += load_vector(bias, column, N)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    store_tile(out, N, row, rows, column, N, total)


def _launcher(
    weight: Tensor, bias: Tensor, window: Window, norm: bool, dropout: Dropout | None, keep: bool
) -> Embedded:
    rows, (width, steps) = window.rows, weight.shape
    result = Embedded(
        weight.new_empty(rows, width),
        weight.new_empty(rows, steps) if keep else None,
        weight.new_empty(rows, 2, dtype=torch.float32) if norm else None,
    )
    tile = tile_for("gathering", rows, weight.dtype, width, steps)
    launch(
        _embed,
        grid_for(tile, rows, width),
        *(weight, bias, *result),
        **window.arguments(),
        **dropout_arguments(dropout),
        N=width,
        T=steps,
        EPSILON=EPSILON,
        **tile._asdict(),
    )
    return result


embed = Operation(_launcher, _twin)


def _backward_twin(
    d_normed: Tensor,
    normed: Tensor,
    statistics: Tensor | None,
    d_forecast: Tensor,
    forecast: Tensor,
    channels: int,
) -> Tensor:
    """The gradient of x [B, T, C], from that of the embedding's input `normed` [B·C, T].

    The statistics also rescale the output, so their gradient has a share from `forecast` [B·C, H],
    the projection before rescaling, and from its gradient `d_forecast`.
    """
    d_x, steps = d_normed, normed.shape[1]
    if statistics is not None:
        d_forecast = d_forecast.to(d_x.dtype)
        shift = d_forecast.sum(1, keepdim=True) - d_x.sum(1, keepdim=True)
        stretch = (d_forecast * forecast).sum(1, keepdim=True) - (d_x * normed).sum(1, keepdim=True)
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
    d_forecast: Tensor,
    forecast: Tensor,
    channels: int,
) -> Tensor:
    rows, steps = normed.shape
    d_x = d_normed.new_empty(rows // channels, steps, channels)
    tile = row_tile(rows, 32)
    launch(
        _embed_backward,
        (cdiv(rows, tile["BM"]),),
        *(d_normed, normed, statistics, d_forecast, forecast, d_x),
        *(rows, channels, steps, forecast.shape[1]),
        **tile,
    )
    return d_x


embed_backward = Operation(_backward_launcher, _backward_twin)
