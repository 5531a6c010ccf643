"""Sums over rows in a fixed order. No kernel uses floating-point atomics, so a seed repeats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from carnet.kernels.dispatch import launch
from carnet.kernels.language import begin, cdiv, jit, kernel, tl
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


def partial_arguments(partials: Sequence[Partial], first: int, cells: int) -> dict[str, Any]:
    """What `finish_partial` takes, for programs from `first` on that sum so many `cells` each.

    The last of SUM_FIRSTS is where the programs end.
    """
    outs = tuple(out for _, out in partials)
    return {
        "parts": tuple(parts for parts, _ in partials),
        "counts": unspecialised(len(parts) for parts, _ in partials),
        "outs": outs,
        "SIZES": tuple(out.numel() for out in outs),
        "WIDTHS": tuple(out.shape[-1] for out in outs),
        "STRIDES": tuple(out.stride(0) if out.ndim > 1 else 0 for out in outs),
        "SUM_FIRSTS": tuple(accumulate((cdiv(o.numel(), cells) for o in outs), initial=first)),
        "CELLS": cells,
    }


@jit
def finish_partial(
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


@kernel
def _add_partials(
    parts: tl.tuple,
    counts: tl.tuple,
    outs: tl.tuple,
    SIZES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STRIDES: tl.constexpr,
    SUM_FIRSTS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    begin()
    finish_partial(parts, counts, outs, SIZES, WIDTHS, STRIDES, SUM_FIRSTS, CELLS, 2)


def add_partials(partials: Sequence[Partial]) -> None:
    """Finish `partials`, which are large and have few parts, in one launch."""
    arguments = partial_arguments(partials, 0, 2048)
    launch(_add_partials, arguments["SUM_FIRSTS"][-1:], **arguments)
