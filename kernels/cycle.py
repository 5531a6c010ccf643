"""The learned cycle as an operand, and the gradient of its table.

Row (b, c) of Z is `table[(phase[b] + l) mod W, c]` for l < T. Kernels gather it in their loads, so
Z is never built; only the twins build it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, power_of_two, tl
from carnet.kernels.tiles import ELEMENTS, size_class


@dataclass(frozen=True)
class Cycle:
    """Z for contiguous `table` [W, C] and `phase` [B], which may be any integers.

    With `picks` [B, k] it has just the rows (b, picks[b, j]). `dtype` is that of the products.
    """

    table: Tensor
    phase: Tensor
    lookback: int
    dtype: torch.dtype
    picks: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def shape(self) -> tuple[int, int]:
        each = self.table.shape[1] if self.picks is None else self.picks.shape[1]
        return len(self.phase) * each, self.lookback

    def picked(self, picks: Tensor) -> Cycle:
        return replace(self, picks=picks)

    def rows(self) -> Tensor:
        """The numbers of the picked rows among all B·C."""
        assert self.picks is not None
        first = torch.arange(len(self.phase), device=self.device) * self.table.shape[1]
        return (first[:, None] + self.picks).flatten()

    def positions(self) -> Tensor:
        """The table's row for each sample and step, [B, T]."""
        steps = torch.arange(self.lookback, device=self.device)
        return (self.phase[:, None] + steps) % len(self.table)

    @cached_property
    def dense(self) -> Tensor:
        """Z itself, for the twins."""
        z = self.table.to(self.dtype)[self.positions()]
        if self.picks is not None:
            z = z.gather(2, self.picks.long()[:, None].expand(-1, self.lookback, -1))
        return z.mT.reshape(self.shape).contiguous()

    def arguments(self) -> dict[str, Any]:
        """The kernel arguments that `cycle_rows` takes, but for `rows`."""
        return {
            "table": self.table,
            "phase": self.phase,
            "picks": self.picks,
            "channels": self.table.shape[1],
            "SLOTS": 0 if self.picks is None else self.picks.shape[1],
            "W": len(self.table),
        }


@jit
def _wrapped(phase: tl.tensor, W: tl.constexpr) -> tl.tensor:
    rest = (phase % W).to(tl.int32)  # takes the sign of `phase`
    return tl.where(rest < 0, rest + W, rest)


@jit
def sample_and_channel(
    row: tl.tensor, rows: tl.tensor, picks: tl.tensor, channels: tl.tensor, SLOTS: tl.constexpr
) -> tl.tuple:
    if picks is not None:
        sample, channel = row // SLOTS, tl.load(picks + row, row < rows, 0)
    else:
        sample, channel = row // channels, row % channels
    return sample, channel


@jit
def cycle_rows(
    row: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    phase: tl.tensor,
    picks: tl.tensor,
    channels: tl.tensor,
    SLOTS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """Describe rows of Z for `gathered`."""
    sample, channel = sample_and_channel(row, rows, picks, channels, SLOTS)
    start = _wrapped(tl.load(phase + sample, row < rows, 0), W)
    return table + channel, row < rows, start, channels, W


@jit
def gathered_steps(source: tl.tuple, step: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The [steps, rows] tile of Zᵀ. Channels lie along its last axis, as they do in memory."""
    column, live, start, channels, W = source
    position = (step % W)[:, None] + start[None, :]
    position = tl.where(position < W, position, position - W)
    at = column[None, :] + position.to(tl.int64) * channels
    return tl.load(at, (step < stop)[:, None] & live[None, :], 0.0)


@jit
def gathered(source: tl.tuple, step: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The loader for `cycle_rows`."""
    return tl.trans(gathered_steps(source, step, stop))


def _twin(cycle: Cycle, d_z: Tensor, d_table: Tensor) -> None:
    """Write to `d_table` [W, C] the gradient that `d_z` [B·C, T] gives the table."""
    by_step = d_z.view(len(cycle.phase), -1, cycle.lookback).mT.flatten(0, 1)
    d_table.zero_()
    if d_z.is_cuda:  # index_add_ would sum with atomics there, in no fixed order
        d_table.index_put_((cycle.positions().flatten(),), by_step, accumulate=True)
    else:
        d_table.index_add_(0, cycle.positions().flatten(), by_step)


@kernel
def _table_gradient(
    d_z: tl.tensor,
    phase: tl.tensor,
    d_table: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    T: tl.constexpr,
    W: tl.constexpr,
    BV: tl.constexpr,
    BC: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    # Each cell of the table sums its own visits, one for each sample and lap, so no atomics.
    LAPS: tl.constexpr = (T + W - 1) // W
    across: tl.constexpr = (W + BW - 1) // BW
    channel = tl.program_id(0) // across * BC + tl.arange(0, BC)
    position = tl.program_id(0) % across * BW + tl.arange(0, BW)
    cell = (channel < channels)[:, None] & (position < W)[None, :]
    total = tl.zeros((BV, BC, BW), tl.float32)
    for first in range(0, batch * LAPS, BV):
        visit = first + tl.arange(0, BV)
        sample = visit // LAPS
        step = position[None, :] - _wrapped(tl.load(phase + sample, sample < batch, 0), W)[:, None]
        step = tl.where(step < 0, step + W, step) + (visit % LAPS * W)[:, None]
        row = sample.to(tl.int64)[:, None] * channels + channel[None, :]
        live = ((sample < batch)[:, None] & (step < T))[:, None, :] & cell[None, :, :]
        total += tl.load(d_z + row[:, :, None] * T + step[:, None, :], live, 0.0)
    at = d_table + position.to(tl.int64)[None, :] * channels + channel[:, None]
    tl.store(at, tl.sum(total, 0), cell)


def _launcher(cycle: Cycle, d_z: Tensor, d_table: Tensor) -> None:
    length, channels = d_table.shape
    size = size_class(len(d_z))
    positions, together = min(32, power_of_two(length)), (1, 8, 16)[size]
    launch(
        _table_gradient,
        (cdiv(channels, together) * cdiv(length, positions),),
        *(d_z, cycle.phase, d_table, len(cycle.phase), channels, cycle.lookback, length),
        BV=ELEMENTS[size] // (together * positions),
        BC=together,
        BW=positions,
    )


table_gradient = Operation(_launcher, _twin)
