"""A regular grid of time whose points are numbered, so that rows are found by arithmetic.

An *instant* is int64 microseconds since 1970: in UTC for zoned stamps, as written for naive ones.
A *tick* is the number of a grid point. Neither depends on where any data starts.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
WORKWEEK = "1111100"
MONDAY = -3 * DAY  # the instant at which the week of 1 January 1970 began

_EPOCH = np.datetime64(0, "D")
_UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}


def to_instants(times: pd.Index) -> np.ndarray:
    """The instants of a DatetimeIndex, or the numbers of an integer index."""
    if isinstance(times, pd.DatetimeIndex):
        return times.to_numpy(f"M8[{times.unit}]").astype("M8[us]", copy=False).view(np.int64)
    return times.to_numpy(np.int64)


def from_instants(instants: np.ndarray, timezone: str | None) -> pd.DatetimeIndex:
    times = pd.DatetimeIndex(instants.view("M8[us]"))
    return times.tz_localize("UTC").tz_convert(timezone) if timezone else times


def to_wall(instants: np.ndarray, timezone: str | None) -> np.ndarray:
    """What a clock on the wall in `timezone` shows at `instants`."""
    if timezone in (None, "UTC"):
        return instants
    return to_instants(from_instants(instants, timezone).tz_localize(None))


def to_months(wall: np.ndarray) -> np.ndarray:
    return wall.view("M8[us]").astype("M8[M]").view(np.int64)


def day_of_month(wall: np.ndarray) -> np.ndarray:
    return wall // DAY - to_months(wall).view("M8[M]").astype("M8[D]").view(np.int64) + 1


@dataclass(frozen=True)
class Clock:
    """A step of `size` units, and where its grid lies.

    The unit "count" is for data whose time is a whole number with no calendar. A "business
    hour" clock steps by `size` microseconds, but only through the open `hours` of the week.
    """

    unit: Literal["microsecond", "business hour", "business day", "month", "count"]
    size: int = 1
    offset: int = 0  # the grid's shift from 1970; for business days and months, the time of day
    timezone: str | None = None
    wall: bool = True  # steps follow the wall clock through clock changes, not elapsed time
    month: int = 0  # the grid's shift from January 1970, in months
    day: int = 1  # of the month; 31 is the last
    weekdays: str | None = None  # the days that have rows, Monday first, as in WORKWEEK
    slack: int = 0  # how far a stamp may lie from its grid point
    hours: tuple[tuple[int, int], ...] = ()  # each opening and closing, in steps from Monday 00:00

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; `Clock.from_dict` reverses it."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Clock":
        return cls(**{**fields, "hours": tuple(map(tuple, fields.get("hours", ())))})

    @property
    def step(self) -> str:
        """The step in words, such as "15 minutes" or "1 quarter"."""
        units = {
            "microsecond": {**_UNITS, "millisecond": 1000},
            "business hour": _UNITS,
            "month": {"year": 12, "quarter": 3},
        }.get(self.unit, {})
        name, length = next(
            ((name, length) for name, length in units.items() if self.size % length == 0),
            (self.unit, 1),
        )
        return f"{self.size // length} {name}{'s' * (self.size != length)}"

    def cycles(self) -> list[int]:
        """The calendar's cycles at this step, in steps, shortest first."""
        if self.unit == "business day":
            return [(self.weekdays or WORKWEEK).count("1")]
        if self.unit == "business hour":
            per_day = set(np.bincount(self._open * self.size // DAY).tolist()) - {0}
            lengths = {len(self._open), *(per_day if len(per_day) == 1 else ())}
            return sorted(lengths - {1})
        spans = {
            "microsecond": [MINUTE, HOUR, DAY, WEEK, *([52 * WEEK] if self.size >= WEEK else [])],
            "month": [3, 12],
        }.get(self.unit, [])
        if self.unit == "microsecond" and self.size == DAY:
            spans.append(365 * DAY)
        return [span // self.size for span in spans if span > self.size and span % self.size == 0]

    def stamps(self, ticks: np.ndarray) -> pd.Index:
        """The timestamps of `ticks`, past or future."""
        instants = self.instants(ticks)
        if self.unit == "count":
            return pd.Index(instants)
        return from_instants(instants, self.timezone)

    def positions(self, ticks: np.ndarray) -> np.ndarray:
        """Steps since 1970 by the local wall clock. A model takes them modulo its cycle.

        They are the ticks themselves, except that a clock change skips or repeats some.
        """
        ticks = np.asarray(ticks, np.int64)
        if self.wall or self.size >= DAY:
            return ticks
        return to_wall(self.instants(ticks), self.timezone) // self.size

    def instants(self, ticks: np.ndarray) -> np.ndarray:
        ticks = np.asarray(ticks, np.int64)
        if self.unit == "month":
            start = self._days_of_months(ticks * self.size + self.month).view(np.int64) * DAY
        elif self.unit == "business day":
            days = np.busday_offset(_EPOCH, ticks, "forward", self.weekdays or WORKWEEK)
            start = days.view(np.int64) * DAY
        elif self.unit == "business hour":
            weeks, place = np.divmod(ticks, len(self._open))
            start = MONDAY + weeks * WEEK + self._open[place] * self.size
        else:
            start = ticks * self.size
        if not self.wall or self.timezone in (None, "UTC"):
            return start + self.offset
        local = from_instants(start + self.offset, None).tz_localize(
            self.timezone, ambiguous=np.ones(len(ticks), bool), nonexistent="shift_forward"
        )
        return to_instants(local)

    def locate(self, instants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tick nearest to each instant, and whether the instant counts as lying on it."""
        time = (to_wall(instants, self.timezone) if self.wall else instants) - self.offset
        if self.unit == "month":
            ticks = (to_months(time + (15 - self.day) * DAY) - self.month) // self.size
        elif self.unit == "business day":
            days = ((time + DAY // 2) // DAY).view("M8[D]")
            start = np.busday_offset(_EPOCH, 0, "forward", self.weekdays or WORKWEEK)
            ticks = np.busday_count(start, days, self.weekdays or WORKWEEK).astype(np.int64)
        elif self.unit == "business hour":
            weeks, step = np.divmod(
                (time - MONDAY + self.size // 2) // self.size, WEEK // self.size
            )
            ticks = weeks * len(self._open) + np.searchsorted(self._open, step)
        else:
            ticks = (time + self.size // 2) // self.size
        return ticks, np.abs(self.instants(ticks) - instants) <= self.slack

    @cached_property
    def _open(self) -> np.ndarray:
        """The open steps of a week, counted from Monday 00:00."""
        steps = range(WEEK // self.size)
        return np.concatenate([np.array(steps[first:stop], np.int64) for first, stop in self.hours])

    def _days_of_months(self, months: np.ndarray) -> np.ndarray:
        first = months.view("M8[M]").astype("M8[D]")
        last = (months + 1).view("M8[M]").astype("M8[D]") - 1
        days = np.minimum(first + (self.day - 1), last)
        if self.weekdays is None:
            return days
        return np.busday_offset(days, 0, "modifiedfollowing", self.weekdays)
