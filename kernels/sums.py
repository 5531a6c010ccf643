"""Sums over rows in a fixed order. No kernel uses floating-point atomics, so a seed repeats."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import lanes, strided
from carnet.kernels.tiles import PROGRAMS


def _twin(x: Tensor, batch: int) -> Tensor:
    """Sum contiguous `x` [B·C, d] over each sample's channels: a per-sample bias's gradient."""
    return x.view(batch, -1, x.shape[1]).sum(1)


@jit
def _lane_sums(source: tl.tuple, start: tl.tensor, stop: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """Sum each of `lanes` over the depths from `start` to `stop`, in fp32 and in a fixed order."""
    total = tl.zeros((source[1].shape[0], BK), tl.float32)
    for first in tl.range(start, stop, BK, num_stages=2):
        total += strided(source, first + tl.arange(0, BK), stop).to(tl.float32)
    return tl.sum(total, 1)


@jit
def share_of(count: tl.tensor, part: tl.tensor, parts: tl.tensor, BK: tl.constexpr) -> tl.tuple:
    """The range that is `part` of `parts` of `count` rows. It may be empty."""
    each = tl.cdiv(count, parts * BK) * BK
    return part * each, tl.minimum(part * each + each, count)


@kernel
def _sample_sums(
    x: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    column = tl.program_id(1) * BN + tl.arange(0, BN)
    own = lanes(x + (part // splits).to(tl.int64) * channels * N, column, N, 1, N)
    start, stop = share_of(channels, part % splits, splits, BK)
    total = _lane_sums(own, start, stop, BK).to(out.dtype.element_ty)
    tl.store(out + part.to(tl.int64) * N + column, total, column < N)


def _launcher(x: Tensor, batch: int) -> Tensor:
    channels, width = len(x) // batch, x.shape[1]
    across = cdiv(width, 64)
    splits = max(1, min(channels // 1024, cdiv(2 * PROGRAMS, batch * across)))
    out = x.new_empty(batch, width)
    if splits > 1:
        parts = x.new_empty(batch * splits, width, dtype=torch.float32)
        launch(_sample_sums, (batch * splits, across), x, parts, channels, splits, width, 64, 64)
        x, channels = parts, splits
    launch(_sample_sums, (batch, across), x, out, channels, 1, width, 64, 64)
    return out


sample_sums = Operation(_launcher, _twin)


class Partial(NamedTuple):
    """Contiguous fp32 `parts` [n, ...] whose sum belongs in `out`, which has contiguous rows."""

    parts: Tensor
    out: Tensor


def unspecialised(count: int) -> int:
    """`count` as an odd number above 1, which a kernel halves.

    Triton compiles a variant for each integer that is 1 or a multiple of 16, and inside a tuple it
    cannot be told not to.
    """
    return 2 * count + 1


@jit
def field(jobs: tl.tuple, firsts: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    """A field of the job that this program works on. Job i starts at program `firsts[i]`."""
    value = jobs[0][FIELD]
    for i in tl.static_range(1, len(jobs)):
        value = tl.where(tl.program_id(0) >= firsts[i], jobs[i][FIELD], value)
    return value


@kernel
def _add_partials(jobs: tl.tuple, firsts: tl.tuple, BN: tl.constexpr, BK: tl.constexpr) -> None:
    parts, count, size = field(jobs, firsts, 0), field(jobs, firsts, 1) // 2, field(jobs, firsts, 2)
    out, width, stride = field(jobs, firsts, 3), field(jobs, firsts, 4), field(jobs, firsts, 5)
    cell = (tl.program_id(0) - field(jobs, firsts, 6)) * BN + tl.arange(0, BN)
    total = _lane_sums(lanes(parts, cell, size, 1, size), 0, count, BK)
    tl.store(out + cell // width * stride + cell % width, total, cell < size)


def add_partials(partials: Sequence[Partial]) -> None:
    """Finish all of `partials` in one launch."""
    *firsts, programs = accumulate((cdiv(out.numel(), 256) for _, out in partials), initial=0)
    jobs = tuple(
        (
            *(parts, unspecialised(len(parts)), out.numel()),
            *(out, out.shape[-1], out.stride(0) if out.ndim > 1 else 0, first),
        )
        for (parts, out), first in zip(partials, firsts, strict=True)
    )
    launch(_add_partials, (programs,), jobs, tuple(firsts), BN=256, BK=16)
