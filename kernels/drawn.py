"""The rows of the channels that pooling drew, which alone have a gradient in the aggregation.

A sample has k slots, and slot j holds the channel drawn for feature j. A channel that was drawn
more than once has all its gradient in its first slot, so the rows scatter back without conflict.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import begin, cdiv, jit, kernel, power_of_two, tl
from carnet.kernels.product import store_tile, strided


class Drawn(NamedTuple):
    """The numbers are int32, and -1 stands for none."""

    places: Tensor  # [B, k], the first slot of each feature's channel, within its sample
    rows: Tensor  # [B·k], the row (sample, channel) of each slot that is a first one
    slots: Tensor  # [B·C], the first slot of each row that was drawn
    taken: tuple[Tensor, ...]  # [B·k, any] each


def _twin(first: Tensor, others: Sequence[Tensor], picks: Tensor) -> Drawn:
    """Take from `first` and `others`, contiguous [B·C, any] each, the rows of `picks` [B, k]."""
    batch, core = picks.shape
    slot = torch.arange(batch * core, dtype=torch.int32, device=picks.device)
    rows = (slot // core * (len(first) // batch) + picks.flatten()).long()
    slots = slot.new_full((len(first),), -1)
    slots.scatter_reduce_(0, rows, slot, "amin", include_self=False)
    leading = slots[rows]
    taken = tuple(x.index_select(0, rows) for x in (first, *others))
    return Drawn(
        (leading % core).view_as(picks), rows.int().where(leading == slot, -1), slots, taken
    )


@jit
def _first_slots(
    picks: tl.tensor, channel: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """The first of a sample's slots that holds each `channel`, or K."""
    least = tl.full(channel.shape, K, tl.int32)
    for first in range(0, K, BK):
        slot = first + tl.arange(0, BK)
        holds = tl.load(picks + slot, slot < K, -1)[None, :] == channel[:, None]
        least = tl.minimum(least, tl.min(tl.where(holds, slot[None, :], K), 1))
    return least


@kernel
def _take_drawn(
    sources: tl.tuple,
    picks: tl.tensor,
    places: tl.tensor,
    drawn_rows: tl.tensor,
    slots: tl.tensor,
    taken: tl.tuple,
    channels: tl.tensor,
    WIDTHS: tl.constexpr,
    BNS: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    begin()
    # Of a sample's programs, the first take runs of slots and the rest runs of channels.
    TAKERS: tl.constexpr = (K + BM - 1) // BM
    each = TAKERS + tl.cdiv(channels, BC)
    sample, part = tl.program_id(0) // each, tl.program_id(0) % each
    picks += sample * K
    if part < TAKERS:
        slot = part * BM + tl.arange(0, BM)
        pick = tl.load(picks + slot, slot < K, 0)
        row, to = sample * channels + pick, sample * K + slot
        for i in tl.static_range(len(sources)):
            source = (sources[i] + row.to(tl.int64) * WIDTHS[i], slot < K, 1)
            for first in range(0, WIDTHS[i], BNS[i]):
                column = first + tl.arange(0, BNS[i])
                tile = strided(source, column, WIDTHS[i])
                store_tile(taken[i], WIDTHS[i], to, sample * K + K, column, WIDTHS[i], tile)
        place = _first_slots(picks, pick, K, 128)
        tl.store(places + to, place, slot < K)
        tl.store(drawn_rows + to, tl.where(place == slot, row, -1), slot < K)
    else:
        channel = (part - TAKERS) * BC + tl.arange(0, BC)
        found = _first_slots(picks, channel, K, 16)
        found = tl.where(found < K, sample * K + found, -1)
        tl.store(slots + sample * channels + channel, found, channel < channels)


def _launcher(first: Tensor, others: Sequence[Tensor], picks: Tensor) -> Drawn:
    (batch, core), sources = picks.shape, (first, *others)
    channels, widths = len(first) // batch, tuple(x.shape[1] for x in sources)
    result = Drawn(
        torch.empty_like(picks),
        picks.new_empty(batch * core),
        picks.new_empty(batch * channels),
        tuple(first.new_empty(batch * core, width) for width in widths),
    )
    launch(
        _take_drawn,
        (batch * (cdiv(core, 8) + cdiv(channels, 256)),),
        *(sources, picks, *result, channels, widths),
        BNS=tuple(min(512, power_of_two(width)) for width in widths),
        K=core,
        BM=8,
        BC=256,
    )
    return result


take_drawn = Operation(_launcher, _twin)
