"""The gradients of many weights and biases in one launch.

Each is small and sums over very many rows, so alone it cannot fill a card. Together, and with the
rows split between programs where that is still not enough, they can.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from carnet.kernels.cycle import Cycle, cycle_rows, gathered_steps
from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import lanes, multiply, strided
from carnet.kernels.sums import Partial, add_partials, field, share_of, unspecialised
from carnet.kernels.tiles import PROGRAMS, size_class, tile_for


class Job(NamedTuple):
    """Write d_outᵀ·x to `weight` [N, K / heads], and the sum of `d_out` [rows, N] to `bias`.

    With several heads, only the blocks on the diagonal count. All matrices have contiguous rows.
    """

    d_out: Tensor
    x: Tensor | Cycle
    weight: Tensor
    bias: Tensor | None = None
    heads: int = 1


def _twin(like: Tensor, jobs: Sequence[Job], partials: Sequence[Partial]) -> None:
    """Do `jobs`, whose operands have the dtype of `like`, and finish `partials` on the way."""
    for d_out, source, weight, bias, heads in jobs:
        x = source.dense if isinstance(source, Cycle) else source
        if heads > 1:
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


@jit
def _all_rows(source: tl.tuple, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    step, steps, table, phase, channels, W = source
    return gathered_steps(cycle_rows(row, stop, table, phase, None, channels, 0, W), step, steps)


@jit
def _picked_rows(source: tl.tuple, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    step, steps, table, phase, channels, W, picks, slots = source
    z = cycle_rows(row, stop, table, phase, picks, channels, slots, W)
    return gathered_steps(z, step, steps)


@kernel
def _weight_gradients(
    jobs: tl.tuple,
    firsts: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    table: tl.tensor = None,
    phase: tl.tensor = None,
    picks: tl.tensor = None,
    channels: tl.tensor = None,
    SLOTS: tl.constexpr = 0,
    W: tl.constexpr = 0,
) -> None:
    d_out, d_stride = field(jobs, firsts, 0), field(jobs, firsts, 1)
    rows, N, K = field(jobs, firsts, 2) // 2, field(jobs, firsts, 3), field(jobs, firsts, 4)
    across, program = field(jobs, firsts, 5), tl.program_id(0) - field(jobs, firsts, 6)
    DTYPE: tl.constexpr = d_out.dtype.element_ty
    split = tl.program_id(1)
    start, stop = share_of(rows, split, tl.num_programs(1), BK)
    top, edge = program // across * BM, program % across * BN
    output, column = top + tl.arange(0, BM), edge + tl.arange(0, BN)
    left = lanes(d_out, output, N, 1, d_stride)
    inputs = field(jobs, firsts, 7)
    outputs = N // (K // inputs)
    if edge >= K:  # the tile past the weight's edge is the bias's
        sums = tl.zeros((BM, 16), tl.float32)
        sums = multiply(sums, strided, left, _ones, (start,), start, stop, BK, DTYPE)
        tl.store(field(jobs, firsts, 8) + split * N + output, tl.sum(sums, 1), output < N)
    elif (top // outputs * inputs < edge + BN) & (edge < ((top + BM - 1) // outputs + 1) * inputs):
        total = tl.zeros((BM, BN), tl.float32)
        if table is None:
            x = lanes(field(jobs, firsts, 9), column, K, 1, field(jobs, firsts, 10))
            total = multiply(total, strided, left, strided, x, start, stop, BK, DTYPE)
        elif picks is None:
            z = (column, K, table, phase, channels, W)
            total = multiply(total, strided, left, _all_rows, z, start, stop, BK, DTYPE)
        else:
            picked = (column, K, table, phase, channels, W, picks, SLOTS)
            total = multiply(total, strided, left, _picked_rows, picked, start, stop, BK, DTYPE)
        within = column[None, :] - (output // outputs * inputs)[:, None]
        at = field(jobs, firsts, 11) + split * N * inputs + output * field(jobs, firsts, 12)
        inside = (output < N)[:, None] & (within >= 0) & (within < inputs)
        tl.store(at[:, None] + within, total, inside)


def _launch_together(jobs: list[Job], most_rows: int) -> list[Partial]:
    """Launch `jobs` that load alike, and return the sums that are left to finish."""
    source = jobs[0].x
    kind = "gathering" if isinstance(source, Cycle) else "weight_gradient"
    tile = tile_for(kind, most_rows, source.dtype, max(job.x.shape[1] for job in jobs), 2**20)
    across = [cdiv(job.x.shape[1], tile.BN) + (job.bias is not None) for job in jobs]
    *firsts, programs = accumulate(
        (cdiv(len(job.weight), tile.BM) * n for job, n in zip(jobs, across, strict=True)), initial=0
    )
    # One part is written in place, several to scratch. A tile class does one or the other.
    rows = max(len(job.d_out) for job in jobs)
    splits = 1 if size_class(most_rows) == 0 else max(2, min(PROGRAMS // programs, rows // 256))
    if source.dtype == torch.float32:  # a longer sum would round off more than stock PyTorch
        splits = max(splits, min(cdiv(rows, 4096), PROGRAMS))
    partials: list[Partial] = []

    def target(out: Tensor) -> Tensor:
        if splits == 1:
            return out
        partials.append(Partial(out.new_empty(splits, *out.shape), out))
        return partials[-1].parts

    fields: list[tuple[Any, ...]] = []
    for job, n, first in zip(jobs, across, firsts, strict=True):
        weight = target(job.weight)
        bias = weight if job.bias is None else target(job.bias)
        x = job.d_out if isinstance(job.x, Cycle) else job.x
        fields.append(
            (
                *(job.d_out, job.d_out.stride(0), unspecialised(len(job.d_out))),
                *(len(job.weight), job.x.shape[1], n, first, job.weight.shape[1], bias),
                *(x, x.stride(0), weight, weight.stride(-2)),
            )
        )
    cycle = source.arguments() if isinstance(source, Cycle) else {}
    grid = (programs, splits)
    launch(_weight_gradients, grid, tuple(fields), tuple(firsts), **tile._asdict(), **cycle)
    return partials


def _launcher(like: Tensor, jobs: Sequence[Job], partials: Sequence[Partial]) -> None:
    alike: defaultdict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        # One odd width would cost every job in its launch the wide loads.
        odd = job.d_out.shape[1] % 16 > 0 or job.x.shape[1] % 16 > 0
        alike[(odd, id(job.x) if isinstance(job.x, Cycle) else None)].append(job)
    left = [part for group in alike.values() for part in _launch_together(group, len(like))]
    if partials or left:
        add_partials([*partials, *left])


weight_gradients = Operation(_launcher, _twin)
