"""The first half of the redistribution MLP, without its concatenation.

[Z', X, core]·Wᵀ is three products. The core's is one row for each sample and enters as a bias, and
the cycle's is folded (see fold.py), so that its depth is T and not d.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from carnet.kernels.cycle import Cycle, cycle_rows, gathered
from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import kernel, tl
from carnet.kernels.linear import (
    Activation,
    Lookup,
    activate,
    activate_twin,
    allocate,
    looked_up,
)
from carnet.kernels.product import (
    grid_for,
    lanes,
    load_tile,
    locate,
    multiply,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import tile_for


class Folded(NamedTuple):
    """The cycle's share as a product still to do: Z · weightᵀ, for contiguous `weight` [d, T]."""

    cycle: Cycle
    weight: Tensor


def _twin(
    x: Tensor, weight: Tensor, sample_bias: Tensor, share: Folded | Lookup | None, keep: bool
) -> Activation:
    """GELU(x [B·C, K] · weightᵀ + the cycle's `share` + `sample_bias` [B, d])."""
    if isinstance(share, Lookup):
        total = (
            share.table.clone() if share.rows is None else share.table.index_select(0, share.rows)
        )
        total.addmm_(x, weight.T)
    else:
        total = x @ weight.T
    total.view(len(sample_bias), -1, len(weight)).add_(sample_bias[:, None])
    if isinstance(share, Folded):
        total.addmm_(share.cycle.dense, share.weight.T)
    return activate_twin(total, True, keep, None)


@kernel
def _redistribute(
    x: tl.tensor,
    weight: tl.tensor,
    sample_bias: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    table: tl.tensor = None,
    index: tl.tensor = None,
    folded: tl.tensor = None,
    phase: tl.tensor = None,
    W: tl.constexpr = 0,
    T: tl.constexpr = 0,
    BT: tl.constexpr = 0,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    row, column = locate(N, BM, BN)
    total = weighted(strided, lanes(x, row, rows, K, 1), lanes(weight, column, N, STRIDE, 1), K, BK)
    if folded is not None:
        z = cycle_rows(row, rows, table, phase, None, channels, 0, W)
        total = multiply(
            total, gathered, z, strided, lanes(folded, column, N, T, 1), 0, T, BT, DTYPE
        )
    elif table is not None:
        total += looked_up(table, index, N, row, rows, column, N)
    total += load_tile(sample_bias, N, row // channels, rows // channels, column, N)
    total = activate(total, before, None, row, rows, column, N, True, DTYPE)
    store_tile(out, N, row, rows, column, N, total)


def _launcher(
    x: Tensor, weight: Tensor, sample_bias: Tensor, share: Folded | Lookup | None, keep: bool
) -> Activation:
    rows, (width, depth) = len(x), weight.shape
    result = allocate(x, rows, width, keep)
    tile = tile_for("product", rows, x.dtype, width, depth)
    extra: dict[str, Tensor | int | None] = {}
    if isinstance(share, Folded):
        cycle = share.cycle
        extra = {
            "table": cycle.table,
            "phase": cycle.phase,
            "folded": share.weight,
            "W": len(cycle.table),
            "T": cycle.lookback,
            "BT": tile_for("gathering", rows, x.dtype, width, cycle.lookback).BK,
        }
    elif share is not None:
        extra = {"table": share.table, "index": share.rows}
    launch(
        _redistribute,
        grid_for(tile, rows, width),
        *(x, weight, sample_bias, *result, rows, rows // len(sample_bias)),
        *(width, depth, weight.stride(0)),
        **tile._asdict(),
        **extra,
    )
    return result


redistribute = Operation(_launcher, _twin)
