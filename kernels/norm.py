"""The end of each half-layer: a product, dropout, the residual, and LayerNorm."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch, precise
from carnet.kernels.fold import Affine
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.linear import load_operands
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.product import (
    gelu,
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    reads_early,
    rounded,
    store_tile,
    weighted,
)
from carnet.kernels.tiles import WARPS, row_tile, tile_for, warps_across

EPSILON = 1e-5  # of LayerNorm and of instance norm


class Normed(NamedTuple):
    out: Tensor
    active: Tensor | None  # its GELU, which the next layer's aggregation starts from
    summed: Tensor | None  # LayerNorm's input
    statistics: Tensor | None  # [rows, 2], each row's mean and reciprocal deviation


def _twin(
    x: Tensor,
    last: Affine,
    residual: Tensor,
    norm: Affine,
    dropout: Dropout | None,
    keep: bool,
    activate: bool,
) -> Normed:
    """LayerNorm(residual + dropout(last(x))), all contiguous, and if `keep` what backward needs."""
    summed = drop_twin(F.linear(x, last.weight, last.bias.to(x.dtype)), dropout).add_(residual)
    out, *statistics = torch.native_layer_norm(
        summed.to(precise(x.dtype)), norm.bias.shape, *norm, EPSILON
    )
    out = out.to(x.dtype)
    kept = (summed, torch.cat(statistics, 1)) if keep else (None, None)
    return Normed(out, F.gelu(out) if activate else None, *kept)


@jit
def store_statistics(
    statistics: tl.tensor, row: tl.tensor, rows: tl.tensor, mean: tl.tensor, spread: tl.tensor
) -> None:
    tl.store(statistics + 2 * row, mean, row < rows)
    tl.store(statistics + 2 * row + 1, spread, row < rows)


@jit
def load_statistics(statistics: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The two columns of `statistics` [rows, 2], shaped to broadcast over a tile."""
    mean = tl.load(statistics + 2 * row, row < rows, 0.0)
    return mean[:, None], tl.load(statistics + 2 * row + 1, row < rows, 1.0)[:, None]


@jit
def _normalise(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    statistics: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    gains, shifts = tl.load(gain + column, column < N, 0), tl.load(shift + column, column < N, 0)
    mean = tl.sum(x, 1) / N
    x = tl.where((column < N)[None, :], x - mean[:, None], 0.0)
    scale = 1 / tl.sqrt_rn(tl.sum(x * x, 1) / N + EPSILON)
    x = x * scale[:, None] * gains[None, :] + shifts[None, :]
    store_tile(out, N, row, rows, column, N, x)
    if active is not None:
        store_tile(active, N, row, rows, column, N, gelu(x, active.dtype.element_ty))
    if statistics is not None:
        store_statistics(statistics, row, rows, mean, scale)


@kernel
def _residual(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    summed: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
    EPSILON: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, column = locate(N, BM, BN)
    if EARLY:
        loaded = load_operands(row, rows, column, N, bias, residual)
    total = weighted(lanes(x, row, rows, K, 1), lanes(weight, column, N, K, 1), K, BK)
    if not EARLY:
        loaded = load_operands(row, rows, column, N, bias, residual)
    total = rounded(total + loaded[0][None, :], out.dtype.element_ty)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    total += loaded[1].to(tl.float32)
    if summed is not None:
        store_tile(summed, N, row, rows, column, N, total)
    if BN >= N:
        _normalise(total, gain, shift, out, active, statistics, row, rows, column, N, EPSILON)


@kernel
def _layer_norm(
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    summed: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    EPSILON: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, column = locate(N, BM, BN)
    x = load_tile(summed, N, row, rows, column, N)
    _normalise(x, gain, shift, out, active, statistics, row, rows, column, N, EPSILON)


def _launcher(
    x: Tensor,
    last: Affine,
    residual: Tensor,
    norm: Affine,
    dropout: Dropout | None,
    keep: bool,
    activate: bool,
) -> Normed:
    rows, (width, depth) = len(x), last.weight.shape
    tile = tile_for("whole_rows", rows, x.dtype, width, depth)
    if width > tile["BN"]:
        tile = tile_for("product", rows, x.dtype, width, depth)
    apart = width > tile["BN"]
    out = torch.empty_like(residual)
    active = torch.empty_like(residual) if activate else None
    summed = torch.empty_like(residual) if keep or apart else None
    statistics = x.new_empty(rows, 2, dtype=torch.float32) if keep else None
    outputs = out, active, summed, statistics
    launch(
        _residual,
        grid_for(tile, rows, width),
        *(x, *last, residual, *norm, *outputs, rows),
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        N=width,
        K=depth,
        EPSILON=EPSILON,
        EARLY=reads_early(tile),
        **tile,
    )
    if apart:
        whole = row_tile(rows, width)
        grid = (cdiv(rows, whole["BM"]),)
        launch(_layer_norm, grid, *norm, *outputs, rows, width, EPSILON, **whole)
    return Normed(out, active, summed if keep else None, statistics)


residual_norm = Operation(_launcher, _twin)


class NormGradients(NamedTuple):
    residual: Tensor
    product: Tensor  # the same after dropout
    gain: Tensor  # [parts, d], still to be summed
    shift: Tensor


def _backward_twin(
    d_out: Tensor, summed: Tensor, statistics: Tensor, norm: Affine, dropout: Dropout | None
) -> NormGradients:
    """The gradients of the two terms that `residual_norm` added, and of `norm`."""
    wide = statistics.dtype
    mean, scale = statistics.T.contiguous()[:, :, None]
    d_sum, d_gain, d_shift = torch.ops.aten.native_layer_norm_backward(
        d_out.to(wide), summed.to(wide), norm.bias.shape, mean, scale, *norm, [True] * 3
    )
    d_sum = d_sum.to(d_out.dtype)
    return NormGradients(d_sum, drop_twin(d_sum, dropout), d_gain[None], d_shift[None])


@kernel
def _norm_backward(
    d_out: tl.tensor,
    summed: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    d_sum: tl.tensor,
    d_product: tl.tensor,
    d_gain: tl.tensor,
    d_shift: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    column = tl.arange(0, BN)
    gains = load_vector(gain, column, N)
    gain_sum, shift_sum = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for first in tl.range(tl.program_id(0) * BM, rows, tl.num_programs(0) * BM, num_stages=3):
        row = first + tl.arange(0, BM)
        mean, scale = load_statistics(statistics, row, rows)
        unit = (load_tile(summed, N, row, rows, column, N) - mean) * scale
        d = load_tile(d_out, N, row, rows, column, N)
        gain_sum += d * unit
        shift_sum += d
        d *= gains
        d = (d - (tl.sum(d, 1)[:, None] + unit * tl.sum(d * unit, 1)[:, None]) / N) * scale
        store_tile(d_sum, N, row, rows, column, N, d)
        if state is not None:
            d = drop(
                d, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
            )
            store_tile(d_product, N, row, rows, column, N, d)
    tl.store(d_gain + tl.program_id(0) * N + column, tl.sum(gain_sum, 0), column < N)
    tl.store(d_shift + tl.program_id(0) * N + column, tl.sum(shift_sum, 0), column < N)


def _backward_launcher(
    d_out: Tensor, summed: Tensor, statistics: Tensor, norm: Affine, dropout: Dropout | None
) -> NormGradients:
    rows, width = d_out.shape
    tile = row_tile(rows, width)
    warps = warps_across(tile["BN"])
    tile |= {"BM": max(1, 512 * warps // tile["BN"]), "num_warps": warps}
    parts = min(cdiv(rows, tile["BM"]), WARPS // warps)
    d_sum = torch.empty_like(d_out)
    result = NormGradients(
        d_sum,
        torch.empty_like(d_out) if dropout else d_sum,
        statistics.new_empty(parts, width),
        statistics.new_empty(parts, width),
    )
    launch(
        _norm_backward,
        (parts,),
        *(d_out, summed, statistics, norm.weight, *result, rows),
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        N=width,
        **tile,
    )
    return result


norm_backward = Operation(
    _backward_launcher, _backward_twin, lambda d: (*d[:2], d.gain.sum(0), d.shift.sum(0))
)
