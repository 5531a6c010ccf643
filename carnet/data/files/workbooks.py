"""Read a sheet of an xlsx workbook."""

import re
from datetime import date, datetime, time, timedelta
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pandas as pd

from carnet.data.files.limits import check_bytes, is_hollow
from carnet.data.notes import counted, listed
from carnet.data.text.headers import name_columns, pick, read_header
from carnet.data.text.layout import SAMPLE_ROWS
from carnet.errors import CarnetError

# Cells with content; rows with cells that give no position; and formulas with no result.
_FILLED = re.compile(rb"""[<:]c\s(?:[^<>]*\s)??r\s*=\s*["']([A-Za-z]*)(\d+)[^<>]*(?<!/)>""")
_BARE_ROW = re.compile(
    rb"""[<:]row\b(?:[^<>]*\sr\s*=\s*["'](\d+))?[^<>]*>\s*<(?:\w+:)?c\b(?![^<>]*\sr\s*=)"""
)
_UNCOMPUTED = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(
    file: IO[bytes], sheet: str | int | None, header: int | None, notes: list[str]
) -> pd.DataFrame:
    """The cells of `sheet`, or else of the longest sheet that is not hidden."""
    from python_calamine import CalamineError, CalamineWorkbook

    with ZipFile(file) as archive:
        name = _choose_sheet(archive, sheet, notes)
    file.seek(0)
    try:
        with CalamineWorkbook.from_filelike(file) as book:
            found = book.get_sheet_by_name(name, load_merged_cells=False)
            rows = found.to_python(skip_empty_area=False, empty_as_none=True)
    except BaseException as error:  # a panic in Rust is no Exception, and has no class to import
        if not isinstance(error, CalamineError) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(error) from error
    top = [
        ["" if cell is None else str(cell) for cell in _tidy(row)]
        for row in rows[: SAMPLE_ROWS + (header or 0)]
    ]
    labels, start = read_header(top, header, notes)
    body = np.array(rows[start:], object)
    for i in np.flatnonzero((filled := pd.notna(body)).any(axis=0)):
        body[filled[:, i], i] = _tidy(body[filled[:, i], i])
    return name_columns(pd.DataFrame(body, dtype=object), labels, notes).infer_objects()


def _choose_sheet(archive: ZipFile, choice: str | int | None, notes: list[str]) -> str:
    """A sheet's name. Its XML is looked through first, as calamine allocates its whole extent."""
    members = archive.infolist()
    check_bytes(sum(m.file_size for m in members), sum(m.compress_size for m in members))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = {link.get("Id"): link.attrib["Target"].removeprefix("/xl/") for link in links}
    sheets, visible = {}, []
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        fields = {key.rpartition("}")[2]: value for key, value in sheet.items()}
        sheets[fields["name"]] = "xl/" + paths[fields["id"]].removeprefix("xl/")
        visible += [fields["name"]] * (fields.get("state", "visible") == "visible")
    names = (visible or list(sheets)) if choice is None else [pick(list(sheets), choice, "sheet")]
    extents = {name: _extent(archive.read(sheets[name])) for name in names}
    name = max(extents, key=lambda name: len(extents[name][1]))
    if choice is None and len(sheets) > 1:
        notes.append(f"Read {name!r}, the longest visible one of the sheets {listed(sheets)}.")
    columns, rows, filled = extents[name]
    right = max(columns, key=lambda letters: (len(letters), letters), default="A")
    width = sum((ord(letter) - 64) * 26**i for i, letter in enumerate(reversed(right[:9])))
    if is_hollow(max(rows, default=0), width, filled):
        raise CarnetError(
            f"The sheet {name!r} reaches to {right}{max(rows)} with only {counted(filled, 'cell')} "
            "filled, past the limit for so empty a sheet. Delete the cells far from the table."
        )
    if formulas := _UNCOMPUTED.findall(archive.read(sheets[name])):
        notes.append(
            f"Read {counted(len(formulas), 'formula')} with no stored result as missing, first in "
            f"{formulas[0].decode()}. Open the workbook in a spreadsheet program and save it."
        )
    return name


def _extent(xml: bytes) -> tuple[set[str], set[int], int]:
    """The columns and rows in which a sheet has content, and the number of such cells."""
    columns, rows = set(), set()
    for cell in _FILLED.finditer(xml):
        columns.add(cell[1])
        rows.add(cell[2])
    numbers = {*map(int, rows), *(int(row or n) for n, row in enumerate(_BARE_ROW.findall(xml), 1))}
    filled = xml.count(b"</c>") + xml.count(b":c>")
    return {letters.decode().upper() for letters in columns}, numbers, filled


def _tidy(cells: Any) -> list[Any]:
    """A row or column with one type for dates, whole numbers as int, and hours as text."""
    timed = time in set(map(type, cells))

    def tidy(cell: Any) -> Any:
        if type(cell) is float:
            return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
        if type(cell) is timedelta:
            minutes, seconds = divmod(round(cell.total_seconds()), 60)
            return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        if type(cell) is date:  # a sheet stores 24:00 as 1, which is also its first date
            return "24:00" if timed and cell == date(1900, 1, 1) else datetime.combine(cell, time())
        return None if cell == "" else cell

    return list(map(tidy, cells))
