"""Read the cells of a delimited text file into a frame with named columns."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from carnet.data.files.limits import MAX_LINE, check_columns, is_hollow
from carnet.data.notes import counted
from carnet.data.text.headers import name_columns, read_header
from carnet.data.text.layout import SAMPLE_ROWS, find_separator, kind_of, plain_columns, split
from carnet.errors import CarnetError

_LINE = re.compile(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+")
_SERIES_ID = re.compile(r"unique.?id", re.IGNORECASE)
_SAMPLE_CHARACTERS = 2_000_000
_COMPARED = 24  # lines that a last line is compared with


@dataclass(frozen=True)
class Dialect:
    """What the user says of how a file is written. None is to be found from the file."""

    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str | None = None
    ids: tuple[str, ...] = ()  # columns that stay text, as 007 is not 7

    def __post_init__(self) -> None:
        separator, header = self.separator, self.header
        if separator is not None and not re.fullmatch(r'[^"\0\r\n\x80-\U0010ffff]', separator):
            raise CarnetError(
                f"separator must be one character, 'tab' or 'space', not {separator!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise CarnetError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if header is not None and (not isinstance(header, int) or header < 0):
            raise CarnetError(f"header must be a line's number, or 0 for none, not {header!r}.")


def read_text(raw: bytes, dialect: Dialect, notes: list[str]) -> tuple[pd.DataFrame, bool]:
    """The cells as text or plain numbers, and whether 1.234 can be taken as a fraction."""
    import ftfy

    text = raw.decode(dialect.encoding) if dialect.encoding else ftfy.guess_bytes(raw)[0]
    text, header = text.removeprefix("\ufeff"), dialect.header
    _check_lines(text)
    lines = []
    for match in islice(_LINE.finditer(text), SAMPLE_ROWS + (header or 0)):
        lines.append(match[0])
        if match.end() > _SAMPLE_CHARACTERS and len(lines) > 20 + (header or 0):
            break
    separator = dialect.separator or find_separator(lines)
    reader: Any = split(lines, separator)
    rows, ends = [], [0]
    for row in reader:
        check_columns(len(row))
        rows.append(row)
        ends.append(reader.line_num)
    names, start = read_header(rows, header, notes)
    if start == len(rows) and len(text) == sum(map(len, lines)):
        return name_columns(pd.DataFrame(), names, notes), True
    if not text.endswith(("\n", "\r")):
        text = _without_cut_cell(text, separator, len(rows[start]), notes)
    above = "".join(lines[: ends[start]])
    body = pa.py_buffer(text.encode())[len(above.encode()) :]
    cells, plain = None, []
    if separator != " " and f'{separator} "' not in lines[ends[start]]:
        # Where the first rows settle how numbers are written, Arrow can convert them as it reads.
        plain = plain_columns(rows[start : start + 20], separator) if dialect.decimal != "," else []
        ids = {i for i, name in enumerate(names) if name in dialect.ids or _SERIES_ID.match(name)}
        plain = [i for i in plain if i not in ids]
        width = len(rows[start])
        cells = _parse_even(body, separator, width, plain)
        if plain and (cells is None or cells[0].hasnans):
            cells = _parse_even(body, separator, width, [])
    if cells is None:
        cells = _parse_ragged(text[len(above) :], separator, notes)
    return name_columns(cells, names, notes), bool(plain) or separator not in ";\t|"


def _check_lines(text: str) -> None:
    start = 0
    while (stop := start + MAX_LINE) < len(text):
        end = text.rfind("\n", start, stop + 1)
        if end < 0 and (end := text.rfind("\r", start, stop + 1)) < 0:
            raise CarnetError(
                f"A line is longer than the limit of {MAX_LINE:,} characters. "
                "Give a table with a line for each time."
            )
        start = end + 1


def _without_cut_cell(text: str, separator: str, width: int, notes: list[str]) -> str:
    """`text`, which has no last line break, without its last cell if it ends inside that cell."""
    lines = text[-_SAMPLE_CHARACTERS:].splitlines()[1:][-_COMPARED - 1 :]
    rows = [next(split([line], separator), []) for line in lines]
    above = [row for row in rows[:-1] if len(row) == width]
    if len(above) < 5 or not 0 < len(last := rows[-1]) <= width:
        return text
    cell, column = last[-1], [row[len(last) - 1] for row in above if row[len(last) - 1]]
    if len(last) < width:  # a footer is short too, but does not begin as the rows do
        cut = last[0][:1] == above[-1][0][:1] or last[0][:1].isdigit()
    else:
        cut = lines[-1].count('"') % 2 == 1 or _is_stump(cell, column)
    if not cut:
        return text
    notes.append(f"The file seems cut off in its last line, so {cell!r} there was left out.")
    whole = io.StringIO()
    if len(last) > 1 and not (column and kind_of(column[-1]) == "date"):
        blank = "NA" if separator == " " else ""
        csv.writer(whole, delimiter=separator).writerow(
            last[:-1] + [blank] * (width - len(last) + 1)
        )
    return text[: -len(lines[-1])] + whole.getvalue()


def _is_stump(cell: str, column: list[str]) -> bool:
    """Whether `cell` is shorter than all of `column`, and as a number far smaller than its last."""
    if not column or not 0 < len(cell) < min(map(len, column)):
        return False
    if kind_of(column[-1]) != "number":
        return kind_of(column[-1]) == "date" and len(set(map(len, column))) == 1
    numbers = pd.Series([cell, *column[-5:]]).str.replace(",", ".")
    size, *sizes = pd.to_numeric(numbers, errors="coerce").abs()
    return size < min(sizes) / 2 and (size > 0 or min(sizes) < 1)  # no 120 begins with 0


def _parse_even(
    body: pa.Buffer, separator: str, width: int, plain: list[int]
) -> pd.DataFrame | None:
    """The cells, if every line has `width` of them and the columns `plain` hold only numbers."""
    names = list(map(str, range(width)))
    types = dict.fromkeys(names, pa.string()) | {names[i]: pa.float64() for i in plain}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 23),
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
    width = max(map(len, rows))
    if is_hollow(len(rows), width, sum(map(len, rows))):
        raise CarnetError(
            f"One line has {width:,} cells, far more than the others. Correct or delete it."
        )
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    if short := [row for row in rows if 1 < len(row) < usual and any(row)]:
        notes.append(
            f"Took the last cells of {counted(len(short), 'short line')} as missing, "
            f"first {separator.join(short[0])[:40]!r}."
        )
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows], dtype=object)
    return cells.where(cells != "").astype("string[pyarrow]")
