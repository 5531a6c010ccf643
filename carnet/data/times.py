"""Find the column, or columns, that hold a frame's time, and read them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.clock import Clock
from carnet.data.notes import counted, listed
from carnet.data.panel import Form
from carnet.data.text.dates import MONTHS, STAMP, TIME_OF_DAY, parse_numbers, parse_text
from carnet.errors import CarnetError

MAX_UNREADABLE = 0.01  # share of stamps, besides a footer, whose rows may be left out
_TIME_NAME = re.compile(
    r"(ds|t|ts|(unix|epoch|utc)?[ _]?(date|date[ _]?time|time|time[ _]?(stamp|step|idx|index))"
    r"|epoch|unix|step|period|year|month|week|day|hour|datum|zeit|yyyymm(dd)?)"
    r"([ _]?\(?(utc|unix|s|ms|us|ns)\)?)?",
    re.IGNORECASE,
)
_LIKE_A_DATE = re.compile(r"(?!\d+\.?\d*$).*(19|20)\d\d")
_MONTHS = {name: number for number, name in enumerate(MONTHS, 1)}
_PARTS = ("year", "month", "day", "hour", "minute", "second")


def find_time(frame: pd.DataFrame, channels: Collection[str] = ()) -> list[Any] | None:
    """The labels of the time columns: none if the index is the time, and None if nothing is."""
    index = frame.index
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return []
    labels = [label for label in frame.columns.tolist() if str(label) not in channels]
    if channels and len(labels) == 1:
        column = frame[labels[0]]
        if column.dtype.kind == "M" or STAMP.match(str(column.iloc[-1])):
            return labels
    if index.dtype.kind in "OUM" and _mostly(STAMP, _sample(index)):
        return []
    kinds = dict(zip(frame.columns, (dtype.kind for dtype in frame.dtypes), strict=True))
    samples = {label: _sample(frame[label]) for label in labels if kinds[label] in "OUMm"}
    dated = [
        label
        for label, cells in samples.items()
        if _mostly(STAMP, cells) or isinstance(frame[label].dtype, pd.PeriodDtype)
    ]
    named = {str(label).lower(): label for label in labels}
    if dated:
        # A column such as "exported at" repeats, while the time hardly does.
        distinct = {label: len(set(samples[label])) for label in dated}
        days = next(label for label in dated if 2 * distinct[label] > max(distinct.values()))
        if any(":" in cell.replace("00:00:00", "") for cell in samples[days]):
            return [days]
        hours = [
            label
            for label, cells in samples.items()
            if kinds[label] == "m" or _mostly(TIME_OF_DAY, cells)
        ]
        hours += [named[name] for name in ("hour", "hr", "time") if name in named]
        if not hours or days in hours:
            return [days]
        repeats = frame[days].dropna().duplicated().mean() > 0.2
        always = len(set(samples.get(hours[0], ()))) == 1  # daily readings at one time of day
        return [days, hours[0]] if repeats or always else [days]
    if "year" in named and "month" in named:
        return [named[part] for part in _PARTS if part in named]
    for label in labels:
        if _TIME_NAME.fullmatch(str(label)) and _runs_on(column_cells(frame, label), str(label)):
            return [label]
    for label, cells in samples.items():  # dates that cannot be read must not pass for remarks
        if _TIME_NAME.fullmatch(str(label)) and _mostly(_LIKE_A_DATE, cells):
            return [label]
    return [] if _TIME_NAME.fullmatch(str(index.name)) and _runs_on(index, index.name) else None


def column_cells(frame: pd.DataFrame, label: Any) -> pd.Index:
    column = frame[label]
    return pd.Index(column.infer_objects() if column.dtype == object else column, copy=False)


def _sample(cells: pd.Index | pd.Series) -> list[str]:
    """Some cells from all along the column, as text."""
    some = pd.Index(cells.array[:: max(1, len(cells) // 16)]).dropna()
    return [text for cell in some.tolist() if (text := str(cell).strip())]


def _mostly(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return 2 * sum(bool(pattern.match(cell)) for cell in cells) > len(cells)


def _runs_on(cells: pd.Index, name: str) -> bool:
    """Whether numbers in a column named like a time are one, and not a measured duration."""
    numbers = _as_numbers(cells).dropna()
    if 2 * len(numbers) <= len(cells) or numbers.nunique() < 2:
        return False
    if parse_numbers(numbers, name) is not None:
        return True
    gaps = np.diff(np.sort(numbers))
    return not (numbers % 1).any() and np.mean(gaps == max(1, np.median(gaps))) > 0.8


def _as_numbers(cells: pd.Index) -> pd.Index:
    numbers = pd.Index(pd.to_numeric(cells, errors="coerce"))
    return numbers.astype(np.int64 if numbers.dtype.kind in "iu" and not numbers.hasnans else float)


def read_time(
    frame: pd.DataFrame,
    labels: Sequence[Any],
    form: Form,
    clock: Clock | None,
    dayfirst: bool | None,
    notes: list[str],
) -> tuple[pd.Index, Form]:
    """The stamps in the columns `labels` (or the index), and how they were given.

    Rows with none have NaT. Times with no calendar are whole numbers, with NaN in that case.
    """
    cells = column_cells(frame, labels[0]) if labels else frame.index
    name, style = cells.name, form.time_style
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = pd.Index(np.asarray(cells))
    if len(labels) > 1:
        notes.append(f"Joined {listed(labels)} into one timestamp.")
        cells, style = _joined(frame, labels), None
        name = "time" if str(name).lower() == "year" else name
    if isinstance(cells, pd.DatetimeIndex):
        times = cells
    elif isinstance(cells, pd.PeriodIndex):
        times = cells.to_timestamp()
    elif cells.dtype.kind == "M":  # backed by Arrow
        times = pd.DatetimeIndex(cells.tolist())
    elif cells.dtype.kind in "iuf" or (cells.dtype.kind in "OU" and _is_digits(cells)):
        times, style = _from_numbers(_as_numbers(cells), str(name), clock, notes)
    else:
        times = parse_text(cells, dayfirst, clock, notes)
        style = "date" if type(cells[0]) is date else style
    if times.hasnans:
        _check_readable(cells, times, name, notes)
    return times, replace(
        form, time_name=name, time_in_index=not labels, time_dtype=cells.dtype, time_style=style
    )


def _is_digits(cells: pd.Index) -> bool:
    return not STAMP.match(str(cells[0])) and _mostly(re.compile(r"-?\d+\.?\d*$"), _sample(cells))


def _joined(frame: pd.DataFrame, labels: Sequence[Any]) -> pd.Index:
    parts = {str(label).lower(): column_cells(frame, label) for label in labels}
    if {"year", "month"} <= parts.keys() <= set(_PARTS):
        parts["month"] = parts["month"].map(lambda cell: _MONTHS.get(str(cell)[:3].lower(), cell))
        parts = {part: _as_numbers(cells) for part, cells in parts.items()}
        return pd.Index(pd.to_datetime(pd.DataFrame({"day": 1, **parts}), errors="coerce"))
    days, hours = (column_cells(frame, label) for label in labels[:2])
    if hours.dtype.kind == "m":
        hours = pd.Index((pd.Timestamp(0) + hours).time)
    elif hours.dtype.kind in "iuf" or _is_digits(hours):
        numbers = _as_numbers(hours).fillna(-1)
        if numbers.max() <= 24:  # hours, or else digits as in 1330
            numbers = numbers // 1 * 100 + np.round(numbers.to_numpy() % 1 * 60)
        hours = pd.Index([f"{number:04.0f}" for number in numbers])
    pairs = zip(days.tolist(), hours.tolist(), strict=True)
    joined = [f"{str(day).strip().removesuffix(' 00:00:00')} {hour}" for day, hour in pairs]
    return pd.Index(joined, dtype=object).where(days.notna())


def _from_numbers(
    numbers: pd.Index, name: str, clock: Clock | None, notes: list[str]
) -> tuple[pd.Index, str | None]:
    if (clock is None or clock.unit != "count") and (parsed := parse_numbers(numbers, name)):
        times, style = parsed
        meaning = f"time since 1970 in {style}" if times.tz else "dates"
        notes.append(f"Read the numbers in {name!r} as {meaning}.")
        return times, style
    if (numbers.dropna() % 1 != 0).any():
        raise CarnetError(f"The times in {name!r} have fractions. Give dates or whole numbers.")
    return numbers, None


def _check_readable(cells: pd.Index, times: pd.Index, name: Any, notes: list[str]) -> None:
    good = np.flatnonzero(times.notna())
    unreadable = np.flatnonzero(times.isna() & cells.notna())
    example = f", first {str(cells[unreadable[0]])!r}" if len(unreadable) else ""
    lost = len(times) - len(good)
    # Words in place of a stamp are subtotals, repeated headers or a footer.
    mistyped = sum(str(cell).strip()[:1].isdigit() for cell in cells[unreadable])
    if lost > len(good) or mistyped > max(1, MAX_UNREADABLE * len(times)):
        raise CarnetError(
            f"{name or 'index'!r} has no readable timestamp in {counted(lost, 'row')}{example}. "
            "Write the dates in one way, such as 2024-01-31 18:00."
        )
    notes.append(f"Left out {counted(lost, 'row')} with no readable timestamp{example}.")
