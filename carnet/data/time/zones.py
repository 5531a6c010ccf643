"""Bring timestamps into one time zone."""

from datetime import timedelta, tzinfo
from functools import lru_cache
from zoneinfo import available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.time.clock import Clock
from carnet.errors import CarnetError

# One zone for each widespread rule of summer time.
_SUMMER_TIME_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Athens", "America/New_York", "America/Chicago"),
    *("America/Denver", "America/Los_Angeles", "America/Anchorage", "America/Halifax"),
    *("America/Santiago", "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)


def zone_name(zone: str | tzinfo) -> str:
    """A name for `zone` that can be saved, such as "Europe/Berlin" or "+01:00"."""
    try:
        return _named(zone) if isinstance(zone, str) else _named.__wrapped__(zone)
    except (KeyError, ValueError, TypeError, OSError, pa.ArrowException):
        raise CarnetError(
            f"{zone!r} is not a known time zone. Use a name such as 'Europe/Berlin' or 'UTC'."
        ) from None


@lru_cache(maxsize=16)
def _named(zone: str | tzinfo) -> str:
    name = pa.scalar(pd.Timestamp(0, tz=zone).to_pydatetime()).type.tz
    return "UTC" if name == "+00:00" else name


def zone_of_name(name: str) -> str | None:
    """The zone that text in lower case names, as "cet/cest" and "europe/berlin" do."""
    if "/" not in name:
        return None
    zones = {"cet/cest": "Europe/Berlin", "eet/eest": "Europe/Athens", "wet/west": "Europe/Lisbon"}
    return zones.get(name) or {zone.lower(): zone for zone in available_timezones()}.get(name)


def zone_of_offsets(utc: pd.DatetimeIndex, wall: pd.DatetimeIndex) -> str | None:
    """A zone whose clocks show `wall` at the instants `utc`, if a common one does."""
    for zone in _SUMMER_TIME_ZONES:
        if (utc.tz_convert(zone).tz_localize(None) == wall)[utc.notna()].all():
            return zone
    return None


def settle_zone(
    times: pd.Index, series: np.ndarray | None, timezone: str | None, clock: Clock | None
) -> tuple[pd.Index, str | None]:
    """Make `times` zoned or naive as `clock` is, and name the zone that the panel will have.

    `series` numbers each row's series in long data.
    """
    if not isinstance(times, pd.DatetimeIndex):
        return times, None
    if timezone is not None:
        timezone = zone_name(timezone)
        if clock is not None and clock.timezone is None:
            return (times.tz_convert(timezone).tz_localize(None) if times.tz else times), None
        times = times if times.tz else localize(times, series, timezone)
        if clock and clock.timezone and not _is_fixed(timezone):
            _check_season(times, timezone, clock.timezone)
        return times, clock.timezone if clock else timezone
    if clock is None:
        return times, zone_name(times.tz) if times.tz else None
    if clock.timezone and not times.tz:
        raise CarnetError(
            f"The model's timestamps are in {clock.timezone}, but these have no time zone. "
            "Set timezone to the zone they were written in."
        )
    if times.tz and not clock.timezone:
        raise CarnetError(
            f"These timestamps are in {times.tz}, but the model's have no time zone. "
            "Set timezone to the zone that the training data was written in."
        )
    if clock.timezone and _is_fixed(clock.timezone):
        _check_season(times, zone_name(times.tz), clock.timezone)
    return times, clock.timezone


def _is_fixed(zone: str) -> bool:
    return zone == "UTC" or zone[0] in "+-"


def _check_season(times: pd.DatetimeIndex, zone: str, fitted: str) -> None:
    """Refuse `times` in `zone` if a clock change may lie between them and a `fitted` offset.

    Converting them would move the daily pattern by an hour.
    """
    if zone == fitted or not _is_fixed(fitted):
        return
    last = times.max().tz_convert(zone)
    old, new = last.tz_convert(fitted).utcoffset(), last.utcoffset()
    if _is_fixed(zone):
        changed = "UTC" not in (zone, fitted) and abs(new - old) == timedelta(hours=1)
    else:
        seasons = [pd.Timestamp(last.year, month, 15, 12, tz=zone).utcoffset() for month in (1, 7)]
        changed = new != old and old in seasons
    if changed:
        raise CarnetError(
            f"The model knows only the fixed offset {fitted}, and {last} looks like the same place "
            "after a clock change. Fit again with timezone set to the place, such as "
            f"Europe/Berlin, or set timezone to {fitted} if the pattern ignores clock changes."
        )


def localize(times: pd.DatetimeIndex, series: np.ndarray | None, zone: str) -> pd.DatetimeIndex:
    """Of an hour that the clock shows twice, the readings taken first are summer time."""
    local = times.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward")
    if not (twice := local.isna() & times.notna()).any():
        return local
    # Stamps that end their period repeat 02:00, where those that begin it repeat 01:00.
    first = times[twice].min()
    if (times == first.floor("h") + timedelta(hours=1)).sum() > 1.5 * (times == first).sum():
        moment = pd.Timedelta(1, "us")
        return localize(times - moment, series, zone) + moment
    if series is None:  # the time may start again for each of several series
        series = np.cumsum((times == times.min()) & (np.roll(times, 1) == times.max()))
    readings = pd.Series(0, [series[twice], times[twice]]).groupby(level=[0, 1])
    newest_first = (times[1:] < times[:-1]).sum() > 0.8 * len(times)
    summer = np.zeros(len(times), bool)
    summer[twice] = 2 * readings.cumcount(not newest_first) < readings.transform("size")
    return times.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward")
