"""Read the cells of a delimited text file or a workbook into a frame with named columns."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from carnet.data.notes import counted, listed
from carnet.data.text.layout import SAMPLE_ROWS, find_header, find_separator, plain_columns, split
from carnet.errors import CarnetError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LINE = re.compile(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+")
_SERIES_ID = re.compile(r"unique.?id", re.IGNORECASE)  # stays text, as 007 is not 7
_SAMPLE_CHARACTERS = 2_000_000


def read_text(
    path: Path,
    separator: str | None,
    header: int | None,
    encoding: str | None,
    decimal: str | None,
    notes: list[str],
) -> tuple[pd.DataFrame, bool]:
    """The file's cells as text or plain numbers, and whether 1.234 can be taken as a fraction."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        raw = file.read()
    allowed = [encoding] if encoding else _ENCODINGS
    # Tables of numbers and symbols look like noise to the default threshold.
    decoded = charset_normalizer.from_bytes(raw, cp_isolation=allowed, threshold=np.inf).best()
    if decoded is None:
        raise CarnetError(f"The file is not text in {listed(allowed)}. Set encoding to its own.")
    text = str(decoded)
    lines = []
    for match in islice(_LINE.finditer(text), SAMPLE_ROWS + (header or 0)):
        lines.append(match[0])
        if match.end() > _SAMPLE_CHARACTERS and len(lines) > 20 + (header or 0):
            break
    separator = separator or find_separator(lines)
    reader: Any = split(lines, separator)
    rows, ends = [], [0]
    for row in reader:
        rows.append(row)
        ends.append(reader.line_num)
    names, start = _header(rows, header, notes)
    above = "".join(lines[: ends[start]])
    body = pa.py_buffer(text.encode())[len(above.encode()) :]
    cells, plain = None, []
    if separator != " " and f'{separator} "' not in lines[ends[start]]:
        # Where the first rows settle how numbers are written, Arrow can convert them as it reads.
        plain = plain_columns(rows[start : start + 20], separator) if decimal != "," else []
        plain = [i for i in plain if not _SERIES_ID.fullmatch("".join(names[i : i + 1]))]
        width = len(rows[start])
        cells = _parse_even(body, separator, width, plain)
        if plain and (cells is None or cells[0].hasnans):
            cells = _parse_even(body, separator, width, [])
    if cells is None:
        cells = _parse_ragged(text[len(above) :], separator, notes)
    return _named(cells, names, notes), bool(plain) or separator not in ";\t|"


def _parse_even(
    body: pa.Buffer, separator: str, width: int, plain: list[int]
) -> pd.DataFrame | None:
    """The cells, if every line has `width` of them and the columns `plain` hold only numbers."""
    names = list(map(str, range(width)))
    types = dict.fromkeys(names, pa.string()) | {names[i]: pa.float64() for i in plain}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=width > 1),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    cells = table.to_pandas(types_mapper={pa.string(): pd.ArrowDtype(pa.string())}.get)
    cells.columns = range(width)
    return cells


def _parse_ragged(body: str, separator: str, notes: list[str]) -> pd.DataFrame:
    try:
        rows = list(filter(None, split(io.StringIO(body, newline=""), separator, strict=True)))
    except csv.Error as error:
        raise CarnetError(f"A quotation mark is out of place ({error}). Correct it.") from None
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    if short := [row for row in rows if 1 < len(row) < usual and any(row)]:
        notes.append(
            f"Took the last cells of {counted(len(short), 'short line')} as missing, "
            f"first {separator.join(short[0])[:40]!r}."
        )
    width = max(map(len, rows))
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows], dtype=object)
    return cells.where(cells != "").astype("string[pyarrow]")


def read_workbook(
    path: Path, sheet: str | int | None, header: int | None, notes: list[str]
) -> pd.DataFrame:
    """The cells of `sheet`, or of the longest one."""
    with pd.ExcelFile(path, engine="openpyxl") as book:
        names = book.sheet_names
        sheets = {
            name: pd.read_excel(
                book, name, header=None, dtype=object, keep_default_na=False, na_values=[""]
            )
            for name in (names if sheet is None else [pick(names, sheet, "sheet")])
        }
    name = max(sheets, key=lambda name: len(sheets[name]))
    if len(sheets) > 1:
        notes.append(f"Read {name!r}, the longest of the sheets {listed(names)}.")
    top = sheets[name].head(SAMPLE_ROWS + (header or 0))
    rows = [["" if pd.isna(cell) else str(cell) for cell in row] for row in top.to_numpy()]
    labels, start = _header(rows, header, notes)
    return _named(sheets[name].iloc[start:], labels, notes)


def pick(names: Sequence[str], choice: str | int, what: str) -> str:
    """The one of `names` that `choice` names, or numbers from 1."""
    if str(choice) in names:
        return str(choice)
    if str(choice).isdecimal() and 1 <= int(choice) <= len(names):
        return names[int(choice) - 1]
    raise CarnetError(f"There is no {what} {choice!r}. Choose among {listed(names)}.")


def _header(rows: list[list[str]], line: int | None, notes: list[str]) -> tuple[list[str], int]:
    """The names in the header, and the position of the first row of data."""
    if not any(map(any, rows)):
        raise CarnetError("The file is empty. Give one with rows of numbers.")
    if line is None:
        at, start = find_header(rows)
    else:
        at = line - 1 if line else None
        start = next((i for i in range(line, len(rows)) if any(rows[i])), -1)
        if start < 0:
            raise CarnetError(f"The file has no rows below line {line}. Set header to less.")
    if skipped := [row for i, row in enumerate(rows[:start]) if i != at and any(row)]:
        first = " ".join(skipped[0]).strip()[:40]
        notes.append(f"Skipped {counted(len(skipped), 'line')} above the data, first {first!r}.")
    if at is None:
        notes.append("The file has no header, so its columns are numbered from 0.")
        return [], start
    if not any(re.search(r"[^\d\s.]", cell) for cell in rows[at]):
        notes.append(f"Took the numbers on line {at + 1} as the names of the columns.")
    return [cell.strip() for cell in rows[at]], start


def _named(cells: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """`cells` under `names`, without empty rows, or columns with neither a name nor a value."""
    width = max(len(names), cells.shape[1])
    if width > cells.shape[1]:
        cells = cells.reindex(columns=range(width))
    given = names + [""] * (width - len(names))
    keep = []
    for i, name in enumerate(given):
        if re.search(r"[^\s,;]", name):
            keep.append(i)
            continue
        text = cells[i].astype("string").str.strip(" \t,;").fillna("")
        if names and i >= len(names) and (beyond := text.str.fullmatch(r"-?[\d.,]+")).any():
            line = cells[beyond.to_numpy(bool)].iloc[0].dropna().tolist()
            raise CarnetError(
                f"The row {listed(line)} has more cells than the header's {len(names)}. "
                "Quote the values that contain the separator, or set separator and header."
            )
        if count := (text != "").sum():
            if names and 10 * count < len(text):
                notes.append(
                    f"Left out {counted(count, 'cell')} in column {i + 1}, which has no name."
                )
            else:
                keep.append(i)
    labels = [(given[i] or f"Unnamed: {i}") if names else str(n) for n, i in enumerate(keep)]
    cells = cells.iloc[:, keep] if len(keep) < width else cells
    cells.columns = _distinct(labels, notes)
    if keep and cells.iloc[:, 0].hasnans:
        filled = cells.notna().any(axis=1).to_numpy()
        inner = int((~np.trim_zeros(filled)).sum())
        if len(keep) == 1:  # an empty line is the only way to leave this column's cell empty
            filled = np.logical_or.accumulate(filled[::-1])[::-1]
        elif inner:
            notes.append(f"Skipped {counted(inner, 'empty row')}.")
        cells = cells[filled]
    cells.index = pd.RangeIndex(len(cells))
    return cells


def _distinct(labels: list[str], notes: list[str]) -> list[str]:
    taken, seen, distinct = set(labels), set(), []
    for label in labels:
        name, copy = label, 0
        while name in seen or (copy and name in taken):
            copy += 1
            name = f"{label}.{copy}"
        if copy:
            notes.append(f"Named a further column {label!r} {name!r}.")
        seen.add(name)
        distinct.append(name)
    return distinct
