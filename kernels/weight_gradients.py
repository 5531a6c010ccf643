"""The gradients of many weights and biases in one launch.

Each is small and sums over very many rows, so alone it cannot fill a card. Together, and with the
rows split between programs where that is still not enough, they can.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, kernel, tl
from carnet.kernels.product import add_product, chosen, lanes, multiply, strided
from carnet.kernels.sums import Partial, add_partials, share_of, unspecialised
from carnet.kernels.tiles import PROGRAMS, tile_for


class WeightGradient(NamedTuple):
    """Write d_outᵀ·x to `weight` [N, K], and the sum of `d_out` [rows, N] to `bias`.

    `d_out` and `x` are contiguous, and `weight` has contiguous rows. A grouped `weight` is
    [N, K / heads], and takes the blocks on the diagonal.
    """

    d_out: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None


def _twin(like: Tensor, jobs: Sequence[WeightGradient]) -> None:
    """Do `jobs`, whose operands have the dtype of `like`, one of the pass's activations."""
    for d_out, x, weight, bias in jobs:
        if (heads := x.shape[1] // weight.shape[1]) > 1:
            d_heads, x_heads = (t.view(len(t), heads, -1).transpose(0, 1) for t in (d_out, x))
            weight.copy_(torch.bmm(d_heads.mT, x_heads).flatten(0, 1))
        elif weight.dtype == x.dtype:
            torch.mm(d_out.T, x, out=weight)
        else:
            weight.copy_(d_out.T @ x)
        if bias is not None:
            torch.sum(d_out, 0, dtype=bias.dtype, out=bias)


@kernel
def _weight_gradients(
    d_outs: tl.tuple,
    xs: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    lengths: tl.tuple,
    NS: tl.constexpr,
    KS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_STRIDES: tl.constexpr,
    BIASED: tl.constexpr,
    FIRSTS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = d_outs[0].dtype.element_ty
    split, splits = tl.program_id(1), tl.num_programs(1)
    N, K, inputs = chosen(NS, FIRSTS), chosen(KS, FIRSTS), chosen(INPUTS, FIRSTS)
    tile, across = tl.program_id(0) - chosen(FIRSTS, FIRSTS), tl.cdiv(K, BN)
    top, edge, outputs = tile // across * BM, tile % across * BN, N // (K // inputs)
    diagonal = top // outputs * inputs  # the first column that these rows have
    if (diagonal < edge + BN) & (edge < ((top + BM - 1) // outputs + 1) * inputs):
        output, column = top + tl.arange(0, BM), edge + tl.arange(0, BN)
        start, stop = share_of(chosen(lengths, FIRSTS) // 2, split, splits, BK)
        left = lanes(chosen(d_outs, FIRSTS), output, N, 1, N)
        right = lanes(chosen(xs, FIRSTS), column, K, 1, K)
        total = tl.zeros((BM, BN), tl.float32)
        if (edge <= diagonal) & (chosen(BIASED, FIRSTS) == 1):
            # As a product with ones, the bias's sum uses the operand that is already there.
            ones, sums = tl.full((16, BK), 1.0, tl.float32), tl.zeros((BM, 16), tl.float32)
            for first in range(start, stop, BK):
                row = first + tl.arange(0, BK)
                d_out = strided(left, row, stop)
                total = add_product(total, d_out, strided(right, row, stop), DTYPE)
                sums = add_product(sums, d_out, ones, DTYPE)
            first_of_all = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, sums, 0.0), 1)
            tl.store(chosen(biases, FIRSTS) + split * N + output, first_of_all, output < N)
        else:
            total = multiply(total, left, strided, right, start, stop, BK, DTYPE)
        within = column[None, :] - (output // outputs * inputs)[:, None]
        at = chosen(weights, FIRSTS) + split.to(tl.int64) * N * inputs
        at += output * chosen(ROW_STRIDES, FIRSTS)
        inside = (output < N)[:, None] & (within >= 0) & (within < inputs)
        tl.store(at[:, None] + within, total, inside)


def _splits(jobs: Sequence[WeightGradient], tiles: list[int]) -> int:
    """How many programs share a tile's rows. Each further one costs a copy of the gradients."""
    rows = len(jobs[0].x)
    work = sum(count * len(job.x) for job, count in zip(jobs, tiles, strict=True)) / rows
    splits = min(int(PROGRAMS / work), rows // 512)
    if jobs[0].x.dtype == torch.float32:  # a longer sum would round off more than stock PyTorch
        splits = max(splits, min(cdiv(rows, 4096), 2 * PROGRAMS))
    return max(1, splits)


def _launch_together(like: Tensor, jobs: Sequence[WeightGradient]) -> list[Partial]:
    """Launch `jobs`, longest first. Returns the sums that are left to finish."""
    d_outs, xs, weights, biases = zip(*jobs, strict=True)
    outputs, features = (tuple(t.shape[1] for t in each) for each in (d_outs, xs))
    tile = tile_for("weight_gradient", len(like), like.dtype, like.shape[1], 2**20)
    sizes = zip(outputs, features, strict=True)
    tiles = [cdiv(n, tile["BM"]) * cdiv(k, tile["BN"]) for n, k in sizes]
    *firsts, end = accumulate(tiles, initial=0)
    splits = _splits(jobs, tiles)
    left: list[Partial] = []

    def target(out: Tensor) -> Tensor:
        if splits == 1:
            return out
        left.append(Partial(out.new_empty(splits, *out.shape), out))
        return left[-1].parts

    targets = tuple(map(target, weights))
    launch(
        _weight_gradients,
        (end, splits),
        *(d_outs, xs, targets),
        biases=tuple(w if b is None else target(b) for w, b in zip(targets, biases, strict=True)),
        lengths=unspecialised(map(len, xs)),
        NS=outputs,
        KS=features,
        INPUTS=tuple(weight.shape[1] for weight in weights),
        ROW_STRIDES=tuple(weight.stride(-2) for weight in targets),
        BIASED=tuple(int(bias is not None) for bias in biases),
        FIRSTS=tuple(firsts),
        **tile,
    )
    return left


def _launcher(like: Tensor, jobs: Sequence[WeightGradient]) -> None:
    # One odd width would cost every job in its launch the wide loads.
    groups: dict[bool, list[WeightGradient]] = {}
    for job in sorted(jobs, key=lambda job: -len(job.x)):
        groups.setdefault(job.d_out.shape[1] % 16 + job.x.shape[1] % 16 > 0, []).append(job)
    if left := [part for group in groups.values() for part in _launch_together(like, group)]:
        add_partials.launcher(like, left, False)


weight_gradients = Operation(_launcher, _twin)
