"""Split-conformal intervals for each channel and step, from a rolling sample of recent errors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from carnet.errors import CarnetError

# The levels whose half-widths a model keeps, so that its size does not grow with its sample.
# Others are interpolated. 100 stands for the largest error.
LEVELS = (30.0, 50.0, 70.0, 80.0, 90.0, 95.0, 99.0, 100.0)

_MOST_WINDOWS, _FEWEST_WINDOWS = 1000, 50
_MOST_CELLS = 2**24  # windows x horizon x channels


@dataclass(frozen=True)
class Sampling:
    """Which windows' errors count: the latest `size` of those that start every `stride` rows."""

    stride: int
    size: int

    @classmethod
    def plan(cls, available: int, horizon: int, channels: int, cycle: int) -> "Sampling":
        """A sample of bounded cost from `available` consecutive windows."""
        most = min(max(_MOST_CELLS // (horizon * channels), _FEWEST_WINDOWS), _MOST_WINDOWS)
        stride = -(-available // most)
        while math.gcd(stride, cycle) > 1:  # or some times of day would never be sampled
            stride += 1
        # Recent enough to follow drift, and long enough to hold many unrelated windows.
        span = max(1000, 10 * horizon, 4 * cycle)
        return cls(stride, min(max(span // stride, 200), most))

    def origins(self, first: int, last: int) -> np.ndarray:
        """Every `stride`-th row from `last` back to no earlier than `first`, in rising order."""
        return np.arange(last, first - 1, -self.stride)[::-1].copy()


@dataclass(frozen=True)
class Calibration:
    widths: np.ndarray  # [levels, horizon, targets] float32, standardised
    counts: np.ndarray  # [horizon, targets] int32: the errors behind each width
    levels: tuple[float, ...] = LEVELS

    @classmethod
    def of(cls, errors: np.ndarray) -> "Calibration":
        """Summarise `errors` [windows, horizon, targets], which are NaN where unobserved."""
        ordered = np.abs(np.moveaxis(errors, 0, -1), dtype=np.float32, order="C")
        ordered.sort()
        counts = (~np.isnan(ordered)).sum(-1, dtype=np.int32)
        ranks = np.stack([np.minimum(_rank(counts, level), counts) for level in LEVELS], -1)
        widths = np.take_along_axis(ordered, np.maximum(ranks - 1, 0), -1)
        return cls(np.ascontiguousarray(np.moveaxis(widths, -1, 0)), counts)

    def width(self, level: float) -> np.ndarray:
        """The half-width [horizon, targets] at `level`, or NaN where the sample is too small."""
        supported = _rank(self.counts, level) <= self.counts
        above = int(np.searchsorted(self.levels, level))
        start, low = (self.levels[above - 1], self.widths[above - 1]) if above else (0.0, 0.0)
        share = (level - start) / (self.levels[above] - start)
        return np.where(supported, (1 - share) * low + share * self.widths[above], np.nan)


def check_levels(level: Any) -> list[float]:
    """`level` as a list of percentages, from None, one number or several."""
    if level is None:
        return []
    levels = list(level) if isinstance(level, Iterable) and not isinstance(level, str) else [level]
    for each in levels:
        if not isinstance(each, Real) or not 1 <= float(each) < 100:
            raise CarnetError(
                f"A level is a percentage from 1 to below 100, such as 80, not {each!r}."
            )
    return [float(each) for each in levels]


def check_support(levels: Iterable[float], errors: int) -> None:
    """Refuse a level that a sample of this many `errors` cannot support."""
    for level in levels:
        if _rank(errors, level) > errors:
            raise CarnetError(
                f"A level of {level:g} needs {math.ceil(level / (100 - level) - 1e-9):,} past "
                f"errors, and the calibration sample has {errors:,}. Use a lower level, or hold "
                f"out more rows with val_size (the sample's limit is {_MOST_WINDOWS:,})."
            )


def _rank(count: Any, level: float) -> np.ndarray:
    """Which of `count` sorted errors, from 1, bounds a new one with probability `level`."""
    return np.ceil((count + 1) * level / 100 - 1e-9).astype(np.int64)
