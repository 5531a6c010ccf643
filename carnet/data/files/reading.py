"""Read a file of series, whatever its format."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.files.across import (
    NUMBERED_PART,
    check_unnamed_parts,
    periods_in_rows,
    series_in_rows,
)
from carnet.data.files.formats import ARRAYS, read_cells
from carnet.data.frames import to_panel
from carnet.data.notes import counted
from carnet.data.panel import Columns, Form
from carnet.data.results import to_series
from carnet.data.table import Table
from carnet.data.text.cells import as_numbers, column_cells
from carnet.data.text.delimited import Dialect
from carnet.data.text.digits import parse_numbers
from carnet.data.text.labels import time_header
from carnet.data.text.numerals import Spelling
from carnet.data.time.finding import read_time, search_time

_ROLES = ("id_column", "time_column", "value_column", "known", "past", "absent")
_FOOTER_ROWS = 10
_REMARK = re.compile(r"[^\W\d_]{2}.* |^#(?!N/A)|^[-=*`]{3}|^end", re.I)
_SUMMARY = re.compile(
    r"(grand |sub)?(total|sum(me)?|mean|average|avg|min(imum)?|max(imum)?|count|gesamt\w*)s?\b",
    re.I,
)


def read_series(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, xlsx, npy or npz file as a wide frame on a regular time index.

    The frame is long instead where series have covariates of their own, or share no dates.
    Missing values, markers such as -9999 included, are NaN. `frame.attrs["notes"]` says what was
    repaired or left out. Each option overrides a guess:

    separator    between cells
    decimal      "." or ","
    dayfirst     whether 01/02/2024 is in February
    time_column  its name or its number from 1, a list of several for date and time, or "none"
    header       the number from 1 of the line that names the columns, or 0 if none does
    sheet        the name or number of a workbook's sheet or of an npz file's array
    encoding     of a text file
    timezone     of naive stamps; zoned ones are converted to it
    missing      further words or numbers that mean "missing"

    `id_column`, `value_column`, `known`, `past` and `absent` are as for `Forecaster`, which accepts
    the frame when it is given the same.
    """
    timezone = options.pop("timezone", None)
    roles = Columns.of(**{name: options.pop(name) for name in _ROLES if name in options})
    taken = (*roles.value, *roles.known, *roles.past)
    table = read_table(path, time_column=roles.time, id_column=roles.id, channels=taken, **options)
    return to_series(to_panel(table, roles, timezone=timezone))


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    header: int | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    missing: Sequence[str | float] | str | float | None = None,
    time_column: Any = None,
    id_column: Any = None,
    channels: Collection[str] = (),
) -> Table:
    """A file's cells, with time down the rows, for `to_panel`.

    The last three arguments only keep guesses away from columns whose role is known.
    """
    path, roles, notes = Path(path).expanduser(), Columns.of(id_column, time_column), list[str]()
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    dialect = Dialect(separator, decimal, header, encoding, roles.id)
    frame, point_likely = read_cells(path, dialect, sheet, notes)
    time = None
    if roles.time == ("none",):
        frame = _without_footer(frame, notes)
    elif not roles.time and frame.size and frame.columns.is_unique:
        frame, time = _with_time_in_rows(frame, roles.id, set(channels), dayfirst, notes)
    words = () if missing is None else tuple(map(str, np.atleast_1d(missing)))
    form = Form("array" if path.suffix.lower() in ARRAYS else "wide")
    spelling = Spelling(decimal, point_likely, words)
    return Table(frame, form, time, dayfirst, spelling, tuple(notes), file=True)


def _with_time_in_rows(
    frame: pd.DataFrame,
    ids: Sequence[str],
    taken: set[str],
    dayfirst: bool | None,
    notes: list[str],
) -> tuple[pd.DataFrame, list[Any] | None]:
    """`frame`, turned if its time runs across the columns, and the time's columns if found."""
    if (time := search_time(frame, taken.union(ids))) == []:
        return frame, None
    if time is None and (time := _numbered_time(frame, taken.union(ids))) is None:
        frame = _without_footer(frame, notes)
    labels = frame.columns.tolist()
    if str(labels[-1]) in taken or str(labels[len(labels) // 2]) in taken:
        return frame, time
    header = time_header(labels)
    if header and (turned := series_in_rows(frame, header, ids, bool(time), notes)) is not None:
        # Its rows may have been months below a header of years, or hours below one of dates.
        frame, time, labels = turned, [turned.columns[0]], []
        header = time_header(frame.columns.tolist())
    if time and (header or (labels and NUMBERED_PART.fullmatch(str(labels[len(labels) // 2])))):
        starts = read_time(frame, time, Form(), None, dayfirst, [])[0]
        turned = periods_in_rows(frame, header, time, starts, ids, notes) if header else None
        if turned is not None:
            return turned, [turned.columns[0]]
        if labels:
            check_unnamed_parts(frame, time, starts)
    return frame, time


def _numbered_time(frame: pd.DataFrame, taken: set[str]) -> list[Any] | None:
    """Under any name, an early column of evenly rising years, digit dates or epoch times."""
    for label in frame.columns[: min(3, frame.shape[1] - 1)]:
        numbers = as_numbers(column_cells(frame, label)).dropna()
        gaps = np.diff(numbers.astype(float))
        even = len(gaps) > 1 and gaps.all() and np.mean(gaps == np.median(gaps)) > 0.7
        if even and str(label) not in taken and parse_numbers(numbers, str(label)):
            return [label]
    return None


def _without_footer(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop totals and remarks below a table that has no stamps to tell them by."""
    end = len(frame)
    while end > max(1, len(frame) - _FOOTER_ROWS):
        cells = [cell.strip() for cell in map(str, frame.iloc[end - 1].dropna())]
        remark = len(cells) == 1 and _REMARK.search(cells[0])
        if not (remark or any(map(_SUMMARY.match, cells[:1]))):
            break
        end -= 1
    if end == len(frame) - _FOOTER_ROWS:  # labels such as "Maxwell Street" on every row
        return frame
    if end < len(frame):
        notes.append(f"Left out {counted(len(frame) - end, 'row')} of totals or text at the end.")
    return frame.iloc[:end]
