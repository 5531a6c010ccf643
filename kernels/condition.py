"""The input of core aggregation, GELU([Z·Pᵀ + p, X]), with the cycle gathered in the loads."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.cycle import Cycle, cycle_rows, gathered, sample_and_channel
from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import kernel, tl
from carnet.kernels.linear import Activation, activate_twin, allocate
from carnet.kernels.product import (
    gelu,
    grid_for,
    lanes,
    load_vector,
    locate,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import tile_for


def _twin(cycle: Cycle, weight: Tensor, bias: Tensor, x: Tensor | None, keep: bool) -> Activation:
    """[rows, 2d] for the rows of `cycle`, picked ones taken from `x` [B·C, d] as well.

    Without `x` it is the cycle's half alone.
    """
    if x is None:
        total = F.linear(cycle.dense, weight, bias.to(weight.dtype))
    else:
        total = x.new_empty(cycle.shape[0], 2 * len(weight))
        torch.addmm(bias.to(x.dtype), cycle.dense, weight.T, out=total[:, : len(weight)])
        total[:, len(weight) :] = x if cycle.picks is None else x.index_select(0, cycle.rows())
    return activate_twin(total, True, keep, None)


@kernel
def _condition(
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    phase: tl.tensor,
    picks: tl.tensor,
    channels: tl.tensor,
    SLOTS: tl.constexpr,
    W: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.dtype.element_ty
    row, column = locate(N, BM, BN)
    z = cycle_rows(row, rows, table, phase, picks, channels, SLOTS, W)
    half = weighted(gathered, z, lanes(weight, column, N, T, 1), T, BK)
    half += load_vector(bias, column, N)
    if before is not None:
        store_tile(before, STRIDE, row, rows, column, N, half)
    store_tile(out, STRIDE, row, rows, column, N, gelu(half, DTYPE))
    if x is not None:
        sample, channel = sample_and_channel(row, rows, picks, channels, SLOTS)
        start = x + (sample.to(tl.int64) * channels + channel) * N
        half = strided((start, row < rows, 1), column, N).to(tl.float32)
        if before is not None:
            store_tile(before + N, STRIDE, row, rows, column, N, half)
        store_tile(out + N, STRIDE, row, rows, column, N, gelu(half, DTYPE))


def _launcher(
    cycle: Cycle, weight: Tensor, bias: Tensor, x: Tensor | None, keep: bool
) -> Activation:
    (rows, steps), width = cycle.shape, len(weight)
    result = allocate(weight, rows, width if x is None else 2 * width, keep)
    tile = tile_for("gathering", rows, weight.dtype, width, steps)
    launch(
        _condition,
        grid_for(tile, rows, width),
        *(weight, bias, x, *result, rows),
        **cycle.arguments(),
        N=width,
        T=steps,
        STRIDE=result.out.shape[1],
        **tile._asdict(),
    )
    return result


condition = Operation(_launcher, _twin)
