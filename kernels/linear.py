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

from carnet.kernels.cycle import wrapped
from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import jit, kernel, tl
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments
from carnet.kernels.product import (
    gelu,
    gelu_slope,
    grid_for,
    lanes,
    load_vector,
    locate,
    multiply,
    reads_early,
    rounded,
    store_tile,
    strided,
)
from carnet.kernels.tiles import cut, tile_for

MOST_REPEATS = 32  # of a sample's row inside a product. With more, it gets a launch of its own


class Term(NamedTuple):
    """A further product `x` · `weight`ᵀ, whose row m comes from row `rows[m]` of `x`.

    A row number of -1 adds nothing. Without `rows`, `x` has one row for each of the result's, or
    one for each sample.
    """

    x: Tensor
    weight: Tensor
    rows: Tensor | None = None


class Lookup(NamedTuple):
    """Row m gains `table[m]`.

    With `blocks` [B], the table is made of blocks with a row for each channel. Sample b gains block
    `blocks[b]`, which may be any integer and wraps around.
    """

    table: Tensor
    blocks: Tensor | None = None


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


def _looked_up(add: Lookup, rows: int) -> Tensor:
    if add.blocks is None:
        return add.table.clone()
    by_block = add.table.unflatten(0, (-1, rows // len(add.blocks)))
    return by_block.index_select(0, add.blocks % len(by_block)).flatten(0, 1)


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
        total = _looked_up(add, len(x))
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
def _by_sample(
    biases: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    each: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    total: tl.tensor,
) -> tl.tensor:
    """Add to the rows of each sample its own row of `biases`. A tile has few samples."""
    top = tl.program_id(0) // ((N + column.shape[0] - 1) // column.shape[0]) * row.shape[0]
    for sample in range(top // each, tl.cdiv(tl.minimum(top + row.shape[0], rows), each)):
        own = (row >= sample * each) & (row < sample * each + each)
        bias = load_vector(biases + tl.cast(sample, tl.int64) * N, column, N)
        total = tl.where(own[:, None], total + bias, total)
    return total


@jit
def load_operands(
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    bias: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor = None,
    each: tl.tensor = None,
    size: tl.tensor = None,
    slope_at: tl.tensor = None,
) -> tl.tuple:
    """The tiles that the epilogue reads, as they are stored."""
    vector, added, at = 0.0, 0.0, 0.0
    if bias is not None:
        vector = tl.load(bias + column, column < N, 0.0)
    if table is not None:
        source = row
        if blocks is not None:
            source = wrapped(tl.load(blocks + row // each, row < rows, 0), size) * each + row % each
        added = strided((table + source.to(tl.int64) * N, row < rows, 1), column, N)
    if slope_at is not None:
        at = strided(lanes(slope_at, row, rows, N, 1), column, N)
    return vector, added, at


@kernel
def _linear(
    xs: tl.tuple,
    weights: tl.tuple,
    indices: tl.tuple,
    bias: tl.tensor,
    biases: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    slope_at: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    each: tl.tensor,
    size: tl.tensor,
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
    EARLY: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = xs[0].dtype.element_ty
    row, column = locate(N, BM, BN)
    if EARLY:
        loaded = load_operands(row, rows, column, N, bias, table, blocks, each, size, slope_at)
    total = tl.zeros((BM, BN), tl.float32)
    for i in tl.static_range(len(xs)):
        if BY_SAMPLE[i]:
            left = rows_of(xs[i], None, row // each, rows // each, KS[i])
        else:
            left = rows_of(xs[i], indices[i], row, rows, KS[i])
        right = lanes(weights[i], column, N, N_STRIDES[i], K_STRIDES[i])
        total = multiply(total, left, strided, right, 0, KS[i], BKS[i], DTYPE)
    if biases is not None:
        total = _by_sample(biases, row, rows, each, column, N, total)
    if not EARLY:
        loaded = load_operands(row, rows, column, N, bias, table, blocks, each, size, slope_at)
    if bias is not None:
        total += loaded[0][None, :]
    if table is not None or slope_at is not None or before is not None:
        total = rounded(total, out.dtype.element_ty)
    if table is not None:
        total += loaded[1].to(tl.float32)
    if slope_at is not None:
        total *= gelu_slope(loaded[2].to(tl.float32), DTYPE)
    if before is not None:
        store_tile(before, N, row, rows, column, N, total)
    if GELU:
        total = gelu(total, DTYPE)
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
    rows, width = x.shape[0], weight.shape[0]
    out = x.new_empty(rows, width, dtype=dtype)
    result = Activation(out, torch.empty_like(out) if keep else None)
    table, blocks = add or (None, None)
    each = 1 if blocks is None else rows // blocks.shape[0]
    products: list[tuple] = [(x, weight, None, False)]
    biases = None
    for term in terms:
        repeats = 1 if term.rows is not None else rows // term.x.shape[0]
        each = max(each, repeats)
        if repeats > MOST_REPEATS and biases is None:  # or all programs would wait for one line
            bias, biases = None, _launcher(term.x, term.weight, bias, dtype=torch.float32).out
        else:
            products.append((*term, repeats > 1))
    xs, weights, indices, by_sample = zip(*products, strict=True)
    depths = tuple(w.shape[1] for w in weights)
    tile = tile_for("product" if slope_at is None else "sloped", rows, x.dtype, width, max(depths))
    launch(
        _linear,
        grid_for(tile, rows, width),
        *(xs, weights, indices, bias, biases, table, blocks, slope_at, *result, rows, each),
        size=None if table is None else table.shape[0] // each,
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        N=width,
        KS=depths,
        BKS=tuple(cut(tile["BK"], depth) for depth in depths),
        N_STRIDES=tuple(w.stride(0) for w in weights),
        K_STRIDES=tuple(w.stride(1) for w in weights),
        BY_SAMPLE=by_sample,
        GELU=gelu,
        EARLY=reads_early(tile),
        **tile,
    )
    return result


linear = Operation(_launcher, _twin)
