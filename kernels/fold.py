"""Two linear maps with nothing between them as one: A·(P·z + p) + a = (A·P)·z + (A·p + a).

One launch folds the pairs of several layers, which have equal sizes and strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import (
    add_product,
    chosen,
    lanes,
    load_tile,
    load_vector,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import cut, tile_for


class Affine(NamedTuple):
    """A weight with contiguous rows and its bias, or their gradients."""

    weight: Tensor
    bias: Tensor

    def inputs(self, start: int, stop: int | None = None) -> Affine:
        """The map of just those inputs, as a view."""
        return Affine(self.weight[:, start:stop], self.bias)


def _twin(like: Tensor, outers: Sequence[Affine], inners: Sequence[Affine]) -> list[Affine]:
    """Each outer map [d, d] after its contiguous inner one [d, T], in the dtype of `like`."""
    return [
        Affine(weight @ inner.weight, torch.addmv(bias, weight.to(bias.dtype), inner.bias))
        for (weight, bias), inner in zip(outers, inners, strict=True)
    ]


@jit
def _times_vector(
    matrix: tl.tuple, vector: tl.tensor, D: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((matrix[1].shape[0], BK), tl.float32)
    for first in tl.range(0, D, BK, num_stages=3):
        depth = first + tl.arange(0, BK)
        total += strided(matrix, depth, D) * load_vector(vector, depth, D)
    return tl.sum(total, 1)


@kernel
def _fold(
    outers: tl.tuple,
    outer_biases: tl.tuple,
    inners: tl.tuple,
    inner_biases: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    PAIRS: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, step = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(2) * BN + tl.arange(0, BN)
    left = lanes(chosen(outers, PAIRS), row, D, STRIDE, 1)
    if tl.program_id(2) * BN < T:
        total = weighted(left, lanes(chosen(inners, PAIRS), step, T, 1, T), D, BK)
        store_tile(chosen(weights, PAIRS), T, row, D, step, T, total)
    else:
        bias = tl.load(chosen(outer_biases, PAIRS) + row, row < D)
        bias += _times_vector(left, chosen(inner_biases, PAIRS), D, BK)
        tl.store(chosen(biases, PAIRS) + row, bias, row < D)


def _fields(*groups: Sequence[Affine]) -> list[tuple[Tensor, ...]]:
    """The weights and then the biases of each group."""
    return [field for group in groups for field in zip(*group, strict=True)]


def _launcher(like: Tensor, outers: Sequence[Affine], inners: Sequence[Affine]) -> list[Affine]:
    width, steps = inners[0].weight.shape
    results = [Affine(*map(torch.empty_like, inner)) for inner in inners]
    tile = tile_for("fold", width, like.dtype, width, width)
    launch(
        _fold,
        (len(inners), cdiv(width, tile["BM"]), cdiv(steps, tile["BN"]) + 1),
        *_fields(outers, inners, results),
        *(tuple(range(len(inners))), width, steps, outers[0].weight.stride(0)),
        **tile,
    )
    return results


fold = Operation(_launcher, _twin)


class FoldGradient(NamedTuple):
    """Write `d_outer.weight` and add to `d_inner`, from the folded weight's gradient [d, T].

    That of the folded bias is the outer bias's, and is already in `d_outer.bias`.
    """

    outer: Affine
    inner: Affine
    d_outer: Affine
    d_inner: Affine
    d_folded: Tensor


def _backward_twin(like: Tensor, jobs: Sequence[FoldGradient]) -> None:
    """Do `jobs`, whose weights have the dtype of `like`."""
    for outer, inner, d_outer, d_inner, d_folded in jobs:
        d_folded = d_folded.to(like.dtype)
        d_outer.weight.copy_(d_folded @ inner.weight.T).addr_(d_outer.bias, inner.bias)
        d_inner.weight.add_(outer.weight.T @ d_folded)
        d_inner.bias.addmv_(outer.weight.T.to(inner.bias.dtype), d_outer.bias)


@kernel
def _fold_backward(
    outers: tl.tuple,
    inners: tl.tuple,
    inner_biases: tl.tuple,
    d_outers: tl.tuple,
    d_outer_biases: tl.tuple,
    d_inners: tl.tuple,
    d_inner_biases: tl.tuple,
    d_foldeds: tl.tuple,
    PAIRS: tl.constexpr,
    D: tl.constexpr,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    D_STRIDE: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # The grid's columns are the inner bias, then tiles of d_inner [D, T] and of d_outer [D, D].
    DTYPE: tl.constexpr = outers[0].dtype.element_ty
    INNER_TILES: tl.constexpr = (T + BN - 1) // BN
    d_folded, d_outer_bias = chosen(d_foldeds, PAIRS), chosen(d_outer_biases, PAIRS)
    row, part = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(2) - 1
    turned = lanes(chosen(outers, PAIRS), row, D, 1, STRIDE)
    if part < 0:
        at = chosen(d_inner_biases, PAIRS) + row
        tl.store(at, tl.load(at, row < D) + _times_vector(turned, d_outer_bias, D, BK), row < D)
    elif part < INNER_TILES:
        step, d_inner = part * BN + tl.arange(0, BN), chosen(d_inners, PAIRS)
        old, total = load_tile(d_inner, T, row, D, step, T), tl.zeros((BM, BN), tl.float32)
        for first in range(0, D, BK):
            depth = first + tl.arange(0, BK)
            right = load_tile(d_folded, T, depth, D, step, T).to(DTYPE)
            total = add_product(total, strided(turned, depth, D), tl.trans(right), DTYPE)
        store_tile(d_inner, T, row, D, step, T, old + total)
    else:
        column = (part - INNER_TILES) * BN + tl.arange(0, BN)
        inner = lanes(chosen(inners, PAIRS), column, D, T, 1)
        total = tl.trans(load_vector(d_outer_bias, row, D))
        total *= load_vector(chosen(inner_biases, PAIRS), column, D)
        for first in tl.range(0, T, BT, num_stages=1):  # the left operand is cast
            steps = first + tl.arange(0, BT)
            left = load_tile(d_folded, T, row, D, steps, T)
            total = add_product(total, left, strided(inner, steps, T), DTYPE)
        store_tile(chosen(d_outers, PAIRS), D_STRIDE, row, D, column, D, total)


def _backward_launcher(like: Tensor, jobs: Sequence[FoldGradient]) -> None:
    outers, inners, d_outers, d_inners, d_foldeds = zip(*jobs, strict=True)
    width, steps = inners[0].weight.shape
    tile = tile_for("fold", width, like.dtype, width, width)
    across = 1 + cdiv(steps, tile["BN"]) + cdiv(width, tile["BN"])
    launch(
        _fold_backward,
        (len(jobs), cdiv(width, tile["BM"]), across),
        *(tuple(outer.weight for outer in outers), *_fields(inners, d_outers, d_inners), d_foldeds),
        *(tuple(range(len(jobs))), width, steps),
        *(outers[0].weight.stride(0), d_outers[0].weight.stride(0), cut(tile["BK"], steps)),
        **tile,
    )


fold_backward = Operation(_backward_launcher, _backward_twin)
