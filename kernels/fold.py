"""Two linear maps with nothing between them as one: A·(P·z + p) + a = (A·P)·z + (A·p + a)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import (
    grid_for,
    lanes,
    load_tile,
    load_vector,
    locate,
    multiply,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import tile_for


class Affine(NamedTuple):
    """A weight with contiguous rows and its bias, or their gradients."""

    weight: Tensor
    bias: Tensor

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def inputs(self, start: int, stop: int | None = None) -> Affine:
        """The map of just those inputs, as a view."""
        return Affine(self.weight[:, start:stop], self.bias)


def _twin(outer: Affine, inner: Affine) -> Affine:
    """`outer` [d, d] after contiguous `inner` [d, T]."""
    bias = torch.addmv(outer.bias, outer.weight.to(outer.bias.dtype), inner.bias)
    return Affine(outer.weight @ inner.weight, bias)


@jit
def _times_vector(
    matrix: tl.tuple, vector: tl.tensor, D: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(matrix[1].shape, tl.float32)
    for first in range(0, D, BK):
        depth = first + tl.arange(0, BK)
        total += tl.sum(strided(matrix, depth, D) * load_vector(vector, depth, D), 1)
    return total


@kernel
def _fold(
    outer: tl.tensor,
    outer_bias: tl.tensor,
    inner: tl.tensor,
    inner_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    D: tl.constexpr,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, step = locate(T, BM, BN)
    left = lanes(outer, row, D, STRIDE, 1)
    store_tile(
        weight, T, row, D, step, T, weighted(strided, left, lanes(inner, step, T, 1, T), D, BK)
    )
    if tl.min(step) == 0:
        total = tl.load(outer_bias + row, row < D) + _times_vector(left, inner_bias, D, BK)
        tl.store(bias + row, total, row < D)


def _launcher(outer: Affine, inner: Affine) -> Affine:
    width, steps = inner.weight.shape
    result = Affine(torch.empty_like(inner.weight), torch.empty_like(inner.bias))
    tile = tile_for("product", width, inner.dtype, steps, width)
    launch(
        _fold,
        grid_for(tile, width, steps),
        *(*outer, *inner, *result, width, steps, outer.weight.stride(0)),
        **tile._asdict(),
    )
    return result


fold = Operation(_launcher, _twin)


def _backward_twin(
    outer: Affine, inner: Affine, d_folded: Tensor, d_outer: Affine, d_inner: Affine
) -> None:
    """Write `d_outer.weight` and add to `d_inner`.

    `d_folded` [d, T] is the gradient of the folded weight. That of the folded bias is the outer
    bias's, and is already in `d_outer.bias`.
    """
    d_folded = d_folded.to(outer.dtype)
    d_outer.weight.copy_(d_folded @ inner.weight.T).addr_(d_outer.bias, inner.bias)
    d_inner.weight.add_(outer.weight.T @ d_folded)
    d_inner.bias.addmv_(outer.weight.T.to(inner.bias.dtype), d_outer.bias)


@kernel
def _fold_backward(
    outer: tl.tensor,
    inner: tl.tensor,
    inner_bias: tl.tensor,
    d_folded: tl.tensor,
    d_outer: tl.tensor,
    d_outer_bias: tl.tensor,
    d_inner: tl.tensor,
    d_inner_bias: tl.tensor,
    D: tl.constexpr,
    T: tl.constexpr,
    STRIDE: tl.constexpr,
    D_STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # The grid's columns are those of d_outer [D, D] and then those of d_inner [D, T].
    OUTER_TILES: tl.constexpr = (D + BN - 1) // BN
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    if tl.program_id(1) < OUTER_TILES:
        column = tl.program_id(1) * BN + tl.arange(0, BN)
        left = lanes(d_folded, row, D, T, 1)
        total = weighted(strided, left, lanes(inner, column, D, T, 1), T, BK)
        total += tl.trans(load_vector(d_outer_bias, row, D)) * load_vector(inner_bias, column, D)
        store_tile(d_outer, D_STRIDE, row, D, column, D, total)
    else:
        step = (tl.program_id(1) - OUTER_TILES) * BN + tl.arange(0, BN)
        turned, right = lanes(outer, row, D, 1, STRIDE), lanes(d_folded, step, T, 1, T)
        total = load_tile(d_inner, T, row, D, step, T)
        total = multiply(total, strided, turned, strided, right, 0, D, BK, outer.dtype.element_ty)
        store_tile(d_inner, T, row, D, step, T, total)
        if tl.program_id(1) == OUTER_TILES:
            d_bias = tl.load(d_inner_bias + row, row < D)
            d_bias += _times_vector(turned, d_outer_bias, D, BK)
            tl.store(d_inner_bias + row, d_bias, row < D)


def _backward_launcher(
    outer: Affine, inner: Affine, d_folded: Tensor, d_outer: Affine, d_inner: Affine
) -> None:
    width, steps = inner.weight.shape
    tile = tile_for("product", width, inner.dtype, width, width)
    launch(
        _fold_backward,
        (cdiv(width, tile.BM), cdiv(width, tile.BN) + cdiv(steps, tile.BN)),
        *(outer.weight, *inner, d_folded, *d_outer, *d_inner),
        *(width, steps, outer.weight.stride(0), d_outer.weight.stride(0)),
        **tile._asdict(),
    )


fold_backward = Operation(_backward_launcher, _backward_twin)
