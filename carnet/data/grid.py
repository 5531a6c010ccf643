"""Put stamped rows on a regular grid, and say what that took."""

import numpy as np
import pandas as pd
import psutil

from carnet.data.clock import Clock, from_instants, to_instants
from carnet.data.notes import counted, listed
from carnet.data.steps import MAX_OFF_GRID, find_clock
from carnet.errors import CarnetError

MAX_REPEATS = 0.1  # share of rows that may repeat a stamp with other values
MAX_SPARSITY = 20  # grid rows for each row given


def place(
    times: pd.Index, timezone: str | None, clock: Clock | None, notes: list[str]
) -> tuple[Clock, np.ndarray, np.ndarray]:
    """The clock (found, unless given), each stamp's tick, and which stamps to keep."""
    calendar = isinstance(times, pd.DatetimeIndex)
    if clock is not None and calendar == (clock.unit == "count"):
        kinds = ("whole numbers", "timestamps")
        raise CarnetError(
            f"The model's times are {kinds[not calendar]}, but these are {kinds[calendar]}. "
            "Give times of the kind it was fitted on."
        )
    instants = to_instants(times)
    if (instants[1:] > instants[:-1]).all():
        distinct, back = instants, np.arange(len(instants))
    else:
        distinct, back = np.unique(instants, return_inverse=True)
    given = clock is not None
    clock = clock or find_clock(distinct, timezone, calendar=calendar)
    ticks, on_grid = clock.locate(distinct)
    if not on_grid.all():
        off = np.flatnonzero(~on_grid)
        stamp = from_instants(distinct[off], timezone)[0] if calendar else distinct[off[0]]
        # Several in a row mean that the grid has moved, unless they are one weekend.
        run = clock.unit != "business day" and (np.diff(off) == 1).any()
        if run or len(off) > MAX_OFF_GRID * len(distinct):
            if given:
                _check_step(clock, distinct)
            raise CarnetError(
                f"{counted(len(off), 'timestamp')} of {len(distinct):,}, first {stamp}, "
                f"fall off the {'model' if given else 'data'}'s regular grid of {clock.step}, "
                f"which passes through {clock.stamps(ticks[off[:1]])[0]}. Resample the data to it."
            )
        notes.append(f"Left out {counted(len(off), 'timestamp')} between steps, first {stamp}.")
    if given and len(ticks) > 2 and 2 * np.count_nonzero(np.diff(ticks) == 1) < len(ticks):
        _check_step(clock, distinct)
    if clock.slack:
        notes.append(f"Moved uneven timestamps to the nearest step of {clock.step}.")
    _check_span(clock, ticks[on_grid])
    return clock, ticks[back], on_grid[back]


def _check_step(clock: Clock, distinct: np.ndarray) -> None:
    if len(distinct) > 2:
        step = find_clock(distinct, clock.timezone, calendar=clock.unit != "count").step
        if step != clock.step:
            raise CarnetError(
                f"The data has a step of {step}, but the model was fitted on a step of "
                f"{clock.step}. Resample the data, or fit a model on it."
            )


def _check_span(clock: Clock, ticks: np.ndarray) -> None:
    """Refuse a grid that would be mostly empty, before any memory is spent on it."""
    rows = int(ticks[-1] - ticks[0]) + 1
    if rows <= 2 * len(ticks) + 100:
        return
    at = int(np.diff(ticks).argmax())
    gap = int(ticks[at + 1] - ticks[at])
    stray = 2 * gap > rows and min(at + 1, len(ticks) - at - 1) <= max(1, len(ticks) // 100)
    if stray or rows > MAX_SPARSITY * len(ticks):
        before, after = clock.stamps(ticks[at : at + 2])
        raise CarnetError(
            f"The timestamps jump from {before} to {after}, so {counted(len(ticks), 'row')} would "
            f"spread over {rows:,} steps of {clock.step}. Remove or correct the stray timestamps."
        )


def spread(
    clock: Clock,
    ticks: np.ndarray,
    values: np.ndarray,
    series: np.ndarray | None,
    channels: tuple[str, ...],
    notes: list[str],
) -> np.ndarray:
    """The grid [rows, channels] from the earliest tick on.

    `values` is [n, channels], or for long data [n, 1] with each row's channel in `series`.
    Where a cell is given twice, the value given last is kept.
    """
    if series is None and (np.diff(ticks) == 1).all():
        return values
    first = ticks.min()
    rows, width = int(ticks.max() - first) + 1, len(channels)
    if (size := 8 * rows * width) > 2**28 and size > psutil.virtual_memory().available / 2:
        raise CarnetError(
            f"{rows:,} steps of {clock.step} by {width:,} channels take {size / 1e9:.1f} GB, which "
            "leaves too little memory. Use a shorter range of time, or fewer channels."
        )
    if series is None and (np.diff(ticks) < 0).any():
        notes.append("Sorted the rows by time.")
    slots = ticks - first if series is None else (ticks - first) * width + series
    grid = np.full((rows * width // values.shape[1], values.shape[1]), np.nan)
    counts = np.bincount(slots, minlength=len(grid))
    grid[slots] = values
    if (repeated := counts[slots] > 1).any():
        groups = pd.DataFrame(values[repeated]).groupby(slots[repeated])
        last = groups.last()
        grid[last.index] = last.to_numpy()
        stamp = clock.stamps(ticks[repeated][:1])[0]
        clashes = int(groups.size()[(groups.max() > groups.min()).any(axis=1)].sum())
        if clashes > max(8, 2 * MAX_REPEATS * len(ticks)):
            raise CarnetError(
                f"{clashes:,} of {len(ticks):,} rows share a timestamp with other values, first "
                f"{stamp}. If they are several series, name the columns unique_id, ds and y; "
                "otherwise give each row its full time."
            )
        notes.append(
            f"Kept the last value at {counted(len(last), 'repeated timestamp')}, first {stamp}."
        )
    if len(empty := np.flatnonzero(~counts.reshape(rows, -1).any(axis=1))):
        stamp = clock.stamps(first + empty[:1])[0]
        notes.append(f"Added {counted(len(empty), 'empty row')} for gaps in time, first {stamp}.")
    return grid.reshape(rows, width)


def check_overlap(times: pd.Index, series: np.ndarray, channels: tuple[str, ...]) -> None:
    """Refuse long data whose series fall into groups that have no time in common."""
    instants = to_instants(times)
    starts, ends = np.full(len(channels), instants.max()), np.full(len(channels), instants.min())
    np.minimum.at(starts, series, instants)
    np.maximum.at(ends, series, instants)
    if starts.max() <= ends.min():
        return
    order = np.argsort(starts, kind="stable")
    apart = np.flatnonzero(starts[order][1:] > np.maximum.accumulate(ends[order])[:-1])
    if len(apart):
        spans = pd.Series(times).groupby(series).agg(["min", "max"]).astype(str).to_numpy()
        shown = np.roll(order, -max(0, apart[0] - 2))
        ranges = (f"{channels[i]!r} ({spans[i, 0]} to {spans[i, 1]})" for i in shown)
        raise CarnetError(
            f"Some series share no dates: {listed(ranges, quote=False)}. CARNet forecasts series "
            "together, so give those that cover the same period."
        )
