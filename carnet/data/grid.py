"""Put stamped rows on a regular grid, and say what that took."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil

from carnet.data.notes import counted, listed
from carnet.data.ragged import Ragged
from carnet.data.time.clock import DAY, HOUR, Clock, from_instants, to_months, to_wall
from carnet.data.time.steps import MAX_OFF_GRID, find_clock
from carnet.errors import CarnetError

MAX_REPEATS = 0.1  # share of rows that may repeat a stamp with other values
MAX_SPARSITY = 20  # grid rows for each row given
_FEWEST_STAMPS = 20  # among fewer sparse ones, none stands out as stray
_FEWEST_DAYS = 50  # among fewer, a day of the week may have no row by chance
ABSENT = -np.inf  # stands for a row that was not given, until it is read as zero or as missing


def place(
    instants: np.ndarray,
    timezone: str | None,
    calendar: bool,
    clock: Clock | None,
    notes: list[str],
    *,
    sparse: bool = False,
    names: Sequence[str] | None = None,
) -> tuple[Clock, np.ndarray, np.ndarray]:
    """The clock (found, unless given), each instant's tick, and which instants to keep.

    `sparse` instants are known to skip steps. `names` are those of their series.
    """
    if (instants[1:] > instants[:-1]).all():
        distinct, back = instants, np.arange(len(instants))
    else:
        back, distinct = pd.factorize(instants, sort=True)
    given = clock is not None
    clock = clock or (_sparse_clock if sparse else find_clock)(
        distinct, timezone, calendar=calendar
    )
    ticks, on_grid = clock.locate(distinct)
    if not on_grid.all():
        off = np.flatnonzero(~on_grid)
        stamp = from_instants(distinct[off], timezone)[0] if calendar else distinct[off[0]]
        # Several in a row mean that the grid has moved, unless they are one weekend.
        run = not clock.unit.startswith("business") and (np.diff(off) == 1).any()
        if run or len(off) > MAX_OFF_GRID * len(distinct):
            if given:
                _check_step(clock, distinct)
            whose = f" in {listed(names)}" if names else ""
            hint = f" If steps are only left out{whose}, set absent to 'zero' or 'missing'."
            raise CarnetError(
                f"{counted(len(off), 'timestamp')} of {len(distinct):,}, first {stamp}, "
                f"fall off the {'model' if given else 'data'}'s regular grid of {clock.step}, "
                f"which passes through {clock.stamps(ticks[off[:1]])[0]}. Resample the data to it."
                + ("" if given or sparse else hint)
            )
        notes.append(f"Left out {counted(len(off), 'timestamp')} between steps, first {stamp}.")
    if clock.slack:
        notes.append(f"Moved uneven timestamps to the nearest step of {clock.step}.")
    return clock, ticks[back], on_grid[back]


def _sparse_clock(distinct: np.ndarray, timezone: str | None, *, calendar: bool) -> Clock:
    """The clock of stamps that are known to skip steps, so that their commonest gap may mislead."""
    clock = find_clock(distinct, timezone, calendar=calendar)
    by_chance = clock.unit == "business day" and len(distinct) < _FEWEST_DAYS
    exact = replace(clock, slack=0) if clock.unit == "microsecond" else clock
    if not by_chance and exact.locate(distinct)[1].mean() >= 1 - MAX_OFF_GRID:
        return clock
    wall = to_wall(distinct, timezone)
    size = int(np.gcd.reduce(np.diff(wall)))
    if not calendar:
        return Clock("count", size, int(wall[0] % size))
    months = to_months(wall)
    for day in (1, 31):
        monthly = Clock("month", 1, int(wall[0] % DAY), timezone, day=day)
        if (monthly.instants(months) == distinct).all():
            return monthly
    if size % HOUR:
        return clock
    on_wall = size >= DAY or not timezone
    return Clock(
        "microsecond", size, int((wall if on_wall else distinct)[0] % size), timezone, on_wall
    )


def check_pace(clock: Clock, ticks: np.ndarray, sparse: bool) -> None:
    """Refuse `ticks` that keep to a longer step than a fitted model's `clock`.

    Where rows are known to be `sparse`, only even gaps show that.
    """
    distinct = np.sort(pd.unique(ticks))
    gaps = np.diff(distinct)
    if sparse and (len(gaps) < 4 or gaps.max() > 1.15 * gaps.min()):
        return
    if 2 * np.count_nonzero(gaps == 1) < len(distinct):
        _check_step(clock, clock.instants(distinct))


def _check_step(clock: Clock, distinct: np.ndarray) -> None:
    if len(distinct) > 2:
        step = find_clock(distinct, clock.timezone, calendar=clock.unit != "count").step
        if step != clock.step:
            raise CarnetError(
                f"The data has a step of {step}, but the model was fitted on a step of "
                f"{clock.step}. Resample the data, or fit a model on it."
            )


class Slots:
    """Where rows go in tracks that run from each series' first row to its last.

    The rows are sorted by series, then by tick. Where a tick is given twice, the later row wins.
    """

    def __init__(self, clock: Clock, ticks: np.ndarray, series: np.ndarray, count: int) -> None:
        self.clock, self.ticks, self.series = clock, ticks, series
        bounds = np.searchsorted(series, np.arange(count + 1))
        self.rows = np.diff(bounds)
        self.first = ticks[np.minimum(bounds[:-1], len(ticks) - 1)]
        self.lengths = np.where(self.rows > 0, ticks[bounds[1:] - 1] + 1 - self.first, 0)
        self.steps = np.diff(ticks, prepend=0)  # from the row before
        self.steps[bounds[:-1][self.rows > 0]] = 1
        self.regular = bool((self.steps == 1).all())

    def check_span(self, sparse: bool, together: bool) -> None:
        """Refuse a grid that would be mostly empty, before any memory is spent on it.

        Only a stray stamp is refused in rows that are known to be `sparse`. Where the series will
        all end `together`, one that strays drags the others along.
        """
        cells, rows = int(self.lengths.sum()), len(self.ticks)
        if self.regular and not together:
            return
        distinct = np.sort(pd.unique(self.ticks))
        gaps = np.diff(distinct, append=distinct[-1])
        at = int(gaps.argmax())
        before, after = distinct[at], distinct[at] + gaps[at]
        few = max(not sparse or len(distinct) >= _FEWEST_STAMPS, len(distinct) // 100)
        stray = (
            gaps[at] > 2 * len(distinct) + 100
            and 2 * gaps[at] > distinct[-1] - distinct[0]
            and min(at + 1, len(distinct) - at - 1) <= few
            and (together or self.steps.max() >= gaps[at])
        )
        if not stray and (sparse or cells <= max(MAX_SPARSITY * rows, 2 * rows + 100)):
            return
        if not stray:
            at = int(self.steps.argmax())
            before, after = self.ticks[at - 1 : at + 1]
        start, end = self.clock.stamps(np.array([before, after]))
        raise CarnetError(
            f"The timestamps jump from {start} to {end}, over {after - before:,} steps of "
            f"{self.clock.step}, in {counted(rows, 'row')}. Remove or correct the stray timestamps."
            + ("" if stray else " If rows are left out on purpose, set absent.")
        )

    def check_absent(self, values: np.ndarray, names: Sequence[str] | None) -> None:
        """Refuse counts that lack many rows and are never zero: those rows may be the zeros."""
        if self.regular:
            return

        def tally(rows: np.ndarray | np.bool_) -> np.ndarray:
            return np.bincount(self.series[rows], minlength=len(self.rows))

        lacking = 1 - (self.rows - tally(self.steps == 0)) / np.maximum(self.lengths, 1)
        suspect = (tally(self.steps > 1) >= 3) & (lacking >= 0.1)
        if not suspect.any():
            return
        suspect &= (lacking >= 0.2) | (tally((values == 1).any(axis=1)) > 0)
        suspect &= tally((values <= 0).any(axis=1)) == 0
        suspect &= np.any([tally(column % 1 > 0) == 0 for column in values.T[:50]], axis=0)
        if suspect.any():
            worst = np.flatnonzero(suspect)[lacking[suspect].argmax()]
            others = int(suspect.sum()) - 1
            raise CarnetError(
                f"{repr(names[worst]) if names else 'The data'} holds counts that are never zero, "
                f"and lacks {lacking[worst]:.0%} of its rows"
                + (f", and {others:,} more series are like it" if others else "")
                + ". Set absent='zero' (--absent zero) if a step with no row means 0, as in a "
                "table of sales, or absent='missing' if its value is unknown."
            )

    def report(self, values: np.ndarray, fate: str | None, notes: list[str]) -> None:
        """Note repeats, or refuse them if there are many. Note the gaps, which meet `fate`."""
        if self.regular:
            return
        if (again := self.steps == 0).any():
            repeated = again | np.append(again[1:], False)
            groups = pd.DataFrame(values[repeated]).groupby(np.cumsum(~again)[repeated])
            stamp = self.clock.stamps(self.ticks[again][:1])[0]
            clashes = int(groups.size()[(groups.max() > groups.min()).any(axis=1)].sum())
            if clashes > max(8, 2 * MAX_REPEATS * len(values)):
                raise CarnetError(
                    f"{clashes:,} of {len(values):,} rows share a timestamp with other values, "
                    f"first {stamp}. If they are several series, set id_column to the columns "
                    "that tell them apart; otherwise give each row its full time, or add them up."
                )
            if (groups.count() != 1).any(axis=None):  # or else the rows only complete each other
                repeats = counted(len(groups), "repeated timestamp")
                notes.append(f"Kept the last value at {repeats}, first {stamp}.")
        if fate and len(gaps := np.flatnonzero(self.steps > 1)):
            stamp = self.clock.stamps(self.ticks[gaps - 1].min(keepdims=True) + 1)[0]
            added = counted(int((self.steps[gaps] - 1).sum()), f"{fate} row")
            notes.append(f"Added {added} for gaps in time, first {stamp}.")

    def spread(self, data: np.ndarray, fill: float = np.nan) -> Ragged:
        """The rows' `data` [rows, width] as tracks, with `fill` where there is no row."""
        if not data.shape[1]:
            return Ragged.none()
        if self.regular:
            return Ragged.of(data, self.first, self.lengths)
        check_memory(int(self.lengths.sum()) * data.shape[1])
        tracks = Ragged.blank(self.first, self.first + self.lengths, data.shape[1], fill)
        cells = np.cumsum(self.steps) - 1
        if (self.steps == 0).any():
            last = pd.DataFrame(data).groupby(cells).last()
            cells, data = last.index.to_numpy(), last.to_numpy()
        tracks.data[cells] = data
        return tracks


def check_memory(cells: int) -> None:
    if (size := 8 * cells) > 2**28 and size > psutil.virtual_memory().available / 4:
        raise CarnetError(
            f"With a row for every step, the series have {cells:,} values and take "
            f"{size / 1e9:.1f} GB, which leaves too little memory. Correct any stray timestamp, or "
            "use a shorter range of time or fewer series."
        )
