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
from carnet.kernels.language import cdiv, kernel, power_of_two, tl
from carnet.kernels.product import store_tile, strided
from carnet.kernels.sums import share_of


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
    BK: tl.constexpr,
) -> None:
    # A sample's programs split its slots. The grid's second axis has two jobs, and then the copies.
    PARTS: tl.constexpr = (K + BM - 1) // BM
    sample, part, job = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.program_id(1)
    slot, every = part * BM + tl.arange(0, BM), tl.arange(0, BK)
    pick = tl.load(picks + sample * K + slot, slot < K, 0)
    row, to = sample * channels + pick, sample * K + slot
    if job == 0:
        place = tl.full((BM,), K, tl.int32)
        for first in range(0, K, BK):
            other = first + every
            holds = tl.load(picks + sample * K + other, other < K, -1)[None, :] == pick[:, None]
            place = tl.minimum(place, tl.min(tl.where(holds, other[None, :], K), 1))
        tl.store(places + to, place, slot < K)
        tl.store(drawn_rows + to, tl.where(place == slot, row, -1), slot < K)
    elif job == 1:
        # This one splits the channels. Without a sign, -1 is above every slot.
        start, stop = share_of(channels, part, PARTS, 1)
        own = slots + sample * channels
        for first in range(start, stop, BK):
            tl.store(own + first + every, -1, first + every < stop)
        tl.debug_barrier()
        unsigned = own.to(tl.pointer_type(tl.uint32))
        for first in range(0, K, BK):
            other = first + every
            channel = tl.load(picks + sample * K + other, other < K, -1)
            inside = (channel >= start) & (channel < stop)
            tl.atomic_min(unsigned + channel, (sample * K + other).to(tl.uint32), inside, "relaxed")
    for i in tl.static_range(len(sources)):
        if job == 2 + i:
            source = (sources[i] + row.to(tl.int64) * WIDTHS[i], slot < K, 1)
            for first in range(0, WIDTHS[i], BNS[i]):
                column = first + tl.arange(0, BNS[i])
                tile = strided(source, column, WIDTHS[i])
                store_tile(taken[i], WIDTHS[i], to, sample * K + K, column, WIDTHS[i], tile)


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
        (batch * cdiv(core, 16), 2 + len(sources)),
        *(sources, picks, *result, channels, widths),
        BNS=tuple(min(512, power_of_two(width)) for width in widths),
        K=core,
        BM=16,
        BK=128,
    )
    return result


take_drawn = Operation(_launcher, _twin)
