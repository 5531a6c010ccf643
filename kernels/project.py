"""The projection to the horizon, ending in the forecast or, without building one, in its error."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch, precise
from carnet.kernels.fold import Affine
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.norm import load_statistics
from carnet.kernels.product import (
    grid_for,
    lanes,
    load_vector,
    locate,
    store_tile,
    weighted,
)
from carnet.kernels.tiles import row_tile, tile_for
from carnet.kernels.window import Window, store_transposed, transposed, window_rows


def _forecast_rows_twin(x: Tensor, head: Affine, statistics: Tensor | None) -> Tensor:
    y = F.linear(x, head.weight).to(precise(x.dtype)).add_(head.bias)
    return y if statistics is None else y.mul_(statistics[:, 1:]).add_(statistics[:, :1])


def _twin(x: Tensor, head: Affine, statistics: Tensor | None, channels: int) -> Tensor:
    """The fp32 forecast [B, H, C] from `x` [B·C, d], with instance norm undone."""
    y = _forecast_rows_twin(x, head, statistics)
    return y.view(-1, channels, y.shape[1]).mT.clone(memory_format=torch.contiguous_format)


@jit
def _forecast_tile(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    y = weighted(lanes(x, row, rows, K, 1), lanes(weight, step, H, K, 1), K, BK)
    y += load_vector(bias, step, H)
    if statistics is not None:
        mean, deviation = load_statistics(statistics, row, rows)
        y = y * deviation + mean
    return y


@kernel
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, step = locate(H, BM, BN)
    y = _forecast_tile(x, weight, bias, statistics, row, rows, step, H, K, BK)
    store_transposed(out, row, rows, channels, step, H, y)


def _launcher(x: Tensor, head: Affine, statistics: Tensor | None, channels: int) -> Tensor:
    rows, (horizon, depth) = len(x), head.weight.shape
    out = x.new_empty(rows // channels, horizon, channels, dtype=torch.float32)
    tile = tile_for("projection", rows, x.dtype, horizon, depth)
    grid = grid_for(tile, rows, horizon)
    launch(_project, grid, x, *head, statistics, out, rows, channels, horizon, depth, **tile)
    return out


project = Operation(_launcher, _twin)


class Slope(NamedTuple):
    """The loss to differentiate: `squared` · Σe² + `absolute` · Σ|e|."""

    squared: float
    absolute: float


class Errors(NamedTuple):
    sums: Tensor  # [parts, 3]: Σe², Σ|e| and the number of scored cells, still to be summed
    gradient: Tensor | None  # [B·C, H], as `project_backward` would give it


def _errors_twin(
    x: Tensor, head: Affine, statistics: Tensor | None, truth: Window, slope: Slope | None
) -> Errors:
    """Compare the forecast with `truth`, whose NaN cells are not scored."""
    y = _forecast_rows_twin(x, head, statistics)
    target = truth.by_row(y.dtype)
    missing = target.isnan()
    error = y.sub_(target).masked_fill_(missing, 0)
    count = missing.numel() - missing.count_nonzero()
    sums = torch.stack([(error * error).sum(), error.abs().sum(), count.to(y.dtype)])[None]
    if slope is None:
        return Errors(sums, None)
    gradient = error * (2 * slope.squared)
    if slope.absolute:
        gradient.add_(error.sign(), alpha=slope.absolute)
    if statistics is not None:
        gradient *= statistics[:, 1:]
    return Errors(sums, gradient.to(x.dtype))


@kernel
def _project_errors(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tensor,
    squared: tl.tensor,
    absolute: tl.tensor,
    values: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    sample_stride: tl.tensor,
    step_stride: tl.tensor,
    channel_stride: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, step = locate(H, BM, BN)
    truth = window_rows(
        row, values, samples, rows, channels, sample_stride, step_stride, channel_stride
    )
    target = transposed(truth, step, H)
    y = _forecast_tile(x, weight, bias, statistics, row, rows, step, H, K, BK)
    scored = (target == target) & (row < rows)[:, None] & (step < H)[None, :]
    error = tl.where(scored, y - target, 0.0)
    own = sums + 3 * tl.program_id(0)
    tl.store(own, tl.sum(error * error))
    tl.store(own + 1, tl.sum(tl.abs(error)))
    tl.store(own + 2, tl.sum(scored.to(tl.float32)))
    if gradient is not None:
        d_y = 2 * squared * error + tl.where(error > 0, absolute, tl.where(error < 0, -absolute, 0))
        if statistics is not None:
            d_y *= load_statistics(statistics, row, rows)[1]
        store_tile(gradient, H, row, rows, step, H, d_y)


def _errors_launcher(
    x: Tensor, head: Affine, statistics: Tensor | None, truth: Window, slope: Slope | None
) -> Errors:
    rows, (horizon, depth) = len(x), head.weight.shape
    tile = tile_for("projection", rows, x.dtype, horizon, depth)
    grid = grid_for(tile, rows, horizon)
    result = Errors(
        x.new_empty(*grid, 3, dtype=torch.float32), x.new_empty(rows, horizon) if slope else None
    )
    launch(
        _project_errors,
        grid,
        *(x, *head, statistics, *result, *(slope or (None, None))),
        **truth.arguments(),
        H=horizon,
        K=depth,
        **tile,
    )
    return result


project_errors = Operation(_errors_launcher, _errors_twin, lambda e: (*e.sums.sum(0), e.gradient))


def _backward_twin(x: Tensor, statistics: Tensor | None, d_out: Tensor) -> Tensor:
    """The gradient [B·C, H] of the product with `x`, from the forecast's `d_out` of any strides."""
    gradient = Window(d_out).by_row(precise(x.dtype))
    return (gradient if statistics is None else gradient.mul_(statistics[:, 1:])).to(x.dtype)


@kernel
def _project_backward(
    statistics: tl.tensor,
    gradient: tl.tensor,
    values: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    sample_stride: tl.tensor,
    step_stride: tl.tensor,
    channel_stride: tl.tensor,
    H: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, step = locate(H, BM, BN)
    d_out = window_rows(
        row, values, samples, rows, channels, sample_stride, step_stride, channel_stride
    )
    tile = transposed(d_out, step, H)
    if statistics is not None:
        tile *= load_statistics(statistics, row, rows)[1]
    store_tile(gradient, H, row, rows, step, H, tile)


def _backward_launcher(x: Tensor, statistics: Tensor | None, d_out: Tensor) -> Tensor:
    rows, horizon = len(x), d_out.shape[1]
    gradient, tile = x.new_empty(rows, horizon), row_tile(rows, horizon, 32)
    grid = (cdiv(rows, tile["BM"]) * cdiv(horizon, tile["BN"]),)
    launch(
        _project_backward,
        grid,
        statistics,
        gradient,
        **Window(d_out).arguments(),
        H=horizon,
        **tile,
    )
    return gradient


project_backward = Operation(_backward_launcher, _backward_twin)
