"""Compare the steps of a table's series, and align those that name one period differently."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from carnet.data.notes import listed
from carnet.data.time.clock import DAY, MONDAY, WEEK, Clock, day_of_month, to_months, to_wall
from carnet.data.time.steps import find_clock
from carnet.errors import CarnetError

_WAVER = 0.15  # months, and days with a clock change, differ by less than this share
_FEWEST_GAPS = 4  # that show a series' step
_MOST_GRIDS = 1000


def check_steps(
    instants: np.ndarray, series: np.ndarray, names: Sequence[str], zone: str | None, calendar: bool
) -> None:
    """Refuse series that keep to different steps. The rows are sorted by series, then by time."""
    gaps = np.diff(instants)
    within = (series[1:] == series[:-1]) & (gaps > 0)
    gaps, owner = gaps[within], series[1:][within]
    if not len(gaps) or gaps.max() <= (1 + _WAVER) * gaps.min():
        return
    counts = np.bincount(owner)
    least = np.full(len(counts), gaps.max())
    np.minimum.at(least, owner, gaps)
    usual = np.bincount(owner, gaps <= (1 + _WAVER) * least[owner]) / np.maximum(counts, 1)
    judged = counts >= _FEWEST_GAPS
    if not (some := judged & (usual > 0.5)).any():
        return
    finest = np.flatnonzero(some)[least[some].argmin()]
    judged |= (counts >= 2) & (least > 5 * least[finest])
    coarse = np.flatnonzero(judged & (usual >= 0.9) & (least > 1.4 * least[finest]))
    if len(coarse):
        steps = [
            find_clock(np.unique(instants[series == each]), zone, calendar=calendar).step
            for each in (coarse[0], finest)
        ]
        alike = coarse[least[coarse] <= (1 + _WAVER) * least[coarse[0]]]
        raise CarnetError(
            f"The series have different steps: {steps[0]} for {listed(names[i] for i in alike)}, "
            f"but {steps[1]} for {names[finest]!r}. Resample them to one step, or forecast them "
            "apart. If the steps in between are only left out, set absent to 'zero' or 'missing'."
        )


def align(
    instants: np.ndarray, series: np.ndarray, zone: str | None, clock: Clock | None, mixed: bool
) -> tuple[np.ndarray, Clock, np.ndarray] | None:
    """Move series with one step and several grids, such as month starts and ends, onto one clock.

    The rows are sorted by series, then by time. This gives their new instants, the clock, and each
    series' own grid, or None if that is not the case here. Unless a given `clock` comes from
    `mixed` grids, some series must lie on it.
    """
    lasts, fitted = np.flatnonzero(np.diff(series, append=-1)), clock is not None
    if clock is None:
        longest = np.unique(instants[series == np.bincount(series).argmax()])
        if len(longest) < 3:
            return None
        clock = find_clock(longest, zone)
        if np.mean(np.diff(clock.locate(longest)[0]) == 1) < 0.75:
            return None
    if clock.unit != "microsecond" and (clock.slack or clock.unit != "month"):
        return None
    on_grid = clock.locate(instants[lasts])[1]
    # Stamps that waver show their step only within one series, even if all are near one grid.
    if (on_grid.all() and (fitted or not clock.slack)) or not (mixed or on_grid.any()):
        return None
    grids = np.tile(own_grid(clock), (series[-1] + 1, 1))
    grids[series[lasts[~on_grid]]] = _grids_through(instants[lasts[~on_grid]], clock)
    moved = np.empty_like(instants)
    for count, (own, rows) in enumerate(own_clocks(clock, grids, series)):
        ticks, on_grid = own.locate(instants[rows])
        if count == _MOST_GRIDS or not on_grid.all():
            return None
        moved[rows] = clock.instants(ticks)
    return moved, clock, grids


def own_grid(clock: Clock) -> np.ndarray:
    return np.array([clock.offset, clock.month, clock.day])


def own_clocks(
    clock: Clock, grids: np.ndarray, series: np.ndarray
) -> Iterator[tuple[Clock, np.ndarray]]:
    """Each clock of `grids` [series, 3], and the positions in `series` of those that are on it.

    A grid is a clock's offset, month and day. A tick means the same period on all of them.
    """
    distinct, which = np.unique(grids, axis=0, return_inverse=True)
    for i, rows in pd.Series(series).groupby(which.ravel()[series]).indices.items():
        offset, month, day = distinct[i].tolist()
        yield replace(clock, offset=offset, month=month, day=day), rows


def _grids_through(instants: np.ndarray, clock: Clock) -> np.ndarray:
    time = to_wall(instants, clock.timezone) if clock.wall else instants
    grids = np.tile(own_grid(clock), (len(time), 1))
    if clock.unit == "month":
        months, days = to_months(time), day_of_month(time)
        days[to_months(time + DAY) > months] = 31
        return np.stack([time % DAY, months % clock.size, days], axis=1)
    monday = MONDAY if clock.size == WEEK else 0
    period = monday + (clock.offset - monday) // clock.size * clock.size
    grids[:, 0] = period + (time - period) % clock.size
    return grids
