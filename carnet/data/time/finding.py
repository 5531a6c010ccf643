"""Find the column, or columns, that hold a frame's time, and read them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.keys import THING
from carnet.data.notes import counted, listed
from carnet.data.panel import Form
from carnet.data.text.cells import as_numbers, column_cells, mostly, sample
from carnet.data.text.dates import MONTH_NAME, STAMP, TIME_OF_DAY, parse_text
from carnet.data.text.digits import TIME_WORD, parse_numbers
from carnet.data.text.labels import NUMBERED_STEP, time_header
from carnet.data.text.numerals import NUMBER
from carnet.data.time.clock import Clock
from carnet.data.time.joining import find_parts, join_time
from carnet.data.time.zones import localize, zone_of_name
from carnet.errors import CarnetError

MAX_UNREADABLE = 0.01  # share of stamps, besides a footer, whose rows may be left out
_RECENT_ROWS = 2000
_TIME_NAME = re.compile(
    r"(ds|t|ts|(unix|epoch|utc)?[ _]?(date|date[ _]?time|time|time[ _]?(stamp|step|idx|index))"
    r"|epoch|unix|step|period|year|month|week|day|hour|datum|zeit|yyyymm(dd)?)"
    r"([ _]?\(?(utc|unix|s|ms|us|ns)\)?)?",
    re.IGNORECASE,
)
_HOUR_NAME = re.compile(
    r"(delivery|trading)?[ _]?hours?|hr|he|hour[ _]?(end|begin|start|of).*|stunde|heure|hora"
    r"|time|zeit|uhrzeit|(settlement|trading)?[ _]?(period|interval)",
    re.IGNORECASE,
)
_WITHIN_HOUR = re.compile(r"minutes?|(delivery)?[ _]?interval", re.IGNORECASE)
_YEAR = r"(?<!\d)(19|20)\d\d(?!\d)"
_LIKE_A_TIME = re.compile(
    rf"(?!{NUMBER})(.*(\d:\d\d|{_YEAR})|\d\d?([-/.]\d\d?){{1,2}}\.?$"
    rf"|(?=.*\d).*\b({MONTH_NAME})\b)",
    re.IGNORECASE,
)
_NAMED_MONTH = re.compile(r"([^\W\d]+)\.?[- /]\d\d(\d\d)?")
_NO_TIME = "or set time_column to 'none' if the rows are the steps of time, in order."


def find_time(frame: pd.DataFrame, channels: Collection[str] = ()) -> list[Any] | None:
    """The labels of the time columns: none if the index is the time, and None if nothing is.

    A frame is refused if it has no time that can be read, and yet seems to have one.
    """
    if (found := search_time(frame, channels)) is None:
        _check_untimed(frame, channels)
    return found


def search_time(frame: pd.DataFrame, channels: Collection[str] = ()) -> list[Any] | None:
    """`find_time`, without its refusals."""
    index = frame.index
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return []
    labels = [label for label in frame.columns.tolist() if str(label) not in channels]
    if channels and len(labels) == 1:
        column = frame[labels[0]]
        if column.dtype.kind == "M" or STAMP.match(str(column.iloc[-1])):
            return labels
    if index.dtype.kind in "OUM" and mostly(STAMP, sample(index)):
        return []
    kinds = dict(zip(frame.columns, (dtype.kind for dtype in frame.dtypes), strict=True))
    samples = {label: sample(frame[label]) for label in labels if kinds[label] in "OUMm"}
    dated = [
        label
        for label, cells in samples.items()
        if mostly(STAMP, cells) or isinstance(frame[label].dtype, pd.PeriodDtype)
    ]
    if dated:
        days = dated[0]
        if len(dated) > 1:  # "exported at", or the date beside an hourly time, repeats more
            distinct = {label: frame[label].iloc[-_RECENT_ROWS:].nunique() for label in dated}
            days = next(each for each in dated if 1.5 * distinct[each] >= max(distinct.values()))
        if any(":" in cell.replace("00:00:00", "") for cell in samples[days]):
            return [days]
        hours = [
            label
            for label, cells in samples.items()
            if kinds[label] == "m" or mostly(TIME_OF_DAY, cells)
        ]
        hours += [
            label for label in labels if label not in dated and _HOUR_NAME.fullmatch(str(label))
        ]
        if not hours:
            return [days]
        repeats = frame[days].dropna().duplicated().mean() > 0.2
        always = len(set(samples.get(hours[0], ()))) == 1  # daily readings at one time of day
        finer = [each for each in labels if each != hours[0] and _WITHIN_HOUR.fullmatch(str(each))]
        if finer and repeats and frame.duplicated([days, hours[0]]).mean() > 0.2:
            return [days, hours[0], finer[0]]
        return [days, hours[0]] if repeats or always else [days]
    if len(parts := find_parts(frame, labels)) > 1:
        return list(parts.values())
    for label in labels:
        named = _TIME_NAME.fullmatch(name := str(label)) or TIME_WORD.search(name)
        if named and _runs_on(column_cells(frame, label), name):
            return [label]
    return [] if _TIME_NAME.fullmatch(str(index.name)) and _runs_on(index, index.name) else None


def _check_untimed(frame: pd.DataFrame, channels: Collection[str]) -> None:
    """Refuse to take the rows as steps of time where the frame speaks against that."""
    labels = [label for label in frame.columns.tolist() if str(label) not in channels]
    lettered = all(re.fullmatch(r"[dq]\d", str(label), re.I) for label in labels)  # as sensors are
    if (header := time_header(labels)) and not (lettered and len(frame) > 10 * len(labels)):
        raise CarnetError(
            f"Time seems to run across the columns: the header holds {header.kind}, such as "
            f"{str(labels[min(header.times)])!r}. Transpose the table, {_NO_TIME}"
        )
    worded = frame.columns[[dtype.kind in "OU" for dtype in frame.dtypes]]
    texts = [frame[label] for label in worded if str(label) not in channels]
    numbered = sum(bool(re.fullmatch(r"\D{0,9}\d+", str(label))) for label in labels[1:][-12:])
    years = {year[0] for label in labels[:100] if (year := re.search(_YEAR, str(label)))}
    if numbered == 12 or len(years) > 2:
        names = sample(first := frame[labels[0]])
        named = mostly(re.compile(rf"(?!{NUMBER})\D"), names) or re.match(
            THING, str(first.name), re.I
        )
        if named and names and first.is_unique:
            raise CarnetError(
                f"Each row seems to be a series, such as {names[0][:20]!r}, with time across the "
                f"columns. Transpose the table to a column for each series, {_NO_TIME}"
            )
    for cells in texts + [frame.index] * (frame.index.dtype.kind in "OU"):
        some = sample(cells)
        steps = [int(step[1]) for cell in some if (step := NUMBERED_STEP.fullmatch(cell))]
        backwards = len(steps) > 2 and (np.diff(steps) < 0).all()
        if backwards or (len(set(some)) > 1 and mostly(_LIKE_A_TIME, some)):
            if mostly(TIME_OF_DAY, some) and _ticks_evenly(cells):
                continue
            raise CarnetError(
                f"{str(cells.name or 'The index')!r} seems to hold the time, but {some[0]!r} is "
                f"not a date that can be read. Write it as in 2024-01-31 18:00, {_NO_TIME}"
            )


def _ticks_evenly(hours: pd.Index | pd.Series) -> bool:
    """Whether times of day with no date show that the rows are in order, with few gaps."""
    times = parse_text(pd.Index([f"2000-01-01 {hour}" for hour in hours[:1000]]), None, None, [])
    gaps = times.dropna().diff().total_seconds()[1:] % 86_400
    return 0 < np.median(gaps) <= 43_200 and np.mean(gaps == np.median(gaps)) > 0.8


def _runs_on(cells: pd.Index, name: str) -> bool:
    """Whether numbers in a column named like a time are one, and not a measured duration."""
    numbers = as_numbers(cells).dropna()
    if 2 * len(numbers) <= len(cells) or numbers.nunique() < 2:
        return False
    sure, gaps = _TIME_NAME.fullmatch(name), np.diff(np.unique(numbers).astype(float))
    if parsed := parse_numbers(numbers, name):
        even = np.mean(np.abs(gaps - np.median(gaps)) <= 0.12 * np.median(gaps)) > 0.6
        moves = np.sign(np.diff(numbers))
        in_order = abs(moves.sum()) >= 0.8 * np.count_nonzero(moves)
        return bool((parsed[1] or even or "date" in name.lower()) if sure else even and in_order)
    gaps = np.diff(np.sort(numbers))
    return bool(sure and not (numbers % 1).any() and np.mean(gaps == max(1, np.median(gaps))) > 0.8)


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
        cells, style = join_time(frame, labels), None
        name = "time" if find_parts(frame, labels) else name
    if isinstance(cells, pd.DatetimeIndex):
        times = cells
    elif isinstance(cells, pd.PeriodIndex):
        times = cells.to_timestamp()
    elif cells.dtype.kind == "M":  # backed by Arrow
        times = pd.DatetimeIndex(cells.tolist())
    elif cells.dtype.kind in "iuf" or (cells.dtype.kind in "OU" and _is_digits(cells)):
        times, style = _from_numbers(as_numbers(cells), str(name), clock, notes)
    else:
        times = parse_text(cells, dayfirst, clock, notes)
        place = zone_of_name(str(name).lower().rpartition("(")[2].rstrip(") "))  # Time (CET/CEST)
        if place and not times.tz and (clock is None or clock.timezone):
            times = localize(times, None, place)
        style = "date" if all(type(cell) is date for cell in cells[:2]) else style
    if times.hasnans:
        _check_readable(cells, times, name, notes)
    if isinstance(times, pd.DatetimeIndex):
        _check_years(times, name)
    return times, replace(
        form, time_name=name, time_in_index=not labels, time_dtype=cells.dtype, time_style=style
    )


def _is_digits(cells: pd.Index) -> bool:
    return not STAMP.match(str(cells[0])) and mostly(re.compile(r"-?\d+\.?\d*$"), sample(cells))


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


def _check_years(times: pd.DatetimeIndex, name: Any) -> None:
    """Refuse years that Python's dates, and so its time zones, cannot hold."""
    stamps = times.to_numpy(f"M8[{times.unit}]")
    ends = stamps[[0, -1]] if times.is_monotonic_increasing else stamps
    for end in (np.fmin.reduce(ends), np.fmax.reduce(ends)):
        year = int(end.astype("M8[Y]").view(np.int64)) + 1970
        if not 1 < year < 9999:
            raise CarnetError(
                f"{name or 'index'!r} has a timestamp in the year {year}. Remove or correct it."
            )


def _check_readable(cells: pd.Index, times: pd.Index, name: Any, notes: list[str]) -> None:
    good = np.flatnonzero(times.notna())
    unreadable = np.flatnonzero(times.isna() & cells.notna())
    example = f", first {str(cells[unreadable[0]])!r}" if len(unreadable) else ""
    lost = len(times) - len(good)
    # Words in place of a stamp are subtotals, repeated headers or a footer.
    words = [str(cell).strip() for cell in cells[unreadable]]
    mistyped = sum(word[:1].isdigit() for word in words)
    months = [month[1] for word in words if (month := _NAMED_MONTH.fullmatch(word))]
    if len(set(months)) > 2:  # in another language, unlike "Total 2024"
        mistyped += len(months)
    if lost > len(good) or mistyped > max(1, MAX_UNREADABLE * len(times)):
        raise CarnetError(
            f"{name or 'index'!r} has no readable timestamp in {counted(lost, 'row')}{example}. "
            "Write the dates in one way, such as 2024-01-31 18:00."
        )
    notes.append(f"Left out {counted(lost, 'row')} with no readable timestamp{example}.")
