"""Write a result frame so that its names stay text in a spreadsheet."""

import math
import os
import re
from datetime import date
from numbers import Real
from pathlib import Path
from typing import IO, Any, cast

import pandas as pd

from carnet.errors import CarnetError

_FORMATS = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
# Where a formula could begin: also after ";" or a tab, at which some spreadsheets split a line.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\n]))(?=[\s\"]*[=+\-@])")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_format(path: str | os.PathLike[str]) -> str:
    """The ending of `path` that chooses its format, if it is one that can be written."""
    for ending in _FORMATS:
        if str(path).lower().endswith(ending):
            return ending
    raise CarnetError(f"{path} has no known format. End its name in {', '.join(_FORMATS)}.")


def check_size(path: str | os.PathLike[str], rows: int, columns: int) -> None:
    """Refuse a result of this size if `path` names a workbook, and a sheet could not hold it."""
    if check_format(path) == ".xlsx" and (rows >= _SHEET_ROWS or columns > _SHEET_COLUMNS):
        raise CarnetError(
            f"The result has {rows:,} rows of {columns:,} columns, and a sheet holds at most "
            f"{_SHEET_ROWS - 1:,} rows of {_SHEET_COLUMNS:,}. Write CSV or Parquet."
        )


def write_frame(frame: pd.DataFrame, target: str | os.PathLike[str] | IO[str]) -> None:
    """Write `frame` to a path, in the format its ending names, or as CSV to a text stream.

    The index becomes the first column, unless it has no name and only numbers the rows.
    """
    ending = check_format(target) if isinstance(target, str | os.PathLike) else ".csv"
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        name = frame.index.name or ("step" if frame.index.dtype.kind == "i" else "time")
        while name in frame.columns:
            name = f"{name}_"
        frame = frame.rename_axis(name).reset_index()
    frame = frame.rename(columns=str)
    if ending == ".parquet":  # pyarrow cannot open every name that Python can
        Path(cast(str, target)).write_bytes(frame.to_parquet(index=False))
    elif ending == ".xlsx":
        _write_workbook(frame, target)
    else:
        for name in frame.columns[[dtype.kind in "OU" for dtype in frame.dtypes]]:
            frame[name] = frame[name].astype("category").map(_as_text, na_action="ignore")
        frame.rename(columns=_as_text).to_csv(
            target,
            sep="\t" if ending.startswith(".tsv") else ",",
            index=False,
            lineterminator="\n",
            compression="gzip" if ending.endswith(".gz") else None,
        )


def _as_text(cell: Any) -> Any:
    """A spreadsheet shows a cell that begins with an apostrophe, and does not evaluate it."""
    if not isinstance(cell, str):
        return cell
    return _FORMULA.sub("'", cell).replace("\r", " ")


def _write_workbook(frame: pd.DataFrame, target: Any) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    check_size(target, *frame.shape)
    book = Workbook(write_only=True)
    sheet = book.create_sheet("forecast")

    def to_cell(value: Any) -> Any:
        if pd.isna(value):
            return None
        if isinstance(value, date):  # a sheet's dates have no zone, and begin in 1900
            if value.year >= 1900 and not getattr(value, "tzinfo", None):
                return value
        elif isinstance(value, Real) and math.isfinite(value):
            return value
        cell = WriteOnlyCell(sheet, _CONTROL.sub(" ", str(value)))
        cell.data_type = "s"
        return cell

    for row in (frame.columns, *frame.itertuples(index=False, name=None)):
        sheet.append([to_cell(value) for value in row])
    book.save(target)
