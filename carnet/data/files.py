"""Read a file of series, whatever its format."""

import csv
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.frames import to_panel
from carnet.data.notes import counted, listed
from carnet.data.panel import Columns, Form, Panel
from carnet.data.results import to_series
from carnet.data.table import Table, as_table
from carnet.data.text.dates import STAMP, parse_numbers
from carnet.data.text.numerals import Spelling
from carnet.data.text.tables import pick, read_text, read_workbook
from carnet.data.times import find_time
from carnet.errors import CarnetError

_FOOTER_ROWS = 10
_REMARK = re.compile(r"[^\W\d_]{2}.* |^#(?!N/A)|^[-=*`]{3}|^end", re.I)
_ROLES = ("id_column", "time_column", "value_column", "known", "past", "absent")
_SUMMARY = re.compile(r"(grand |sub)?(total|sum|mean|average|avg|min|max|count|gesamt)", re.I)
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
)


def read_series(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, xlsx, npy or npz file as a wide frame on a regular time index.

    Missing values, markers such as -9999 included, are NaN. `frame.attrs["notes"]` says what was
    repaired or left out. Each option overrides a guess:

    separator    between cells
    decimal      "." or ","
    dayfirst     whether 01/02/2024 is in February
    time_column  its name or its number from 1, a list of two for date and time, or "none"
    header       the number from 1 of the line that names the columns, or 0 if none does
    sheet        the name or number of a workbook's sheet or of an npz file's array
    encoding     of a text file
    timezone     of naive stamps; zoned ones are converted to it
    missing      further words or numbers that mean "missing"
    """
    roles = {name: options.pop(name) for name in _ROLES if name in options}
    return to_series(read_panel(path, Columns.of(**roles), **options))


def read_panel(
    path: str | os.PathLike[str],
    columns: Columns | None = None,
    *,
    timezone: str | None = None,
    like: Panel | None = None,
    **options: Any,
) -> Panel:
    """A file as a Panel that keeps its conventional markers. See `read_series` and `to_panel`."""
    time, channels = columns.time if columns else None, like.channels if like else ()
    table = read_table(path, time_column=time, channels=channels, **options)
    return to_panel(table, columns, timezone=timezone, like=like)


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
    channels: Sequence[str] = (),
) -> Table:
    path = Path(path).expanduser()
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    _check_options(separator, decimal, header)
    notes: list[str] = []
    frame, point_likely = _read(path, separator, header, sheet, encoding, decimal, notes)
    time = _time_columns(frame, time_column or None, channels)
    if time == []:
        frame = _without_footer(frame, notes)
    words = () if missing is None else tuple(map(str, np.atleast_1d(missing)))
    form = Form("array" if path.suffix.lower() in (".npy", ".npz") else "wide")
    spelling = Spelling(decimal, point_likely, words)
    return Table(frame, form, time, dayfirst, spelling, tuple(notes), file=True)


def _check_options(separator: str | None, decimal: str | None, header: int | None) -> None:
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise CarnetError(f"separator must be one character, 'tab' or 'space', not {separator!r}.")
    if decimal not in (None, ".", ","):
        raise CarnetError(f"decimal must be '.' or ',', not {decimal!r}.")
    if header is not None and (not isinstance(header, int) or header < 0):
        raise CarnetError(f"header must be a line's number, or 0 for none, not {header!r}.")


def _read(
    path: Path,
    separator: str | None,
    header: int | None,
    sheet: str | int | None,
    encoding: str | None,
    decimal: str | None,
    notes: list[str],
) -> tuple[pd.DataFrame, bool]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise CarnetError(f"There is no file {path}. Check the path.")
    if suffix in (".xls", ".ods", ".pkl", ".pickle", ".json", ".zip", ".h5", ".feather"):
        raise CarnetError(f"{suffix} files are not read. Save {path.name} as CSV, Parquet or xlsx.")
    try:
        if suffix in (".parquet", ".pq"):
            with path.open("rb") as file:
                return pd.read_parquet(file), True
        if suffix in (".xlsx", ".xlsm"):
            return read_workbook(path, sheet, header, notes), True
        if suffix in (".npy", ".npz"):
            return _read_array(path, sheet, notes), True
        return read_text(path, separator, header, encoding, decimal, notes)
    except CarnetError:
        raise
    except _DAMAGE as error:
        cause = re.split(r"\. |\n", str(error))[0].rstrip(".")
        raise CarnetError(
            f"{path} cannot be read: {cause}. Check that it is whole and of the format it is named."
        ) from error


def _read_array(path: Path, name: str | int | None, notes: list[str]) -> pd.DataFrame:
    with path.open("rb") as file:
        array = np.load(file, allow_pickle=False)
        if not isinstance(array, np.ndarray):
            if name is None and len(array.files) != 1 and "data" not in array.files:
                raise CarnetError(f"{path} holds {listed(array.files)}. Choose one with sheet.")
            name = pick(array.files, name or ("data" if "data" in array.files else 1), "array")
            if len(array.files) > 1:
                notes.append(f"Read {name!r} of the arrays {listed(array.files)}.")
            array = array[name]
    return as_table(array[..., 0] if array.shape[2:] == (1,) else array).frame


def _time_columns(frame: pd.DataFrame, choice: Any, channels: Sequence[str]) -> list[Any] | None:
    """The time's columns for `frame_to_panel`, which finds the time in the index by itself."""
    names = [str(label) for label in frame.columns]
    choices = [] if choice is None else np.atleast_1d(choice).tolist()
    if choices == ["none"] and "none" not in names:
        return []
    if choices and choices != [frame.index.name]:
        return [frame.columns[names.index(pick(names, name, "column"))] for name in choices]
    if (found := find_time(frame, set(channels))) is not None:
        return found or None
    # Under any name, a first column of evenly rising years, digit dates or epoch times is the time.
    if len(names) > 1 and len(frame) > 2:
        numbers = pd.Index(pd.to_numeric(frame.iloc[:, 0].astype(object), errors="coerce")).dropna()
        gaps = np.diff(numbers)
        even = len(gaps) > 1 and gaps.all() and np.mean(gaps == np.median(gaps)) > 0.7
        if even and parse_numbers(numbers, names[0]):
            return [frame.columns[0]]
    if len(names) > 3 and all(map(STAMP.match, names[-3:])):
        raise CarnetError(
            "The dates run along the header. Transpose the table: a row for each date."
        )
    return []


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
