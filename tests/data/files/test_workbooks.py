import io
import re
import zipfile
from datetime import time, timedelta

import openpyxl
import pandas as pd
import pytest

from carnet.errors import CarnetError

DAYS = pd.date_range("2024-01-01", periods=30)


def workbook(rows=None):
    book = openpyxl.Workbook()
    for row in rows or [("date", "a"), *((day, day.day + 0.5) for day in DAYS)]:
        book.active.append(row)
    return book


def saved(book, member="", edit=None):
    """The bytes of `book`, with one of the files inside it edited."""
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, edit(source.read(name)) if name == member else source.read(name))
    return edited.getvalue()


@pytest.mark.parametrize("layout", ["h:mm", "[h]:mm"])
def test_the_hour_24(read, layout):
    book = workbook([("date", "time", "a"), *((d, h / 24, h) for d in DAYS for h in range(1, 25))])
    for (cell,) in book.active.iter_rows(min_row=2, min_col=2, max_col=2):
        cell.number_format = layout
    frame = read(saved(book), "a.xlsx")
    assert list(frame.index) == list(pd.date_range("2024-01-01 01:00", periods=720, freq="h"))
    assert frame["a"].tolist() == [*range(1, 25)] * 30


def test_times_of_day_across_a_sheet(read):
    header = ("date", *map(time, range(1, 24)), timedelta(days=1))
    frame = read(saved(workbook([header, *((day, *range(1, 25)) for day in DAYS)])), "a.xlsx")
    assert list(frame.index) == list(pd.date_range("2024-01-01 01:00", periods=720, freq="h"))


def test_a_visible_sheet_wins_over_a_longer_hidden_one(read):
    book = workbook()
    hidden = book.create_sheet("lists", 0)
    for row in [("b",), *((n / 7,) for n in range(99))]:
        hidden.append(row)
    book.active, hidden.sheet_state = 1, "hidden"
    assert list(read(saved(book), "a.xlsx")) == ["a"]
    assert list(read(saved(book), "a.xlsx", sheet="lists")) == ["b"]


def test_formulas_with_no_stored_result_are_reported(read):
    book = workbook()
    book.active["B9"], book.active["B10"] = "=B8*2", "=B9*2"
    frame = read(saved(book), "a.xlsx")
    assert frame["a"].count() == 28
    assert "2 formulas with no stored result as missing, first in B9" in frame.attrs["notes"][0]


def test_odd_styles_do_not_matter(read):
    content = saved(
        workbook(), "xl/styles.xml", lambda xml: xml.replace(b"</fills>", b"<fill/></fills>")
    )
    assert read(content, "a.xlsx").shape == (30, 1)


def test_a_cut_sheet_is_refused(read):
    content = saved(workbook(), "xl/worksheets/sheet1.xml", lambda xml: xml[: xml.index(b'A20"')])
    with pytest.raises(CarnetError, match="cannot be read"):
        read(content, "a.xlsx")


def test_a_far_cell_is_refused_and_far_formatting_is_not(read):
    book = workbook()
    book.active["XFD1048576"].number_format = "0.00"
    assert read(saved(book), "a.xlsx").shape == (30, 1)
    book.active["XFD1048576"] = 1
    with pytest.raises(CarnetError, match="XFD1048576"):
        read(saved(book), "a.xlsx")


def test_cells_that_give_no_position(read):
    def bare(xml):
        return re.sub(rb'<c r="[AB]\d+"', b"<c", xml)

    book = workbook()
    book.create_sheet("cover", 0).append(["About", 1])
    assert read(saved(book, "xl/worksheets/sheet2.xml", bare), "a.xlsx").shape == (30, 1)
    book["Sheet"]["XFD1"] = book["Sheet"]["A1048576"] = 1
    with pytest.raises(CarnetError, match="XFD1048576"):
        read(saved(book, "xl/worksheets/sheet2.xml", bare), "a.xlsx")
