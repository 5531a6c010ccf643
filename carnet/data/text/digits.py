"""Read timestamps that were written as numbers: 2024, 202350, 45292.5 or seconds since 1970."""

import re

import numpy as np
import pandas as pd

from carnet.errors import CarnetError

TIME_WORD = re.compile(
    r"(?<![a-z])(time|stamp|ts|ds|t|day|week|month|period|when|tag|tijd|jour|temps|dia|data)(?![a-z])"
    r"|date|datum|timestamp|zeit|fecha|日期|时间|дата",
    re.IGNORECASE,
)
_COUNTER = re.compile(r"ds|t|.*(step|idx|index|[ _(\[](m?s|sec\w*)\W?)", re.IGNORECASE)
_DIGITS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_EPOCHS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def parse_numbers(numbers: pd.Index, name: str) -> tuple[pd.DatetimeIndex, str] | None:
    """The stamps that the `numbers` of a column `name` stand for, and the style they had."""
    low, high = numbers.min(), numbers.max()
    if not np.isfinite([low, high]).all():
        return None
    digits, whole = len(str(int(high))), not (numbers.dropna() % 1).any()
    counter = whole and _COUNTER.fullmatch(name)
    if whole and 1700 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2200:
        years, parts = (part.to_numpy(float) for part in divmod(numbers, 10 ** abs(digits - 4)))
        several = np.nanmax(years) > np.nanmin(years)
        if digits == 5 and several and set(parts[numbers.notna()]) == {1, 2, 3, 4}:
            return from_parts(year=years, month=3 * parts - 2), ""
        weekly = re.search("week|wk|ww|kw", name.lower()) or (several and np.nanmax(parts) > 50)
        if digits == 6 and weekly and np.nanmax(parts) <= 53:
            times = from_weeks(years, parts)
            return times, "%G%V" if times.max().day_of_week == 0 else ""
        if (layout := _DIGITS.get(digits)) and not (digits == 4 and counter):
            text = numbers.fillna(0).astype(np.int64).astype(str)
            times = pd.to_datetime(text, format=layout, errors="coerce")
            if times.notna().sum() == numbers.notna().sum():
                return times, layout
    if not whole and 1700 <= low <= high < 2200 and re.search("year|time|date", name.lower()):
        fractions = numbers.to_numpy(float)
        return from_parts(year=fractions // 1) + as_days(
            np.floor(fractions % 1 * 365.25 + 0.01)
        ), ""
    for unit, per_second in _EPOCHS.items():
        if 1e8 <= np.nanmedian(numbers) / per_second < 5e9 and max(-low, high) / per_second < 9e9:
            return pd.to_datetime(numbers, unit=unit, utc=True).round("us"), unit
    # A spreadsheet counts days. Where they need not be dates, only 1968 to 2064 pass for them.
    dated = re.search("date|datum|fecha", name.lower()) and 10_000 < low <= high < 80_000
    if dated or (TIME_WORD.search(name) and not counter and 25_000 < low <= high < 60_000):
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s"), ""
    return None


def from_parts(**parts: np.ndarray) -> pd.DatetimeIndex:
    """Stamps from a year and any of month, day, hour, minute and second."""
    table = pd.DataFrame({"month": 1, "day": 1, **parts})
    known = table.notna().all(axis=1) & (table.abs() < 100).drop(columns="year").all(axis=1)
    known &= table["year"].between(1000, 9998)
    return pd.DatetimeIndex(
        pd.to_datetime(table[known], errors="coerce").reindex(table.index)
    ).as_unit("us")


def as_days(days: np.ndarray) -> np.ndarray:
    """Lengths of time of at most two years, with NaT for any other."""
    return np.where(np.abs(days) < 732, days, np.nan).astype("m8[D]")


def from_weeks(years: np.ndarray, weeks: np.ndarray) -> pd.DatetimeIndex:
    """The first day of each week: Monday as in ISO 8601, or Sunday if only that has a week 53."""
    # A calendar year beside an ISO week is one off in the week that holds New Year.
    rises, wraps = np.diff(years) == 1, (np.diff(years) == 0) & (np.diff(weeks) < -50)
    late = np.r_[False, wraps] & np.r_[rises, True]
    years = years + late - (np.r_[wraps, False] & np.r_[True, rises])
    fourth = from_parts(year=years, day=np.full(len(years), 4))
    for early in (0, 1):
        starts = fourth + as_days(7 * (weeks - 1) - (fourth.day_of_week + early) % 7)
        if not (wrong := starts.notna() & ((starts + np.timedelta64(3, "D")).year != years)).any():
            return starts
    raise CarnetError(
        f"{years[wrong][0]:.0f} has no week {weeks[wrong][0]:.0f} in the usual calendars. "
        "Give the date on which each week begins."
    )
