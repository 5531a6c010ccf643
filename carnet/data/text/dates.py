"""Read timestamps that were written as text or as numbers."""

import re
from contextlib import suppress
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from carnet.data.time.clock import Clock, to_instants
from carnet.data.time.steps import find_clock
from carnet.data.time.zones import localize, zone_of_name, zone_of_offsets
from carnet.errors import CarnetError

LONGEST = 100  # characters of a cell that patterns are tried on
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*"
MONTH_NAME = "|".join(
    [*MONTHS, "sept", *(pd.Timestamp(2000, n, 1).month_name() for n in range(1, 13))]
)
WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = "|".join(
    [
        r"\d{1,4}(?:-\d{1,2}-|/\d{1,2}/|\. ?\d{1,2}\. ?)\d{1,4}\.?",
        r"\d{4}年\d{1,2}月(?:\d{1,2}日)?",
        rf"(?:{_DAY}[-./ ]*|\d{{4}}[-./ ]*)?{_MONTH}[-./ ]*(?:{_DAY},?[-./ ]+)?\d{{1,4}}",
        rf"\d{{4}}[- ]{_MONTH}",
        r"\d{4}(?:[-/]|[- ]?[mqw])\d{1,2}|(?:\d{1,2}[-/]|q\d[-/ ]?)\d{4}",
        r"(?:19|20)\d\d[-/](?:19|20)\d\d",
        r"\d{8}(?=[t ]\d\d:?\d\d)",
    ]
)
_TIME = (
    r"(?P<hour>\d{1,2})(?=[:.h]\d\d|\d\d|\s*[ap]\.?m)(?:[:.h]?(?P<minute>\d\d))?"
    r"(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?\s*(?:(?P<half>[ap])\.?m\.?)?"
)
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "mez": 1, "mesz": 2}
_ZONE = rf"(?:utc|gmt)?[-+][01]?\d(?::?[0-5]\d)?|{'|'.join(_ZONES)}"
_CLOCK = r"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d)\s*(?:[ap]\.?m\.?)?|\d\d? ?[ap]m"
_TO = r"\s?(?:[-–—/~]|to|bis)\s?"
# Any other name of a zone, or a mark such as DST, as in "02:00 (CET/CEST)".
_NAME = rf"\s?[(\[]?(?P<name>{_ZONE}|[a-z]{{1,4}}t|[a-z]+(?:/[a-z_]+)+|local time|\*)[)\]]?"
STAMP = re.compile(
    rf"^(?:{WEEKDAY}\.?,? )?(?P<date>{_DATE})"
    rf"(?:(?:t|_|,?\s+(?:at )?){_TIME}\s*(?:\(?(?P<zone>{_ZONE})\)?)?)?"
    rf"(?:{_TO}(?:(?:{_DATE})(?:[t, ]+(?:{_CLOCK}))?|{_CLOCK}))?(?(hour)(?:{_NAME})?)$",
    re.IGNORECASE,
)
TIME_OF_DAY = re.compile(rf"(?:{_CLOCK})(?:{_TO}(?:{_CLOCK}))?(?:{_NAME})?$", re.IGNORECASE)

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


def _parse_iso(cells: pd.Index) -> pd.DatetimeIndex | None:
    """`cells` as stamps if all are ISO 8601, naive or in UTC: the common case, and the fastest."""
    with suppress(pa.ArrowException, OverflowError):
        text = pa.array(cells.array, from_pandas=True)
        if pa.types.is_string(text.type) or pa.types.is_large_string(text.type):
            zoned = any(pc.all(pc.ends_with(text, end)).as_py() for end in ("Z", "+00:00"))
            stamps = text.cast(pa.timestamp("us", "UTC" if zoned else None))
            return pd.DatetimeIndex(stamps.to_pandas())
    return None


def parse_text(
    cells: pd.Index, dayfirst: bool | None, clock: Clock | None, notes: list[str]
) -> pd.DatetimeIndex:
    """Text, or objects that print as stamps, as stamps, or NaT. A range gives its start."""
    if (times := _parse_iso(cells)) is not None:
        return times
    codes, distinct = cells.factorize(use_na_sentinel=False)
    text = pd.Series(
        [normalize("NFKC", str(cell).strip()[:LONGEST]).lower() for cell in distinct.tolist()],
        dtype=object,
    )
    parts = text.str.extract(STAMP)
    wall = _choose_order(_readings(parts, dayfirst, clock), text, clock, notes)
    if (short := wall[_lacks_century(parts["date"])].dropna()).size:
        notes.append(f"Read two-digit years as {short.min().year} to {short.max().year}.")
    times = _with_zone(wall, _stated_zones(wall, parts), clock, notes)[codes]
    names = parts["name"][wall.notna()].unique()
    if times.tz is None and len(names) == 1 and (place := zone_of_name(str(names[0]))):
        return localize(times, None, place)
    return times


def _readings(
    parts: pd.DataFrame, dayfirst: bool | None, clock: Clock | None
) -> dict[str, pd.DatetimeIndex]:
    """The stamps under each order of day, month and year that reads the most of them."""
    codes, dates = parts["date"].fillna("").factorize()
    spaced = pd.Series([_spaced(date) for date in dates], dtype=object)
    _check_has_year(spaced)
    spaced = _seasons_or_weeks(spaced, clock.step if clock else None)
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


def _check_has_year(dates: pd.Series) -> None:
    """Refuse "Dec 30, Dec 31, Jan 01", which would pass for months of three years."""
    months = dates[dates.str.fullmatch(r"[a-z]{3} ([0-2]?\d|3[01])")].str[:3]
    if (
        2 * len(months) > len(dates)
        and months.nunique() > 1
        and (months == months.shift()).mean() > 0.5
    ):
        raise CarnetError(
            f"Dates such as {dates[months.index[0]].title()!r} have no year. "
            "Write them as in 2024-01-31."
        )


def _seasons_or_weeks(dates: pd.Series, step: str | None) -> pd.Series:
    """Respell dates such as "2010 11" where they are not months. `step` is a fitted model's."""
    pairs = dates.str.extract(r"^(\d{4}) (\d\d?|\d{4})$").dropna()
    year, number = pairs[0].astype(int), pairs[1].astype(int)
    if len(pairs) > (step != "1 year") and ((number - year) % 100 == 1).all():
        return (pairs[0] + " 1").reindex(dates.index).fillna(dates)
    weekly = step == "1 week" or number[number > 12].nunique() > 3
    if len(pairs) and weekly and number.between(1, 53).all():
        return (pairs[0] + " w " + pairs[1] + " 1").reindex(dates.index).fillna(dates)
    return dates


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
        np.array([*(float(number.replace(",", ".")) for number in numbers), 0])[codes]
        for codes, numbers in (parts[name].factorize() for name in ("hour", "minute", "second"))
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


def _stated_zones(wall: pd.DatetimeIndex, parts: pd.DataFrame) -> pd.Series:
    """Each stamp's UTC offset or zone, if these are what they seem to be."""
    zones = parts["zone"].fillna(parts["name"].where(parts["name"].str.fullmatch(_ZONE, na=False)))
    zones = zones.where(wall.notna())
    offsets = {zone: _minutes(zone) for zone in zones.dropna().unique()}
    if len(offsets) > 2:  # in 05:00-06:00, what follows the dash keeps pace with the time
        length = (60 * wall.hour + wall.minute + zones.map(offsets).astype(float)) % (24 * 60)
        if pd.Series(length).value_counts(normalize=True).max() > 0.9:
            return zones.where(zones.isna())
    marks = offsets.keys() <= _ZONES.keys() - {"z", "utc"}  # of summer time, on a wall clock
    return zones.where(zones.isna()) if marks and zones[wall.notna()].hasnans else zones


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
