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
from carnet.kernels.language import begin, cdiv, jit, kernel, tl
from carnet.kernels.product import chosen, lanes, multiply, strided
from carnet.kernels.sums import (
    Partial,
    add_partials,
    finish_partial,
    partial_arguments,
    share_of,
    unspecialised,
)
from carnet.kernels.tiles import PROGRAMS, size_class, tile_for


class WeightGradient(NamedTuple):
    """Write d_outᵀ·x to `weight` [N, K], and the sum of `d_out` [rows, N] to `bias`.

    `d_out` and `x` are contiguous, and `weight` has contiguous rows. A grouped `weight` is
    [N, K / heads], and takes the blocks on the diagonal.
    """

    d_out: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None


def _twin(like: Tensor, jobs: Sequence[WeightGradient], partials: Sequence[Partial]) -> None:
    """Do `jobs`, whose operands have the dtype of `like`, and finish `partials` on the way."""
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
    for parts, out in partials:
        torch.sum(parts, 0, out=out)


@jit
def _ones(source: tl.tuple, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """One lane of ones. As a product, a bias's sum keeps pace with the weight's tiles."""
    return tl.where((tl.arange(0, 16) == 0)[:, None] & (row < stop)[None, :], 1.0, 0.0)


@kernel
def _weight_gradients(
    d_outs: tl.tuple,
    xs: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    lengths: tl.tuple,
    parts: tl.tuple,
    counts: tl.tuple,
    outs: tl.tuple,
    NS: tl.constexpr,
    KS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_STRIDES: tl.constexpr,
    FIRSTS: tl.constexpr,
    BIAS_FIRSTS: tl.constexpr,
    SIZES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STRIDES: tl.constexpr,
    SUM_FIRSTS: tl.constexpr,
    CELLS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    # The weights' tiles take longest and come first, then the biases', then the partial sums.
    DTYPE: tl.constexpr = d_outs[0].dtype.element_ty
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if program < BIAS_FIRSTS[0]:
        N, K, inputs = chosen(NS, FIRSTS), chosen(KS, FIRSTS), chosen(INPUTS, FIRSTS)
        tile, across, outputs = program - chosen(FIRSTS, FIRSTS), tl.cdiv(K, BN), N // (K // inputs)
        top, edge = tile // across * BM, tile % across * BN
        if (top // outputs * inputs < edge + BN) & (
            edge < ((top + BM - 1) // outputs + 1) * inputs
        ):
            output, column = top + tl.arange(0, BM), edge + tl.arange(0, BN)
            start, stop = share_of(chosen(lengths, FIRSTS) // 2, split, splits, BK)
            left = lanes(chosen(d_outs, FIRSTS), output, N, 1, N)
            right = lanes(chosen(xs, FIRSTS), column, K, 1, K)
            total = tl.zeros((BM, BN), tl.float32)
            total = multiply(total, left, strided, right, start, stop, BK, DTYPE)
            within = column[None, :] - (output // outputs * inputs)[:, None]
            at = chosen(weights, FIRSTS) + split * N * inputs + output * chosen(ROW_STRIDES, FIRSTS)
            inside = (output < N)[:, None] & (within >= 0) & (within < inputs)
            tl.store(at[:, None] + within, total, inside)
    elif program < SUM_FIRSTS[0]:
        N = chosen(NS, BIAS_FIRSTS)
        output = (program - chosen(BIAS_FIRSTS, BIAS_FIRSTS)) * BM + tl.arange(0, BM)
        start, stop = share_of(chosen(lengths, BIAS_FIRSTS) // 2, split, splits, BK)
        left = lanes(chosen(d_outs, BIAS_FIRSTS), output, N, 1, N)
        sums = multiply(tl.zeros((BM, 16), tl.float32), left, _ones, (N,), start, stop, BK, DTYPE)
        tl.store(chosen(biases, BIAS_FIRSTS) + split * N + output, tl.sum(sums, 1), output < N)
    elif len(parts) > 0:  # noqa: SIM102 (one test is made by the compiler, one by the program)
        if split == 0:
            finish_partial(parts, counts, outs, SIZES, WIDTHS, STRIDES, SUM_FIRSTS, CELLS, 32)


def _splits(jobs: Sequence[WeightGradient], tiles: list[int], most_rows: int) -> int:
    """How many programs share a tile's rows. Each further one costs a copy of the gradients."""
    rows = len(jobs[0].x)
    work = sum(count * len(job.x) for job, count in zip(jobs, tiles, strict=True)) / rows
    splits = 1 if size_class(most_rows) == 0 else min(int(PROGRAMS / 2 / work), rows // 256)
    if jobs[0].x.dtype == torch.float32:  # a longer sum would round off more than stock PyTorch
        splits = max(splits, min(cdiv(rows, 4096), PROGRAMS))
    return max(1, splits)


def _launch_together(
    jobs: Sequence[WeightGradient], partials: Sequence[Partial], most_rows: int
) -> list[Partial]:
    """Launch `jobs`, longest first, and `partials`. Returns the sums that are left to finish."""
    d_outs, xs, weights, biases = zip(*jobs, strict=True)
    outputs, features = (tuple(t.shape[1] for t in each) for each in (d_outs, xs))
    tile = tile_for("weight_gradient", most_rows, xs[0].dtype, max(features), 2**20)
    down = [cdiv(n, tile.BM) for n in outputs]
    tiles = [n * cdiv(k, tile.BN) for n, k in zip(down, features, strict=True)]
    *firsts, end = accumulate(tiles, initial=0)
    of_biases = (n * (bias is not None) for n, bias in zip(down, biases, strict=True))
    *bias_firsts, end = accumulate(of_biases, initial=end)
    sums, splits = partial_arguments(partials, end, 128), _splits(jobs, tiles, most_rows)
    left: list[Partial] = []

    def target(out: Tensor) -> Tensor:
        if splits == 1:
            return out
        left.append(Partial(out.new_empty(splits, *out.shape), out))
        return left[-1].parts

    targets = tuple(map(target, weights))
    launch(
        _weight_gradients,
        (sums["SUM_FIRSTS"][-1], splits),
        *(d_outs, xs, targets),
        biases=tuple(w if b is None else target(b) for w, b in zip(targets, biases, strict=True)),
        lengths=unspecialised(map(len, xs)),
        NS=outputs,
        KS=features,
        INPUTS=tuple(weight.shape[1] for weight in weights),
        ROW_STRIDES=tuple(weight.stride(-2) for weight in targets),
        FIRSTS=tuple(firsts),
        BIAS_FIRSTS=tuple(bias_firsts),
        **sums,
        **tile._asdict(),
    )
    return left


def _launcher(like: Tensor, jobs: Sequence[WeightGradient], partials: Sequence[Partial]) -> None:
    # One odd width would cost every job in its launch the wide loads.
    groups: dict[bool, list[WeightGradient]] = {}
    for job in sorted(jobs, key=lambda job: -len(job.x)):
        groups.setdefault(job.d_out.shape[1] % 16 + job.x.shape[1] % 16 > 0, []).append(job)
    left = []
    for number, group in enumerate(groups.values()):
        left += _launch_together(group, () if number else partials, len(like))
    if left:
        add_partials(left)


weight_gradients = Operation(_launcher, _twin)
