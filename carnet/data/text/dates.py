"""Read timestamps that were written as text or as numbers."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.clock import Clock, to_instants
from carnet.data.steps import find_clock
from carnet.data.zones import zone_of_offsets
from carnet.errors import CarnetError

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = "|".join(
    [
        r"\d{1,4}(?:-\d{1,2}-|/\d{1,2}/|\. ?\d{1,2}\. ?)\d{1,4}\.?",
        r"\d{4}年\d{1,2}月(?:\d{1,2}日)?",
        rf"(?:{_DAY}[-./ ]*|\d{{4}}[-./ ]*)?{_MONTH}[-./ ]*(?:{_DAY},?[-./ ]+)?\d{{1,4}}",
        rf"\d{{4}}[- ]{_MONTH}",
        r"\d{4}(?:[-/]|[- ]?[mqw])\d{1,2}|(?:\d{1,2}[-/]|q\d[-/ ]?)\d{4}",
        r"\d{8}(?=[t ]\d\d:?\d\d)",
    ]
)
_TIME = (
    r"(?P<hour>\d{1,2})(?=[:.h]\d\d|\d\d|\s*[ap]\.?m)(?:[:.h]?(?P<minute>\d\d))?"
    r"(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?\s*(?:(?P<half>[ap])\.?m\.?)?"
)
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE = rf"(?:utc|gmt)?[-+][01]?\d(?::?[0-5]\d)?|{'|'.join(_ZONES)}"
STAMP = re.compile(
    rf"^(?:{_WEEKDAY}\.?,? )?(?P<date>{_DATE})"
    rf"(?:(?:t|_|,?\s+(?:at )?){_TIME}\s*(?P<zone>{_ZONE})?)?$",
    re.IGNORECASE,
)
TIME_OF_DAY = re.compile(
    r"(?:\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d)\s*(?:[ap]\.?m\.?)?|\d\d? ?[ap]m)"
    rf"\s*(?:{_ZONE})?$",
    re.IGNORECASE,
)

# Formats of a date whose parts are separated by single spaces.
_PLAIN = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b"),
    *("%b %y", "%Y %m", "%m %Y", "%Y m %m", "%G w %V %u", "%Y%m%d"),
)
_ORDERS = {
    "day": ("%d %m %Y", "%d %m %y"),
    "month": ("%m %d %Y", "%m %d %y"),
    "year": ("%y %m %d",),
}
_DIGITS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_EPOCHS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def parse_iso(cells: pd.Index | pd.Series) -> pd.DatetimeIndex | None:
    """`cells` as stamps if all are naive ISO 8601, which is the common case and the fastest."""
    with suppress(pa.ArrowException):
        text = pa.array(cells.array, from_pandas=True)
        if pa.types.is_string(text.type) or pa.types.is_large_string(text.type):
            return pd.DatetimeIndex(text.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False))
    return None


def parse_text(
    cells: pd.Index, dayfirst: bool | None, clock: Clock | None, notes: list[str]
) -> pd.DatetimeIndex:
    """Text, or objects that print as stamps, as stamps. What is no stamp becomes NaT."""
    if (times := parse_iso(cells)) is not None:
        return times
    codes, distinct = cells.factorize(use_na_sentinel=False)
    text = pd.Series([str(cell).strip().lower() for cell in distinct.tolist()], dtype=object)
    parts = text.str.extract(STAMP)
    wall = _choose_order(_readings(parts, dayfirst), text, clock, notes)
    if (short := wall[_lacks_century(parts["date"])].dropna()).size:
        notes.append(f"Read two-digit years as {short.min().year} to {short.max().year}.")
    return _with_zone(wall, parts["zone"], clock, notes)[codes]


def _readings(parts: pd.DataFrame, dayfirst: bool | None) -> dict[str, pd.DatetimeIndex]:
    """The stamps under each order of day, month and year that reads the most of them."""
    codes, dates = parts["date"].fillna("").factorize()
    spaced = pd.Series([_spaced(date) for date in dates], dtype=object)
    plain = _parse(spaced, _PLAIN, pd.Series(pd.NaT, spaced.index, "M8[us]"))
    orders = list(_ORDERS) if dayfirst is None else ["day" if dayfirst else "month"]
    time_of_day, short = _time_of_day(parts), _lacks_century(spaced)
    readings: dict[str, pd.DatetimeIndex] = {}
    for order in orders:
        days = _with_century(_parse(spaced, _ORDERS[order], plain), short)
        times = pd.DatetimeIndex(days.array[codes] + time_of_day)
        if not any(times.equals(other) for other in readings.values()):
            readings[order] = times
    most = max(times.notna().sum() for times in readings.values())
    return {order: times for order, times in readings.items() if times.notna().sum() == most}


def _lacks_century(dates: pd.Series) -> np.ndarray:
    return ~dates.str.contains(r"\d{4}", na=True).to_numpy(bool)


def _with_century(days: pd.Series, short: np.ndarray) -> pd.Series:
    """Move the `short` ones of `days` into the shortest run of years that ends by next year."""
    years = days.dt.year.where(short)
    if not len(seen := np.unique(years.dropna())):
        return days
    latest = pd.Timestamp.now().year + 1
    seen = np.sort(latest - (latest - seen) % 100)[::-1]
    last = seen[((np.roll(seen, 1) - seen) % 100).argmax()]  # the year before the widest gap
    shifts = last - (last - years) % 100 - years
    for shift in shifts.dropna().unique():
        days = days.mask(shifts == shift, days + pd.DateOffset(years=int(shift)))
    return days


def _spaced(date: str) -> str:
    date = re.sub(r"(?<=\d)(st|nd|rd|th)", "", date)
    if quarter := re.search(r"q(\d)", date):
        return f"{date.replace(quarter[0], '').strip('-/ ')} {3 * int(quarter[1]) - 2}"
    words = [word if word.isdigit() else word[:3] for word in re.findall(r"\d+|[a-z]+", date)]
    return " ".join(words + ["1"] * ("w" in words))  # a week stands for its Monday


def _parse(dates: pd.Series, formats: tuple[str, ...], parsed: pd.Series) -> pd.Series:
    for layout in formats:
        if (rest := parsed.isna()).any():
            more = pd.to_datetime(dates[rest], format=layout, errors="coerce").dt.as_unit("us")
            parsed = parsed.fillna(more)
    return parsed


def _time_of_day(parts: pd.DataFrame) -> np.ndarray:
    hour, minute, second = (
        np.array([float(n.replace(",", ".")) if isinstance(n, str) else 0 for n in parts[name]])
        for name in ("hour", "minute", "second")
    )
    hour = np.where(parts["half"].notna(), hour % 12 + 12 * (parts["half"] == "p"), hour)
    elapsed = np.round((3600 * hour + 60 * minute + second) * 1e6).astype("m8[us]")
    return np.where((hour <= 24) & (minute < 60) & (second < 61), elapsed, np.timedelta64("NaT"))


def _choose_order(
    readings: dict[str, pd.DatetimeIndex], text: pd.Series, clock: Clock | None, notes: list[str]
) -> pd.DatetimeIndex:
    if len(readings) == 1:
        return next(iter(readings.values()))
    filled = {order: _filled(times, clock) for order, times in readings.items()}
    best = [order for order in readings if filled[order] >= max(filled.values()) / 2]
    if best[:2] == ["day", "month"]:
        day, month = readings["day"], readings["month"]
        at = np.flatnonzero((day != month) & day.notna())[0]
        raise CarnetError(
            f"The date {text[at]!r} may be {day[at]:%d %B %Y} or {month[at]:%d %B %Y}, and the "
            "others do not settle it. Read the file with dayfirst set (--dayfirst, --no-dayfirst)."
        )
    notes.append(f"Read dates with the {best[0]} first, which gives a regular grid.")
    return readings[best[0]]


def _filled(times: pd.DatetimeIndex, expected: Clock | None) -> float:
    """The share of their own grid that `times` fill."""
    instants = np.unique(to_instants(times.dropna()))
    clock = find_clock(instants, None)
    ticks, on_grid = clock.locate(instants)
    if on_grid.mean() < 0.98 or (expected is not None and clock.step != expected.step):
        return 0
    return on_grid.sum() / max(ticks[-1] - ticks[0] + 1, len(ticks))


def _with_zone(
    wall: pd.DatetimeIndex, zones: pd.Series, clock: Clock | None, notes: list[str]
) -> pd.DatetimeIndex:
    offsets = {zone: _minutes(zone) for zone in zones.dropna().unique()}
    if not offsets:
        return wall
    if (naive := zones.isna() & wall.notna()).any():
        raise CarnetError(
            f"Some timestamps have a UTC offset and others, first {wall[naive][0]}, have none. "
            "Write them all the same way."
        )
    utc = (wall - pd.to_timedelta(zones.map(offsets).to_numpy(float), "min")).tz_localize("UTC")
    steady = len(set(offsets.values())) == 1
    zone = None if steady else zone_of_offsets(utc, wall)
    # For a fitted model the latest offset stands in for an unknown zone, to show a clock change.
    if steady or (zone is None and clock and clock.timezone):
        minutes = offsets[zones.iloc[utc.argmax()]]
        return utc.tz_convert(f"{'+-'[minutes < 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}")
    fit = f"as those of {zone} do" if zone else "as in no common time zone, so they count as UTC"
    notes.append(f"The UTC offsets change {fit}; the timezone setting names another zone.")
    return utc.tz_convert(zone or "UTC")


def _minutes(zone: str) -> int:
    if offset := re.search(r"([-+])(\d\d?):?(\d\d)?$", zone):
        sign, hours, minutes = offset.groups("0")
        return int(f"{sign}1") * (60 * int(hours) + int(minutes))
    return 60 * _ZONES[zone]


def parse_numbers(numbers: pd.Index, name: str) -> tuple[pd.DatetimeIndex, str] | None:
    """Numbers such as 2024, 20240131 or seconds since 1970 as stamps, with the style they had."""
    low, high = numbers.min(), numbers.max()
    if not np.isfinite([low, high]).all():
        return None
    digits = len(str(int(high)))
    layout = (
        None if digits == 4 and re.fullmatch("ds|t|.*(step|idx)", name) else _DIGITS.get(digits)
    )
    if layout and 1700 <= low / 10 ** (digits - 4) < 2200 and not (numbers.dropna() % 1).any():
        text = numbers.fillna(0).astype(np.int64).astype(str)
        times = pd.to_datetime(text, format=layout, errors="coerce")
        if times.notna().sum() == numbers.notna().sum():
            return times, layout
    for unit, per_second in _EPOCHS.items():
        if 1e8 <= np.nanmedian(numbers) / per_second < 5e9 and high / per_second < 9e9:
            return pd.to_datetime(numbers, unit=unit, utc=True).round("us"), unit
    if "date" in name.lower() and 10_000 < low <= high < 80_000:  # a spreadsheet's day numbers
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s"), ""
    return None
