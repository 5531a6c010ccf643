"""Sums over rows in a fixed order. No kernel uses floating-point atomics, so a seed repeats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import chosen, lanes, strided


@jit
def lane_sums(source: tl.tuple, start: tl.tensor, stop: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """Sum each of `lanes` over the depths from `start` to `stop`, in fp32 and in a fixed order."""
    total = tl.zeros((source[1].shape[0], BK), tl.float32)
    for first in tl.range(start, stop, BK, num_stages=3):
        total += strided(source, first + tl.arange(0, BK), stop).to(tl.float32)
    return tl.sum(total, 1)


@jit
def share_of(count: tl.tensor, part: tl.tensor, parts: tl.tensor, BK: tl.constexpr) -> tl.tuple:
    """The range that is `part` of `parts` of `count` rows. It may be empty."""
    each = tl.cdiv(count, parts * BK) * BK
    return part * each, tl.minimum(part * each + each, count)


class Partial(NamedTuple):
    """Contiguous fp32 `parts` [n, ...] whose sum belongs in `out`, which has contiguous rows."""

    parts: Tensor
    out: Tensor


def unspecialised(counts: Iterable[int]) -> tuple[int, ...]:
    """`counts` as odd numbers above 1, which a kernel halves.

    Triton compiles a variant for each integer that is 1 or a multiple of 16, and inside a tuple it
    cannot be told not to.
    """
    return tuple(2 * count + 1 for count in counts)


def _twin(like: Tensor, partials: Sequence[Partial], many: bool) -> None:
    """Finish `partials` of a pass in the dtype of `like`. They have `many` parts, or are large."""
    for parts, out in partials:
        torch.sum(parts, 0, out=out)


@kernel
def _add_partials(
    parts: tl.tuple,
    counts: tl.tuple,
    outs: tl.tuple,
    SIZES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STRIDES: tl.constexpr,
    FIRSTS: tl.constexpr,
    CELLS: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    size, width = chosen(SIZES, FIRSTS), chosen(WIDTHS, FIRSTS)
    cell = (tl.program_id(0) - chosen(FIRSTS, FIRSTS)) * CELLS + tl.arange(0, CELLS)
    source = lanes(chosen(parts, FIRSTS), cell, size, 1, size)
    total = lane_sums(source, 0, chosen(counts, FIRSTS) // 2, BK)
    at = chosen(outs, FIRSTS) + cell // width * chosen(STRIDES, FIRSTS) + cell % width
    tl.store(at, total, cell < size)


def _launcher(like: Tensor, partials: Sequence[Partial], many: bool) -> None:
    cells, together = (16, 256) if many else (1024, 2)
    parts, outs = zip(*partials, strict=True)
    *firsts, end = accumulate((cdiv(out.numel(), cells) for out in outs), initial=0)
    launch(
        _add_partials,
        (end,),
        *(parts, unspecialised(map(len, parts)), outs),
        SIZES=tuple(out.numel() for out in outs),
        WIDTHS=tuple(out.shape[-1] for out in outs),
        STRIDES=tuple(out.stride(0) if out.ndim > 1 else 0 for out in outs),
        FIRSTS=tuple(firsts),
        CELLS=cells,
        BK=together,
    )


add_partials = Operation(_launcher, _twin)
