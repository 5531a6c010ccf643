"""Find the clock that a set of timestamps lies on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from carnet.data.time.clock import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    SECOND,
    WEEK,
    WORKWEEK,
    Clock,
    day_of_month,
    to_months,
    to_wall,
)
from carnet.errors import CarnetError

MAX_OFF_GRID = 0.01  # share of stamps that may be left out for lying between grid points

# What a logger whose stamps waver is taken to aim at.
_ROUND_STEPS = np.array(
    [n * 1000 for n in (1, 2, 5, 10, 20, 50, 100, 200, 250, 500)]
    + [n * unit for unit in (SECOND, MINUTE) for n in (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)]
    + [n * HOUR for n in (1, 2, 3, 4, 6, 8, 12, 24)]
    + [WEEK, 2 * WEEK]
)


def find_clock(instants: np.ndarray, timezone: str | None, *, calendar: bool = True) -> Clock:
    """The clock on which most of the sorted, distinct `instants` get a row of their own."""
    if len(instants) < 2:
        raise CarnetError("The data has only one timestamp, so it has no step. Give more rows.")
    if not calendar:
        size = _commonest(np.diff(instants))
        return Clock("count", size, _commonest(instants % size))
    clocks, placed = [], []
    for clock in _candidates(instants, timezone):
        ticks, on_grid = clock.locate(instants)
        clocks.append(clock)
        placed.append(np.count_nonzero(np.diff(ticks[on_grid])) + on_grid.any())
        if placed[-1] == len(instants):
            break
    clock = clocks[int(np.argmax(placed))]
    if clock.unit != "microsecond" or DAY % clock.size or clock.size < SECOND:
        return clock
    return (_without_days_off if clock.size == DAY else _without_closed_hours)(clock, instants)


def _commonest(numbers: np.ndarray) -> int:
    distinct, counts = np.unique(numbers, return_counts=True)
    return int(distinct[counts.argmax()])


def _candidates(instants: np.ndarray, timezone: str | None) -> Iterator[Clock]:
    """Exact grids first, since the earlier of two equally good clocks wins."""
    wall = to_wall(instants, timezone)
    gaps = np.diff(instants)
    size, typical = _commonest(gaps), float(np.median(gaps))
    monthly = list(_monthly(wall, timezone)) if typical >= 25 * DAY else []
    yield from monthly

    # Hours are elapsed time and days follow the wall clock, unless the stamps say otherwise.
    for on_wall in (size >= 23 * HOUR, size < 23 * HOUR) if timezone else (True,):
        time = wall if on_wall else instants
        step = _commonest(np.diff(time))
        if step > 0:
            yield Clock("microsecond", step, _commonest(time % step), timezone, on_wall)

    # The last trading day of a month moves with the holidays.
    yield from (replace(clock, slack=4 * DAY) for clock in monthly)
    size = int(_ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / typical)).argmin()])
    time = wall if size >= DAY else instants
    around_first = (time - time[0] + size // 2) % size - size // 2
    centre = int(time[0] + np.sort(around_first)[len(time) // 2]) % size
    for offset in (0, centre) if size <= DAY else (centre,):
        yield Clock("microsecond", size, offset, timezone, size >= DAY, slack=size // 5)

    # A meter that is read on some day of nearly every month.
    for clock in monthly:
        loose = replace(clock, slack=17 * DAY)
        months = np.diff(loose.locate(instants)[0])
        if clock.weekdays is None and months.all() and np.mean(months == 1) > 0.8:
            yield loose


def _monthly(wall: np.ndarray, timezone: str | None) -> Iterator[Clock]:
    months = to_months(wall)
    size = _commonest(np.diff(months))
    if size == 0:
        return
    days = day_of_month(wall)
    time_of_day, month = _commonest(wall % DAY), _commonest(months % size)
    near, far = (31, 1) if np.median(days) > 15 else (1, 31)  # a stamp keeps its month if it can
    for weekdays in (None, WORKWEEK):
        for day in (near, _commonest(days), 15, far):
            yield Clock("month", size, time_of_day, timezone, True, month, day, weekdays)


def _without_days_off(clock: Clock, instants: np.ndarray) -> Clock:
    """Business days in place of a daily `clock`, if some days of the week hardly have a row."""
    if not clock.wall:
        return clock
    days = (to_wall(instants, clock.timezone) - clock.offset + DAY // 2) // DAY
    counts = _without_strays(np.bincount((days - MONDAY // DAY) % 7, minlength=7))
    weekdays = "".join("1" if count else "0" for count in counts)
    span = days[-1] - days[0]
    if not counts[5:].any() and 6 <= span < 28:
        weekdays = WORKWEEK
    elif counts.all() or span < 28:
        return clock
    return replace(clock, unit="business day", size=1, weekdays=weekdays)


def _without_closed_hours(clock: Clock, instants: np.ndarray) -> Clock:
    """Business hours in place of `clock`, if some times of the week hardly have a row."""
    ticks, on_grid = clock.locate(instants)
    if (np.diff(ticks) <= 1).all():
        return clock
    wall = to_wall(clock.instants(ticks[on_grid]), clock.timezone)
    offset, day = _commonest(wall % clock.size), DAY // clock.size
    if np.mean(wall % clock.size != offset) > MAX_OFF_GRID:
        return clock
    steps = np.unique((wall - MONDAY) // clock.size)
    nights = _never(steps, day)
    closed = np.tile(nights, 7) | _never(steps, 7 * day)
    if (steps // day % 7 < 5).all() and (nights.any() or 6 * day <= np.ptp(steps) < 28 * day):
        closed[5 * day :] = True
    if not closed.any():
        return clock
    edges = np.flatnonzero(np.diff(closed, prepend=True, append=True)).reshape(-1, 2)
    hours = tuple((first, stop) for first, stop in edges.tolist())
    return replace(clock, unit="business hour", offset=offset, wall=True, hours=hours)


def _never(steps: np.ndarray, period: int) -> np.ndarray:
    """The places in `period` that `steps` never reach, unless gaps at random explain as many."""
    places = np.arange(period)
    counts = _without_strays(np.bincount(steps % period, minlength=period))
    chances = (steps[-1] - places) // period - (steps[0] - 1 - places) // period
    seen, never = counts > 0, (counts == 0) & (chances > 1)
    lacking = ((chances - counts)[seen].sum() + 0.1) / ((chances - 1)[seen].sum() + 0.1)
    by_chance = (lacking ** chances[chances > 1]).sum()
    return never & (by_chance < 0.001 or never.sum() > 5 * by_chance + 2)


def _without_strays(counts: np.ndarray) -> np.ndarray:
    """Rows for each time of the week, with 0 for those that hardly have any."""
    rare = 20 * counts <= counts.max()
    return np.where(rare & (counts[rare].sum() <= MAX_OFF_GRID * counts.sum()), 0, counts)
