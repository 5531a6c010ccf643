"""The counter-based generator behind dropout and pooling, in PyTorch and in Triton.

A draw is a pure function of (seed, step, site, sample, channel, feature), so the backward pass
redraws instead of saving, a replayed graph draws afresh once the step in device memory moves, and
a shard draws what one device would. In wrapping 32-bit arithmetic:

    scramble(x):   x *= 0x7feb352d;  x ^= x >> 15;  x *= 0x846ca68b
    mix(x):        x ^= x >> 16;  x = scramble(x);  x ^= x >> 16
    absorb(h, v):  mix((h ^ v) + 0x9e3779b9)

    key     = absorb(absorb(absorb(0, seed), step), site)
    row     = absorb(absorb(key, sample), channel)
    column  = absorb(absorb(~key, seed), feature)
    bits    = scramble(row ^ column)
    uniform = ((bits >> 9) + 0.5) / 2^23

The constants of `mix` are those of Chris Wellons's lowbias32. Only `scramble` is paid for each
element, which keeps the generator cheap in an epilogue and on a CPU. csrc/ has the CUDA version.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from carnet.kernels.language import jit, tl

Integers = Any  # int32 in a tensor or a NumPy array, or the low 32 bits of an int


class Noise(NamedTuple):
    """One stream of draws. `state` is int64 (seed, step); a shard gives its global offsets."""

    state: Tensor
    site: int = 0
    first_sample: int = 0
    first_channel: int = 0


@dataclass(frozen=True)
class Dropout:
    """Dropout on rows of (sample, channel), with `channels` rows to a sample."""

    noise: Noise
    rate: float
    channels: int
    masks: dict[torch.Size, Tensor] = field(default_factory=dict)  # the twins draw each once

    @property
    def threshold(self) -> int:
        """An element is kept when its bits, read as signed, are at least this."""
        return int(self.rate * 2**32) - 2**31

    @property
    def boost(self) -> float:
        return 1 / (1 - self.rate)


def _xorshift_(x: Integers, by: int) -> Integers:
    shifted = x >> by
    shifted &= (1 << 32 - by) - 1  # int32 shifts in its sign
    x ^= shifted
    return x


def _scramble_(x: Integers) -> Integers:
    x *= 0x7FEB352D
    x = _xorshift_(x, 15)
    x *= 0x846CA68B - 2**32
    return x


def _absorb(state: Integers, value: Integers) -> Integers:
    x = _xorshift_(_scramble_(_xorshift_((state ^ value) + (0x9E3779B9 - 2**32), 16)), 16)
    return (x + 2**31) % 2**32 - 2**31 if isinstance(x, int) else x


def bits(noise: Noise, batch: int, channels: int, features: int) -> Tensor:
    """Random int32 [batch, channels, features]."""
    # The keys take a hundred tiny operations, which Python and NumPy do five times as fast.
    state = noise.state.to(torch.int32)
    on_host = state.is_cpu and type(state) is Tensor

    def count(first: int, n: int) -> Integers:
        if on_host:
            return np.arange(first, first + n, dtype=np.int32)
        return torch.arange(first, first + n, dtype=torch.int32, device=state.device)

    seed, step = state.tolist() if on_host else state
    key = _absorb(_absorb(_absorb(seed, 0), step), noise.site)
    sample = _absorb(key, count(noise.first_sample, batch))
    row = _absorb(sample[:, None], count(noise.first_channel, channels))
    column = _absorb(_absorb(~key, seed), count(0, features))
    return _scramble_(torch.as_tensor(row[:, :, None]) ^ torch.as_tensor(column))


def uniform(noise: Noise, batch: int, channels: int, features: int) -> Tensor:
    """Random float32 [batch, channels, features], strictly inside (0, 1)."""
    top = bits(noise, batch, channels, features).bitwise_right_shift_(9).bitwise_and_(2**23 - 1)
    return top.float().add_(0.5).mul_(2**-23)


def mask_twin(like: Tensor, dropout: Dropout) -> Tensor:
    """Ones where `dropout` keeps an element of `like` [rows, features], and zeros elsewhere."""
    if like.shape not in dropout.masks:
        drawn = bits(dropout.noise, len(like) // dropout.channels, dropout.channels, like.shape[1])
        dropout.masks[like.shape] = drawn.view(like.shape).ge_(dropout.threshold).to(like.dtype)
    return dropout.masks[like.shape]


def drop_twin(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Apply `dropout` to `x` [rows, features]."""
    if dropout is None:
        return x
    return (x * mask_twin(x, dropout)).mul_(dropout.boost)


def dropout_arguments(dropout: Dropout | None) -> dict[str, Any]:
    """The kernel arguments that `drop` takes, but for `channels`."""
    noise = dropout.noise._asdict() if dropout else dict.fromkeys(Noise._fields)
    threshold, boost = (dropout.threshold, dropout.boost) if dropout else (0, 1.0)
    return {**noise, "THRESHOLD": threshold, "BOOST": boost}


@jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x * tl.full((), 0x7FEB352D, tl.uint32)
    return (x ^ (x >> 15)) * tl.full((), 0x846CA68B, tl.uint32)


@jit
def _absorbed(state: tl.tensor, value: tl.tensor) -> tl.tensor:
    x = (state ^ value.to(tl.uint32)) + tl.full((), 0x9E3779B9, tl.uint32)
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


@jit
def tile_bits(
    state: tl.tensor, site: tl.tensor, sample: tl.tensor, channel: tl.tensor, feature: tl.tensor
) -> tl.tensor:
    """Random int32 [rows, features], for rows at the global `sample` and `channel`."""
    seed = tl.load(state).to(tl.uint32)
    key = _absorbed(_absorbed(_absorbed(tl.full((), 0, tl.uint32), seed), tl.load(state + 1)), site)
    row = _absorbed(_absorbed(key, sample), channel)
    column = _absorbed(_absorbed(key ^ tl.full((), 0xFFFFFFFF, tl.uint32), seed), feature)
    return _scramble(row[:, None] ^ column[None, :]).to(tl.int32, bitcast=True)


@jit
def drop(
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
) -> tl.tensor:
    """Apply dropout to a tile, unless `state` is None."""
    if state is not None:
        sample, channel = first_sample + row // channels, first_channel + row % channels
        x = tl.where(tile_bits(state, site, sample, channel, column) >= THRESHOLD, x * BOOST, 0.0)
    return x
