"""A product with everything that may follow it fused in. It serves both passes.

Backward, the weight is a transposed view, `add` and `lookup` bring in the other branches'
gradients, and `slope_at` applies the derivative of the GELU before.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.product import (
    activated,
    gelu,
    gelu_slope,
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import tile_for


class Lookup(NamedTuple):
    """Row m gains `table[rows[m]]`, or `table[m]` without `rows`.

    With `sparse`, a row number may be -1, which adds nothing.
    """

    table: Tensor
    rows: Tensor | None
    sparse: bool = False


class Activation(NamedTuple):
    """A result and, when the backward pass needs it, its value before the GELU."""

    out: Tensor
    before: Tensor | None


def _add_lookup(total: Tensor, lookup: Lookup | None) -> Tensor:
    if lookup is None:
        return total
    if lookup.rows is None:
        return total.add_(lookup.table)
    if not lookup.sparse:
        return total.add_(lookup.table.index_select(0, lookup.rows))
    found = (lookup.rows >= 0).to(total.dtype)[:, None]
    return total.addcmul_(lookup.table.index_select(0, lookup.rows.clamp(min=0)), found)


def activate_twin(total: Tensor, gelu: bool, keep: bool, slope_at: Tensor | None) -> Activation:
    """The end of every twin's epilogue. It may overwrite `total`."""
    if slope_at is not None:
        torch.ops.aten.gelu_backward.grad_input(total, slope_at, grad_input=total)
    if keep:
        return Activation(F.gelu(total), total)
    return Activation(torch.ops.aten.gelu_(total) if gelu else total, None)


def _twin(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu_input: bool = False,
    add: Tensor | None = None,
    lookup: Lookup | None = None,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
    dropout: Dropout | None = None,
    dtype: torch.dtype | None = None,
) -> Activation:
    """x [rows, K] · weight [N, K]ᵀ, then the options in the order of the signature.

    `keep` goes with `gelu` and returns its input too. The result has `dtype`, or that of `x`.
    Every matrix but `weight` has contiguous rows.
    """
    x = F.gelu(x) if gelu_input else x
    if lookup and lookup.rows is not None and not lookup.sparse and bias is dtype is None:
        total, lookup = lookup.table.index_select(0, lookup.rows).addmm_(x, weight.T), None
    else:
        total = F.linear(x, weight, None if bias is None else bias.to(x.dtype)).to(dtype or x.dtype)
    if add is not None:
        total += add
    out, before = activate_twin(_add_lookup(total, lookup), gelu, keep, slope_at)
    return Activation(drop_twin(out, dropout), before)


@jit
def looked_up(
    table: tl.tensor,
    index: tl.tensor,
    STRIDE: tl.constexpr,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    found = tl.where(row < rows, row, -1)
    if index is not None:
        found = tl.load(index + row, row < rows, -1)
    return strided((table + found.to(tl.int64) * STRIDE, found >= 0, 1), column, N).to(tl.float32)


@jit
def activate(
    total: tl.tensor,
    before: tl.tensor,
    slope_at: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    GELU: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if slope_at is not None:
        total *= gelu_slope(load_tile(slope_at, N, row, rows, column, N), DTYPE)
    if before is not None:
        store_tile(before, N, row, rows, column, N, total)
    if GELU:
        total = gelu(total, DTYPE)
    return total


@kernel
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    slope_at: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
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
    X_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    ADD_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    GELU_INPUT: tl.constexpr,
    GELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, column = locate(N, BM, BN)
    left, right = lanes(x, row, rows, X_STRIDE, 1), lanes(weight, column, N, N_STRIDE, K_STRIDE)
    if GELU_INPUT:
        total = weighted(activated, left, right, K, BK)
    else:
        total = weighted(strided, left, right, K, BK)
    if bias is not None:
        total += load_vector(bias, column, N)
    if add is not None:
        total += load_tile(add, ADD_STRIDE, row, rows, column, N)
    if table is not None:
        total += looked_up(table, index, TABLE_STRIDE, row, rows, column, N)
    total = activate(total, before, slope_at, row, rows, column, N, GELU, x.dtype.element_ty)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    store_tile(out, N, row, rows, column, N, total)


def allocate(like: Tensor, rows: int, width: int, keep: bool) -> Activation:
    return Activation(like.new_empty(rows, width), like.new_empty(rows, width) if keep else None)


def _launcher(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu_input: bool = False,
    add: Tensor | None = None,
    lookup: Lookup | None = None,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
    dropout: Dropout | None = None,
    dtype: torch.dtype | None = None,
) -> Activation:
    rows, (width, depth) = len(x), weight.shape
    result = allocate(x.new_empty(0, dtype=dtype) if dtype else x, rows, width, keep)
    table, index = lookup[:2] if lookup else (None, None)
    tile = tile_for("product", rows, x.dtype, width, depth)
    launch(
        _linear,
        grid_for(tile, rows, width),
        *(x, weight, bias, add, table, index, slope_at, *result),
        rows=rows,
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        N=width,
        K=depth,
        X_STRIDE=x.stride(0),
        N_STRIDE=weight.stride(0),
        K_STRIDE=weight.stride(1),
        ADD_STRIDE=0 if add is None else add.stride(0),
        TABLE_STRIDE=0 if table is None else table.stride(0),
        GELU_INPUT=gelu_input,
        GELU=gelu,
        **tile._asdict(),
    )
    return result


linear = Operation(_launcher, _twin)
