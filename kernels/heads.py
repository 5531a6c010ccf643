"""The end of core aggregation: the grouped product, its GELU, and the product that gives theta.

The tile between the two products stays in registers, unless the core is wider than a tile. The
grouped weight is read as a block-diagonal matrix, over just the heads that a tile touches, so heads
narrower than a tile share one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.fold import Affine
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.linear import activate_twin, linear
from carnet.kernels.product import (
    add_product,
    gelu,
    gelu_slope,
    grid_for,
    lanes,
    load_vector,
    locate,
    multiply,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import cut, tile_for


class Scores(NamedTuple):
    theta: Tensor  # [rows, k]
    heads: Tensor | None  # the input of the second product
    before: Tensor | None  # the same before its GELU


def _by_head_twin(x: Tensor, weight: Tensor) -> Tensor:
    """Map each head's slice of `x` by `weight` [heads, outputs, inputs]."""
    by_head = torch.bmm(x.view(len(x), len(weight), -1).transpose(0, 1), weight.mT)
    return by_head.transpose(0, 1).reshape(len(x), -1).contiguous()


def _twin(x: Tensor, grouped: Affine, score: Affine, keep: bool) -> Scores:
    """score(GELU(grouped(x))) for `x` [rows, d] and a grouped weight [k, d / heads]."""
    weight = grouped.weight.unflatten(0, (x.shape[1] // grouped.weight.shape[1], -1))
    heads, before = activate_twin(_by_head_twin(x, weight).add_(grouped.bias), True, keep, None)
    theta = F.linear(heads, score.weight, score.bias.to(x.dtype))
    return Scores(theta, heads if keep else None, before)


@jit
def _block_diagonal(source: tl.tuple, feature: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The loader of the grouped weight's rows `output`, spread over all input features."""
    weight, output, live, OUTPUTS, INPUTS = source
    inside = live[:, None] & ((output // OUTPUTS)[:, None] == (feature // INPUTS)[None, :])
    return tl.load(weight + (output * INPUTS)[:, None] + (feature % INPUTS)[None, :], inside, 0.0)


@jit
def _reach(
    first: tl.tensor, COUNT: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, END: tl.constexpr
) -> tl.tuple:
    """The features across the grouped product that share a head with COUNT from `first` on."""
    return first // OWN * OTHER, tl.minimum(((first + COUNT - 1) // OWN + 1) * OTHER, END)


@kernel
def _score_heads(
    x: tl.tensor,
    grouped: tl.tensor,
    grouped_bias: tl.tensor,
    score: tl.tensor,
    score_bias: tl.tensor,
    theta: tl.tensor,
    heads: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    INPUTS: tl.constexpr,
    BH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    OUTPUTS: tl.constexpr = K // (D // INPUTS)
    row, column = locate(K, BM, BN)
    edge = tl.program_id(0) % ((K + BN - 1) // BN) * BN
    left, total = lanes(x, row, rows, D, 1), tl.zeros((BM, BN), tl.float32)
    for first in tl.range(0, min(BN, K), BH, num_stages=1):
        output = edge + first + tl.arange(0, BH)
        bias = tl.load(grouped_bias + output, output < K, 0.0)
        if theta is not None:
            right = strided(lanes(score, column, K, K, 1), output, K)
        start, stop = _reach(edge + first, BH, OUTPUTS, INPUTS, D)
        blocks = (grouped, output, output < K, OUTPUTS, INPUTS)
        tile = tl.zeros((BM, BH), tl.float32)
        tile = multiply(tile, left, _block_diagonal, blocks, start, stop, BK, DTYPE) + bias[None, :]
        if before is not None:
            store_tile(before, K, row, rows, output, K, tile)
        tile = gelu(tile, DTYPE)
        if heads is not None:
            store_tile(heads, K, row, rows, output, K, tile)
        if theta is not None:
            total = add_product(total, tile, right, DTYPE)
    if theta is not None:
        store_tile(theta, K, row, rows, column, K, total + load_vector(score_bias, column, K))


def _launcher(x: Tensor, grouped: Affine, score: Affine, keep: bool) -> Scores:
    (rows, width), (core, inputs) = x.shape, grouped.weight.shape
    tile = tile_for("chained", rows, x.dtype, core, width)
    if apart := core > tile["BN"]:
        tile = tile_for("product", rows, x.dtype, core, cdiv(64 * width, core))
    theta, heads, before = (
        x.new_empty(rows, core) if wanted else None for wanted in (not apart, keep or apart, keep)
    )
    between = tile["BN"] if apart else min(tile["BN"], tile["BK"])
    launch(
        _score_heads,
        grid_for(tile, rows, core),
        *(x, *grouped, *score, theta, heads, before, rows, width, core, inputs, between),
        **tile,
    )
    if theta is None:
        assert heads is not None
        theta = linear.launcher(heads, *score).out
    return Scores(theta, heads if keep else None, before)


score_heads = Operation(_launcher, _twin)


class HeadGradients(NamedTuple):
    heads: Tensor  # [rows, k], of the grouped product's result
    x: Tensor  # [rows, d], before the GELU that made x


def _backward_twin(
    d_theta: Tensor, grouped: Tensor, score: Tensor, before: Tensor, x_before: Tensor
) -> HeadGradients:
    """Back through both weights, and through the GELUs whose inputs are given."""
    d_heads = activate_twin(d_theta @ score, False, False, before).out
    weight = grouped.unflatten(0, (x_before.shape[1] // grouped.shape[1], -1)).mT
    d_x = activate_twin(_by_head_twin(d_heads, weight), False, False, x_before).out
    return HeadGradients(d_heads, d_x)


@kernel
def _score_heads_backward(
    d_theta: tl.tensor,
    grouped: tl.tensor,
    score: tl.tensor,
    before: tl.tensor,
    x_before: tl.tensor,
    d_heads: tl.tensor,
    d_x: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    INPUTS: tl.constexpr,
    BH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = d_theta.dtype.element_ty
    OUTPUTS: tl.constexpr = K // (D // INPUTS)
    row, column = locate(D, BM, BN)
    edge = tl.program_id(0) % ((D + BN - 1) // BN) * BN
    start, stop = _reach(edge, BN, INPUTS, OUTPUTS, K)
    left = lanes(d_theta, row, rows, K, 1)
    x_slope_at = strided(lanes(x_before, row, rows, D, 1), column, D)
    total = tl.zeros((BM, BN), tl.float32)
    for first in tl.range(start, stop, BH, num_stages=1):
        output = first + tl.arange(0, BH)
        slope_at = strided(lanes(before, row, rows, K, 1), output, K)
        blocks = _block_diagonal((grouped, output, output < stop, OUTPUTS, INPUTS), column, D)
        tile = weighted(left, lanes(score, output, stop, 1, K), K, BK)
        tile *= gelu_slope(slope_at.to(tl.float32), DTYPE)
        # A head's gradient is written by the program that has its first input.
        own = (output < stop) & (output // OUTPUTS * INPUTS >= edge)
        at = d_heads + row.to(tl.int64)[:, None] * K + output[None, :]
        tl.store(at, tile.to(DTYPE), (row < rows)[:, None] & own[None, :])
        total = add_product(total, tile, tl.trans(blocks), DTYPE)
    total *= gelu_slope(x_slope_at.to(tl.float32), DTYPE)
    store_tile(d_x, D, row, rows, column, D, total)


def _backward_launcher(
    d_theta: Tensor, grouped: Tensor, score: Tensor, before: Tensor, x_before: Tensor
) -> HeadGradients:
    (rows, width), (core, inputs) = x_before.shape, grouped.shape
    result = HeadGradients(torch.empty_like(before), torch.empty_like(x_before))
    tile = tile_for("chained_backward", rows, d_theta.dtype, width, core)
    reach = cdiv(tile["BN"], inputs) * core * inputs // width
    launch(
        _score_heads_backward,
        grid_for(tile, rows, width),
        *(d_theta, grouped, score, before, x_before, *result),
        *(rows, width, core, inputs, cut(tile["BK"], reach)),
        **tile,
    )
    return result


score_heads_backward = Operation(_backward_launcher, _backward_twin)
