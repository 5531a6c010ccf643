"""A sum of products with everything that may follow it fused in. It serves both passes.

Several terms stand for a concatenated input that is never built. Backward, the weights are
transposed views, `add` brings in the residual's gradient, and `slope_at` applies the derivative of
the GELU before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import begin, jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.product import (
    gelu,
    gelu_slope,
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    multiply,
    store_tile,
    strided,
)
from carnet.kernels.tiles import cut, tile_for


class Term(NamedTuple):
    """A further product `x` · `weight`ᵀ, whose row m comes from row `rows[m]` of `x`.

    A row number of -1 adds nothing. Without `rows`, `x` has one row for each of the result's, or
    one for each sample.
    """

    x: Tensor
    weight: Tensor
    rows: Tensor | None = None


class Lookup(NamedTuple):
    """Row m gains `table[rows[m]]`, or `table[m]` without `rows`."""

    table: Tensor
    rows: Tensor | None = None


class Activation(NamedTuple):
    """A result and, when the backward pass needs it, its value before the GELU."""

    out: Tensor
    before: Tensor | None


def activate_twin(total: Tensor, gelu: bool, keep: bool, slope_at: Tensor | None) -> Activation:
    """The end of every twin's epilogue. It may overwrite `total`."""
    if slope_at is not None:
        torch.ops.aten.gelu_backward.grad_input(total, slope_at, grad_input=total)
    if keep:
        return Activation(F.gelu(total), total)
    return Activation(torch.ops.aten.gelu_(total) if gelu else total, None)


def _add_term(total: Tensor, term: Term) -> None:
    """A row that serves many is multiplied once."""
    x, weight, rows = term
    if rows is not None:
        total += F.pad(x @ weight.T, (0, 0, 1, 0)).index_select(0, rows + 1)
    elif len(x) == len(total) and x.dtype == total.dtype:
        total.addmm_(x, weight.T)
    else:
        total.view(len(x), -1, len(weight)).add_((x @ weight.T)[:, None])


def _twin(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    terms: Sequence[Term] = (),
    add: Lookup | None = None,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
    dropout: Dropout | None = None,
    dtype: torch.dtype | None = None,
) -> Activation:
    """x [rows, K] · weight [N, K]ᵀ, then the options in the order of the signature.

    `keep` goes with `gelu` and returns its input too. The result and `add` have `dtype`, or that
    of `x`. Every matrix but the weights is contiguous.
    """
    if add is None:
        total = F.linear(x, weight, None if bias is None else bias.to(x.dtype)).to(dtype or x.dtype)
    else:
        total = add.table.clone() if add.rows is None else add.table.index_select(0, add.rows)
        _add_term(total if bias is None else total.add_(bias), Term(x, weight))
    for term in terms:
        _add_term(total, term)
    out, before = activate_twin(total, gelu, keep, slope_at)
    return Activation(drop_twin(out, dropout), before)


@jit
def rows_of(
    base: tl.tensor, index: tl.tensor, row: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """`lanes` for the rows `index[row]` of a contiguous matrix, or `row` without `index`."""
    live = row < rows
    if index is not None:
        row = tl.load(index + row, live, -1)
        live = row >= 0
    return base + row.to(tl.int64) * WIDTH, live, 1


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
    xs: tl.tuple,
    weights: tl.tuple,
    indices: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    slope_at: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    each: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    N: tl.constexpr,
    KS: tl.constexpr,
    BKS: tl.constexpr,
    N_STRIDES: tl.constexpr,
    K_STRIDES: tl.constexpr,
    BY_SAMPLE: tl.constexpr,
    GELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    DTYPE: tl.constexpr = xs[0].dtype.element_ty
    row, column = locate(N, BM, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for i in tl.static_range(len(xs)):
        if BY_SAMPLE[i]:
            left = rows_of(xs[i], None, row // each, rows // each, KS[i])
        else:
            left = rows_of(xs[i], indices[i], row, rows, KS[i])
        right = lanes(weights[i], column, N, N_STRIDES[i], K_STRIDES[i])
        total = multiply(total, left, strided, right, 0, KS[i], BKS[i], DTYPE)
    if bias is not None:
        total += load_vector(bias, column, N)
    if table is not None:
        total += strided(rows_of(table, index, row, rows, N), column, N).to(tl.float32)
    total = activate(total, before, slope_at, row, rows, column, N, GELU, DTYPE)
    total = drop(
        total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
    )
    store_tile(out, N, row, rows, column, N, total)


def _launcher(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    terms: Sequence[Term] = (),
    add: Lookup | None = None,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
    dropout: Dropout | None = None,
    dtype: torch.dtype | None = None,
) -> Activation:
    rows, width = len(x), len(weight)
    out = x.new_empty(rows, width, dtype=dtype)
    result = Activation(out, torch.empty_like(out) if keep else None)
    xs, weights, indices = zip(Term(x, weight), *terms, strict=True)
    depths = tuple(w.shape[1] for w in weights)
    repeats = [1 if i is not None else rows // len(t) for t, i in zip(xs, indices, strict=True)]
    kind = "product" if slope_at is None and add is None and not terms else "backward"
    tile = tile_for(kind, rows, x.dtype, width, max(depths))
    launch(
        _linear,
        grid_for(tile, rows, width),
        *(xs, weights, indices, bias, *(add or (None, None)), slope_at, *result, rows),
        each=max(repeats),
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        N=width,
        KS=depths,
        BKS=tuple(cut(tile.BK, depth) for depth in depths),
        N_STRIDES=tuple(w.stride(0) for w in weights),
        K_STRIDES=tuple(w.stride(1) for w in weights),
        BY_SAMPLE=tuple(n > 1 for n in repeats),
        GELU=gelu,
        **tile._asdict(),
    )
    return result


linear = Operation(_launcher, _twin)
