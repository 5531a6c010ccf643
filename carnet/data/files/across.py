"""Turn a table whose time runs across the columns into one whose time runs down the rows."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.notes import listed
from carnet.data.text.dates import MONTHS, STAMP, parse_text
from carnet.data.text.labels import READINGS_A_DAY, TimeHeader
from carnet.data.text.numerals import NUMBER
from carnet.errors import CarnetError

_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
NUMBERED_PART = re.compile(r"(?:w|wk|week|kw|m|month|day|hh|period)?[ _]?(\d{1,9})", re.IGNORECASE)


def series_in_rows(
    frame: pd.DataFrame, header: TimeHeader, ids: Sequence[str], timed: bool, notes: list[str]
) -> pd.DataFrame | None:
    """A column for each row of `frame`, after one for the time, if each row is clearly a series.

    `timed` says that some column holds dates too.
    """
    if header.kind not in ("years", "dates", "numbered steps", "periods"):
        return None
    cells = frame.iloc[:, list(header.times)]
    others = frame.drop(columns=cells.columns)
    if frame.index.dtype.kind in "OU":
        others = others.reset_index()
    filled = cells.notna().any(axis=1).to_numpy()
    cells, others = cells[filled], others[filled]
    names = _row_names(others[list(ids)] if ids and set(ids) <= set(others) else others)
    first = frame.iloc[:, 0]
    named = not timed or (
        _is_text(first) and first.is_unique and not STAMP.match(str(first.iloc[0]))
    )
    if header.kind != "dates" and not (named and (names or frame.shape == (1, cells.shape[1]))):
        return None
    if names is None and others.shape[1]:
        raise CarnetError(
            f"The dates run along the header, and {listed(others.columns)} do not give each row a "
            "name of its own. Name each series, or transpose the table: a row for each date."
        )
    notes.append(f"Read each row as a series, with the {header.kind} in the header as its time.")
    turned = pd.DataFrame(cells.to_numpy().T, columns=names or list(map(str, range(len(cells)))))
    turned.columns.name = "/".join(ids) or None  # as in a frame that `read_series` made wide
    name = "time" if header.kind in ("years", "dates") else "step"
    turned.insert(0, _unused(name, turned.columns), list(header.times.values()))
    return turned


def _row_names(labels: pd.DataFrame) -> list[str] | None:
    """Distinct names from as few columns as will do, text before numbers."""
    texts = [label for label in labels if _is_text(labels[label])]
    whole = [
        label
        for label in labels.columns[:2].difference(texts, sort=False)
        if (pd.to_numeric(labels[label].astype(object), errors="coerce") % 1 == 0).all()
        and not str(label).lower().startswith(("unnamed", "total"))
    ]
    words = labels[texts + whole].astype("string").fillna("").map(str.strip)
    words[whole] = words[whole].map(lambda word: word.removesuffix(".0"))
    varying = [label for label in words if words[label].nunique() > 1] or list(words)[:1]
    choices = [varying[: n + 1] for n in range(len(varying))]
    for choice in choices[:1] + [[label] for label in varying if label in texts] + choices[1:]:
        names = ["/".join(filter(None, row)) for row in words[choice].to_numpy()]
        if all(names) and len(set(names)) == len(names):
            return names
    return None


def _is_text(column: pd.Series) -> bool:
    if column.dtype.kind not in "OU":
        return False
    return not column.dropna().head(100).astype(str).str.match(NUMBER).all()


def periods_in_rows(
    frame: pd.DataFrame,
    header: TimeHeader,
    time: Sequence[Any],
    starts: pd.Index,
    ids: Sequence[str],
    notes: list[str],
) -> pd.DataFrame | None:
    """A row for each cell of `frame`, if its rows are years or days and its columns their parts.

    `starts` are the stamps in the columns `time`. The result's first column is the time.
    """
    if not isinstance(starts, pd.DatetimeIndex):
        return None
    frame, starts = frame[starts.notna()], starts.dropna()
    if (starts != starts.normalize()).any() or (stamps := _stamps(starts, header)) is None:
        return None
    cells = frame.iloc[:, list(header.times)]
    others = frame.drop(columns=[*cells.columns, *time])
    # Where a year or a day has several rows, some columns before its parts tell the series apart.
    keys = [key for key in others if key in ids or frame.columns.get_loc(key) < min(header.times)]

    def repeats(keys: list[Any]) -> int:
        return (
            pd.MultiIndex.from_arrays([starts, *(others[key] for key in keys)]).duplicated().sum()
        )

    for key in keys[::-1]:
        if key not in ids and repeats(rest := [k for k in keys if k != key]) == repeats(keys):
            keys = rest
    notes.append(f"Read the {header.kind} in the header as the times within each row.")
    if len(unused := others.columns.drop(keys)):
        notes.append(f"Left out the other columns: {listed(unused)}.")
    rows = others[keys].iloc[np.arange(len(frame)).repeat(cells.shape[1])]
    rows.insert(0, _unused("time", keys), stamps)
    rows[_unused("value", keys)] = values = cells.to_numpy().ravel()
    given = stamps[pd.notna(values)]
    return rows[(stamps >= given.min()) & (stamps <= given.max())].reset_index(drop=True)


def _stamps(starts: pd.DatetimeIndex, header: TimeHeader) -> pd.DatetimeIndex | None:
    """The time of each cell, row by row, if the header's times are parts of the rows' periods."""
    labels, wall = list(header.times.values()), starts.tz_localize(None).to_numpy()[:, None]
    if header.kind in ("months", "quarters") and (starts.day_of_year == 1).all():
        months = [
            MONTHS.index(label[:3].lower()) if label.isalpha() else 3 * int(label) - 3
            for label in labels
        ]
        if months != sorted(set(months)):
            raise CarnetError(
                f"The {header.kind} run along the header from {labels[0]}, so their calendar years "
                "are unclear. Give a row for each, with its full date."
            )
        stamps = wall.astype("M8[M]") + months
    elif header.kind in ("times of day", "clock times", "hours"):
        end = ":00" * (header.kind == "hours")
        day = parse_text(pd.Index([f"1970-01-01 {label}{end}" for label in labels]), None, None, [])
        since = day.tz_localize(None).to_numpy() - np.datetime64(0, "D")
        stamps = wall + since + np.cumsum(np.r_[False, since[1:] < since[:-1]]).astype("m8[D]")
    elif header.kind == "periods":
        numbers = np.array(labels, int)
        stamps = wall + (numbers - numbers.min()) * np.timedelta64(1440 // len(labels), "m")
    elif header.kind == "weekdays" and starts.day_of_week.nunique() == 1:
        days = np.array([_WEEKDAYS.index(label[:3].lower()) for label in labels])
        if (np.diff(days := (days - starts[0].day_of_week) % 7) <= 0).any():
            raise CarnetError(
                f"The weekdays run along the header from {labels[0]}, but the rows' dates are "
                f"{starts[0].day_name()}s. Date each row by its first day."
            )
        stamps = wall + days.astype("m8[D]")
    elif header.kind == "numbered steps" and len(labels) == 31 and (starts.day == 1).all():
        stamps = wall + np.arange(31).astype("m8[D]")
        stamps[stamps.astype("M8[M]") != wall.astype("M8[M]")] = np.datetime64("NaT")
    else:
        return None
    return pd.DatetimeIndex(stamps.astype("M8[us]").ravel())


def check_unnamed_parts(frame: pd.DataFrame, time: Sequence[Any], starts: pd.Index) -> None:
    """Refuse numbered columns that may as well be the parts of each row's day, month or year."""
    if not isinstance(starts, pd.DatetimeIndex) or (starts := starts.dropna()).nunique() < 2:
        return
    after = frame.iloc[:, frame.columns.get_loc(time[-1]) + 1 :]
    numbers = []
    for label in after.columns[: max(READINGS_A_DAY) + 1]:
        if not (part := NUMBERED_PART.fullmatch(str(label))) or _is_text(after[label]):
            break
        numbers.append(int(part[1]))
    if not numbers or (count := len(numbers)) != numbers[-1] - numbers[0] + 1:
        return
    period, counts = "day", READINGS_A_DAY
    if (starts.day == 1).all():
        period, counts = ("year", (12, 52, 53)) if (starts.month == 1).all() else ("month", (31,))
    elif np.median(np.diff(np.unique(starts.tz_localize(None)))) != np.timedelta64(1, "D"):
        return
    if count in counts:
        raise CarnetError(
            f"Each row has a {period} and {count} numbered columns, which may be times across the "
            f"columns or {count} series. Head them with their times, such as 00:30 or Jan, or set "
            f"time_column to {listed(time)} if they are series."
        )


def _unused(name: str, taken: Collection[Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
