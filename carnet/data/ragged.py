"""Tracks of unequal length in one array, so that memory follows the rows and not the calendar."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each of `starts`, joined."""
    numbers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


@dataclass(frozen=True, eq=False)
class Ragged:
    """Track `i` is `data[offsets[i]:offsets[i + 1]]`, one cell for each tick from `first[i]` on.

    A single track is shared: it answers for every series.
    """

    data: np.ndarray  # [cells, width], NaN where missing
    offsets: np.ndarray  # [tracks + 1] int64
    first: np.ndarray  # [tracks] int64

    @classmethod
    def of(cls, data: np.ndarray, first: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(data, np.concatenate([[0], np.cumsum(lengths)]), first)

    @classmethod
    def blank(
        cls, first: np.ndarray, ends: np.ndarray, width: int, fill: float = np.nan
    ) -> "Ragged":
        return cls.of(np.full((int((ends - first).sum()), width), fill), first, ends - first)

    @classmethod
    def none(cls) -> "Ragged":
        """No columns, for any series."""
        return cls.blank(np.zeros(1, np.int64), np.zeros(1, np.int64), 0)

    @property
    def width(self) -> int:
        return self.data.shape[1]

    @property
    def shared(self) -> bool:
        return len(self.first) == 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def ends(self) -> np.ndarray:
        """The tick after each track's last cell."""
        return self.first + self.lengths

    @property
    def observed_ends(self) -> np.ndarray:
        """The tick after each track's last value in column 0, or its first tick if it has none."""
        seen = np.isfinite(self.data[:, 0])
        if seen.all():
            return self.ends
        after = np.concatenate([[0], np.flatnonzero(seen) + 1])
        after = after[np.searchsorted(after, self.offsets[1:], "right") - 1]
        return self.first + np.maximum(after - self.offsets[:-1], 0)

    @property
    def owner(self) -> np.ndarray:
        """The track of each cell."""
        return np.repeat(np.arange(len(self.first)), self.lengths)

    @property
    def ticks(self) -> np.ndarray:
        """The tick of each cell."""
        return runs(self.first, self.lengths)

    def locate(self, series: ArrayLike, ticks: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The cells of `series` at `ticks`, broadcast, and whether each exists. Others are 0."""
        series = np.zeros_like(series) if self.shared else np.asarray(series)
        rows = np.asarray(ticks) - self.first[series]
        inside = (rows >= 0) & (rows < self.lengths[series])
        return (self.offsets[series] + rows) * inside, inside

    def at(self, series: ArrayLike, ticks: ArrayLike) -> np.ndarray:
        """The data [..., width] of `series` at `ticks`, broadcast, with NaN outside a track."""
        cells, inside = self.locate(series, ticks)
        if not self.data.size:
            return np.full((*cells.shape, self.width), np.nan, self.data.dtype)
        found = self.data.take(cells, axis=0)
        found[~inside] = np.nan
        return found

    def select(self, tracks: ArrayLike) -> "Ragged":
        """A track of its own for each of `tracks`."""
        tracks = np.zeros_like(tracks) if self.shared else np.asarray(tracks)
        lengths = self.lengths[tracks]
        data = self.data.take(runs(self.offsets[tracks], lengths), axis=0)
        return Ragged.of(data, self.first[tracks], lengths)

    def cut(self, starts: np.ndarray | int | None, ends: np.ndarray | int | None) -> "Ragged":
        """What lies from `starts` to before `ends`. A shared track keeps what any series needs."""
        starts, ends = self.first if starts is None else starts, self.ends if ends is None else ends
        if self.shared:
            starts, ends = np.min(starts), np.max(ends)
        ends = np.minimum(ends, self.ends)
        first = np.minimum(np.maximum(starts, self.first), ends)
        if (ends - first == self.lengths).all():
            return replace(self, first=first)
        cells = runs(self.offsets[:-1] + first - self.first, ends - first)
        return Ragged.of(self.data.take(cells, axis=0), first, ends - first)

    def until(self, ends: np.ndarray, fill: float = np.nan) -> "Ragged":
        """Each track cut, or padded with `fill`, so that it ends at its one of `ends`."""
        kept = self.cut(None, ends)
        if (kept.ends == ends).all():
            return kept
        padded = Ragged.blank(kept.first, ends, self.width, fill)
        padded.data[runs(padded.offsets[:-1], kept.lengths)] = kept.data
        return padded

    def overlaid(self, top: "Ragged", tracks: np.ndarray, fill: float = np.nan) -> "Ragged":
        """These tracks with those of `top` laid on `tracks`, which may number further ones.

        The values of `top` win, but its empty cells erase nothing. Cells of neither get `fill`.
        """
        own = np.arange(len(self.first))
        layers = (self, own), (top, tracks)
        count = max(len(own), tracks.max(initial=0) + 1)
        first = np.full(count, np.iinfo(np.int64).max)
        ends = np.full(count, np.iinfo(np.int64).min)
        for layer, where in layers:
            first[where] = np.minimum(first[where], layer.first)
            ends[where] = np.maximum(ends[where], layer.ends)
        both = Ragged.blank(first, ends, self.width, fill)
        for layer, where in layers:
            cells = runs(both.offsets[where] + layer.first - first[where], layer.lengths)
            below = both.data[cells]
            wins = np.isfinite(layer.data) | (below == fill)
            both.data[cells] = np.where(wins, layer.data, below)
        return both

    def filled(self) -> "Ragged":
        """A copy with each NaN replaced by the last earlier value of its track, if there is one."""
        kept = ~np.isnan(self.data)
        kept[self.offsets[:-1][self.lengths > 0]] = True
        source = np.maximum.accumulate(kept * np.arange(len(kept))[:, None], axis=0)
        return replace(self, data=np.take_along_axis(self.data, source, axis=0))
