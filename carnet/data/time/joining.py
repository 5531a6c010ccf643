"""Join a time that is spread over several columns: a date and an hour, or a year and its parts."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.text.cells import as_numbers, column_cells, mostly, sample
from carnet.data.text.dates import MONTH_NAME, MONTHS
from carnet.data.text.digits import as_days, from_parts, from_weeks

# For each part of a date: the names of a column of numbers, and the cells that need no name.
_PARTS = {
    "year": (r"(iso|fiscal|calendar|epi|mmwr)?[ _]?(year|yr)|yyyy|jahr|ann[ée]e|a[ñn]o", None),
    "quarter": (r"(fiscal[ _]?)?(quarter|qtr)|quartal", r"q[1-4]"),
    "month": (r"month([ _]?(no|num|number))?|mon?|monat|mois|mes", rf"m\d\d|{MONTH_NAME}"),
    "week": (
        r"(iso|fiscal|calendar|epi|mmwr)?[ _]?w(ee)?k([ _]?(no|num|of).*)?|(?-i:KW)",
        r"w\d\d?",
    ),
    "day of year": (r"doy|day[ _]?of[ _]?year", None),
    "day": (r"day|dy|tag|jour|d[ií]a", None),
    "hour": (r"hour|hr|stunde", None),
    "minute": ("minute", None),
    "second": ("second", None),
}
_MONTHS = {name: number for number, name in enumerate(MONTHS, 1)}
_ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4}


def find_parts(frame: pd.DataFrame, labels: Sequence[Any]) -> dict[str, Any]:
    """The label of the column that holds each part of the date, if one holds the year."""
    parts: dict[str, Any] = {}
    for part, (name, cell) in _PARTS.items():
        for label in filter(lambda label: label not in parts.values(), labels):
            if re.fullmatch(name, str(label), re.I) or (
                cell
                and frame[label].dtype.kind in "OU"
                and mostly(re.compile(f"({cell})$", re.I), sample(frame[label]))
            ):
                parts[part] = label
                break
        if not parts:
            break
    return parts if parts.keys() & {"quarter", "month", "week", "day of year"} else {}


def join_time(frame: pd.DataFrame, labels: Sequence[Any]) -> pd.Index:
    if len(found := find_parts(frame, labels)) == len(labels):
        return _from_parts({part: _numbered(frame[label]) for part, label in found.items()})
    days, hours = (column_cells(frame, label) for label in labels[:2])
    if hours.dtype.kind == "m":
        hours = _as_hours(pd.TimedeltaIndex(hours).total_seconds())
    elif mostly(re.compile(r"\d{1,4}(\.\d+)?$|\d\d?\s?[-–]\s?\d\d?$"), sample(hours)):
        numbers = as_numbers(hours.astype(str).str.replace(r"\s?[-–]\s?\d+$", "", regex=True))
        if numbers.max() <= 25 and len(labels) > 2:
            hours = _as_hours(_within_hours(numbers, _numbered(frame[labels[2]])))
        elif numbers.max() <= 25:  # hours
            hours = _as_hours(3600 * numbers)
        elif numbers.max() <= 300:  # periods, of which a day whose clocks change has a few more
            each_day = min((48, 96, 144, 288), key=lambda count: abs(count - numbers.max()))
            hours = _as_hours((numbers - min(1, numbers.min())) * 86_400 / each_day)
        else:  # digits, as in 1330
            hours = _as_hours(numbers // 100 * 3600 + numbers % 100 * 60)
    pairs = zip(days.tolist(), hours.tolist(), strict=True)
    joined = [f"{str(day).strip().removesuffix(' 00:00:00')} {hour}" for day, hour in pairs]
    return pd.Index(joined, dtype=object).where(days.notna())


def _within_hours(hours: pd.Index, parts: np.ndarray) -> pd.Index:
    """The second of the day at which a minute, or an interval numbered from 1, begins."""
    if pd.Index(parts).min() == 1 and (count := np.nanmax(parts)) <= 12:
        return 3600 * (hours - min(1, hours.min()) + (parts - 1) / count)
    return 3600 * hours + 60 * parts


def _as_hours(seconds: pd.Index) -> pd.Index:
    whole = np.round(seconds.to_numpy(float))
    return pd.Index([f"{s // 3600:02.0f}:{s // 60 % 60:02.0f}:{s % 60:02.0f}" for s in whole])


def _numbered(column: pd.Series) -> np.ndarray:
    """The numbers of a part of the date, which may be written as in March, Q1 or W05."""
    codes, cells = column.factorize(use_na_sentinel=False)
    words = [str(cell).strip().lower() for cell in cells.tolist()]
    numbers = pd.Index(
        [str(_MONTHS.get(word[:3], _ROMAN.get(word, word))).lstrip("qmwfy ") for word in words]
    )
    return as_numbers(numbers).to_numpy(float)[codes]


def _from_parts(parts: dict[str, np.ndarray]) -> pd.DatetimeIndex:
    """The stamps that the finest of the `parts` give: beside a month, a quarter is spare."""
    clock = {part: parts[part] for part in ("hour", "minute", "second") if part in parts}
    year, (month, day, week) = parts["year"], map(parts.get, ("month", "day", "week"))
    if not np.isnan(year[0]) and np.isnan(year).mean() >= 0.5:  # it heads each year's rows
        year = pd.Series(year).ffill().to_numpy()
    if month is not None and day is not None:
        return from_parts(year=year, month=month, day=day, **clock)
    if "day of year" in parts:
        return from_parts(year=year, **clock) + as_days(parts["day of year"] - 1)
    if week is not None:
        return from_weeks(year, week)
    return from_parts(year=year, month=3 * parts["quarter"] - 2 if month is None else month)
