"""The learned cycle's look-back Z, and the gradient of its table.

Row (b, c) of Z is `table[(phase[b] + l) mod W, c]` for l < T. The embedding writes it once, and
every layer reads that copy.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, power_of_two, tl
from carnet.kernels.tiles import size_class


class Cycle(NamedTuple):
    """A contiguous `table` [W, C], and each sample's `phase` [B], which may be any integer."""

    table: Tensor
    phase: Tensor


def _positions(phase: Tensor, lookback: int, length: int) -> Tensor:
    return (phase[:, None] + torch.arange(lookback, device=phase.device)) % length


def gather_twin(cycle: Cycle, lookback: int, dtype: torch.dtype) -> Tensor:
    """Z [B·C, lookback]."""
    z = cycle.table.to(dtype)[_positions(cycle.phase, lookback, len(cycle.table))]
    return z.mT.reshape(-1, lookback).contiguous()


@jit
def wrapped(phase: tl.tensor, W: tl.tensor) -> tl.tensor:
    """`phase` mod W, from 0 up."""
    rest = (phase % W).to(tl.int32)  # takes the sign of `phase`
    return tl.where(rest < 0, rest + W, rest)


@jit
def gather(
    table: tl.tensor,
    phase: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    step: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """The [rows, steps] tile of Z. Neighbouring threads read neighbouring channels."""
    start = wrapped(tl.load(phase + row // channels, row < rows, 0), W)
    position = start[:, None] + (step % W)[None, :]
    position = tl.where(position < W, position, position - W)
    at = (row % channels)[:, None] + position.to(tl.int64) * channels
    return tl.load(table + tl.max_contiguous(at, [2, 1]))  # see window.py


def _twin(d_z: Tensor, phase: Tensor, d_table: Tensor) -> None:
    """Write to `d_table` [W, C] the gradient that `d_z` [B·C, T] gives the table."""
    by_step = d_z.view(len(phase), -1, d_z.shape[1]).mT.flatten(0, 1)
    positions = _positions(phase, d_z.shape[1], len(d_table)).flatten()
    d_table.zero_()
    if d_z.is_cuda:  # index_add_ would sum with atomics there, in no fixed order
        d_table.index_put_((positions,), by_step, accumulate=True)
    else:
        d_table.index_add_(0, positions, by_step)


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
    cell = (position < W)[:, None] & (channel < channels)[None, :]
    total = tl.zeros((BW, BC, BV), tl.float32)  # neighbouring threads read neighbouring steps
    for first in range(0, batch * LAPS, BV):
        visit = first + tl.arange(0, BV)
        sample = visit // LAPS
        step = position[:, None] - wrapped(tl.load(phase + sample, sample < batch, 0), W)[None, :]
        step = tl.where(step < 0, step + W, step) + (visit % LAPS * W)[None, :]
        row = channel[:, None] + sample.to(tl.int64)[None, :] * channels
        live = ((sample < batch)[None, :] & (step < T))[:, None, :] & cell[:, :, None]
        at = tl.max_contiguous(row[None, :, :] * T + step[:, None, :], [2, 1, 1])
        total += tl.load(d_z + at, live, 0.0)
    own = d_table + position.to(tl.int64)[:, None] * channels + channel[None, :]
    tl.store(own, tl.sum(total, 2), cell)


def _launcher(d_z: Tensor, phase: Tensor, d_table: Tensor) -> None:
    length, channels = d_table.shape
    size = size_class(*d_z.shape)
    positions, together = min(32, power_of_two(length)), 8 if size else 1
    launch(
        _table_gradient,
        (cdiv(channels, together) * cdiv(length, positions),),
        *(d_z, phase, d_table, len(phase), channels, d_z.shape[1], length),
        BV=(4096 if size else 1024) // (together * positions),
        BC=together,
        BW=positions,
    )


table_gradient = Operation(_launcher, _twin)
