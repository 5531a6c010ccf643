import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import Columns, read_series, read_table, to_panel
from carnet.errors import CarnetError

rng = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {"Température": rng.normal(3, 9, 60).round(2), "load": rng.integers(500, 3000, 60) * 1.0},
    pd.date_range("2024-01-05", periods=60, freq="6h", name="date"),
)
CSV = CLEAN.to_csv(lineterminator="\n")
HEADER, *LINES = CSV.splitlines()
BARE = CLEAN.to_csv(index=False, lineterminator="\n")


def lines(*parts):
    return "\n".join(parts) + "\n"


def spelled(spell, **options):
    return CLEAN.map(spell).to_csv(**options)


def with_time(**columns):
    return pd.concat([pd.DataFrame(columns), CLEAN.reset_index(drop=True)], axis=1).to_csv(
        index=False
    )


SAME = {
    "transposed": CLEAN.T.to_csv(),
    "tabs": CLEAN.to_csv(sep="\t"),
    "pipes": CLEAN.to_csv(sep="|"),
    "spaces": CLEAN.to_csv(sep=" ", date_format="%Y-%m-%dT%H:%M").replace(" ", "   "),
    "padded": CSV.replace(",", " , "),
    "quoted": CLEAN.to_csv(quoting=1),
    "decimal commas": CLEAN.to_csv(sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(decimal=","),
    "thousands": spelled("{:,.2f}".format),
    "thousands by points": spelled(
        lambda x: f"{x:,g}".translate(str.maketrans(",.", ".,")), sep=";"
    ),
    "thousands by spaces": spelled(lambda x: f"{x:,g}".replace(",", "\u202f")),
    "accounts": spelled(lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}"),
    "units": spelled("{} °C".format),
    "percent": spelled("{}%".format),
    "full-width digits": spelled(lambda x: str(x).replace("1", "１").replace("-", "－")),
    "true minus": spelled(lambda x: str(x).replace("-", "−")),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "cp1252": CSV.encode("cp1252"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "titles": "Load report\nExported,2024-05-01\n\n" + CSV,
    "row of units": lines(HEADER, "UTC,°C,kW", *LINES),
    "footer": CSV + "Total,123.5,99000\n\nSource: the meter\n",
    "remark with commas": CSV + "Note: a, b, c, page 1\n",
    "cell at the side": lines(HEADER + ",", LINES[0] + ",5", *LINES[1:]),
    "header again": lines(HEADER, *LINES[:30], HEADER, *LINES[30:]),
    "empty rows": lines("", HEADER, "", *LINES[:9], ",,", "", *LINES[9:], ",,"),
    "empty columns": lines(*(f",{line},," for line in CSV.splitlines())),
    "trailing separators": lines(HEADER, *(f"{line}," for line in LINES)),
    "text column": CLEAN.assign(remark='said "no",\nthen left').to_csv(),
    "row numbers": CLEAN.reset_index().to_csv(),
    "newest first": CLEAN[::-1].to_csv(),
    "date and time": with_time(
        Date=CLEAN.index.strftime("%d/%m/%Y"), Time=CLEAN.index.strftime("%H.%M.%S")
    ),
    "parts": with_time(**{p: getattr(CLEAN.index, p) for p in ("year", "month", "day", "hour")}),
    "day numbers": with_time(date=45296 + np.arange(60) / 4),
    **{
        layout: CLEAN.to_csv(date_format=layout)
        for layout in [
            *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%Y/%m/%d %H:%M"),
            *(
                "%d-%b-%y %H:%M",
                "%a, %B %d, %Y %H:%M",
                "%y-%m-%d %H:%M",
                "%Y%m%dT%H%M%S",
                "%Y%m%d%H%M",
            ),
        ]
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_a_file_saved_another_way_gives_the_same_result(read, variant):
    frame = read(SAME[variant])
    assert list(frame) == list(CLEAN)
    assert list(frame.index) == list(CLEAN.index)
    assert_array_equal(frame, CLEAN)


UNSTAMPED = {
    "plain": BARE,
    "no header": BARE.split("\n", 1)[1],
    "numbered columns": pd.DataFrame(CLEAN.to_numpy()).to_csv(index=False),
    "numbered rows and columns": pd.DataFrame(CLEAN.to_numpy()).to_csv(),
    "sensor numbers": BARE.replace("Température,load", "773869,767541"),
    "counter": with_time(Sample=range(1, 61)),
    "title": "Report\n\n" + BARE,
    "labelled total": with_time(site=["x"] * 60) + "Total,1,2\n",
    "bare total": BARE + "{:.2f},{}\n".format(*CLEAN.sum()),
    "row of dashes": BARE.replace("\n", "\n-,-\n", 1),
    "remark": BARE + "Source: the meter\n",
}


@pytest.mark.parametrize("variant", UNSTAMPED)
def test_files_with_no_timestamps(read, variant):
    frame = read(UNSTAMPED[variant])
    assert frame.index.tolist() == list(range(60))
    assert_array_equal(frame, CLEAN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n1,5\n2\n2,25\n", [[1.5], [2], [2.25]]),
        ("a\n１．５\n2\n3\n", [[1.5], [2], [3]]),
        ("a,b\n1,5\n2,7\n", [[1, 5], [2, 7]]),
        ("a,b\nNA,NA\n1,2\nNA,NA\n3,\n", [[np.nan] * 2, [1, 2], [np.nan] * 2, [3, np.nan]]),
        ("a\n1\n\n3\n", [[1], [np.nan], [3]]),
        ("a,b\n1,2\n3\n5,6\n", [[1, 2], [3, np.nan], [5, 6]]),
        ("a,b\n1,oops\n3,4\n5,6\n", [[1, np.nan], [3, 4], [5, 6]]),
        ("a;b\n1.234;0.5\n2.345;1\n", [[1.234, 0.5], [2.345, 1]]),
        ("a;b\n1.234;0,5\n2.345;1\n", [[1234, 0.5], [2345, 1]]),
        ('a,b\n"1,234",1\n987,2\n', [[1234, 1], [987, 2]]),
    ],
)
def test_small_tables(read, text, expected):
    assert_array_equal(read(text), expected)


@pytest.mark.parametrize(
    ("name", "cells", "stamps"),
    [
        ("Jahr", [1998, 1999, 2000], ["1998", "1999", "2000"]),
        ("month", ["Nov-19", "Dec-19", "Jan-20"], ["2019-11", "2019-12", "2020-01"]),
        ("month", ["2019-11", "2019-12", "2020-01"], ["2019-11", "2019-12", "2020-01"]),
        ("month", [201911, 201912, 202001], ["2019-11", "2019-12", "2020-01"]),
        ("Year,Month", ["2019,December", "2020,January"], ["2019-12", "2020-01"]),
        ("quarter", ["2019Q4", "2020 Q1", "Q2 2020"], ["2019-10", "2020-01", "2020-04"]),
        ("week", ["2020-W52", "2020-W53", "2021-W01"], ["2020-12-21", "2020-12-28", "2021-01-04"]),
        ("ts", [1700006400, 1700092800], ["2023-11-15T00:00Z", "2023-11-16T00:00Z"]),
        ("t", ["2020-01-01 23:00", "2020-01-01 24:00"], ["2020-01-01 23:00", "2020-01-02 00:00"]),
    ],
)
def test_other_ways_to_write_time(read, name, cells, stamps):
    frame = read(lines(f"{name},a", *(f"{cell},1.5" for cell in cells)))
    assert list(frame.index) == list(map(pd.Timestamp, stamps))


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%m/%d/%Y"])
def test_the_regular_grid_settles_the_order_of_day_and_month(read, layout):
    months = pd.DataFrame({"a": 1.5}, pd.date_range("2020", periods=30, freq="MS"))
    assert list(read(months.to_csv(date_format=layout)).index) == list(months.index)
    one_year = months[:12].to_csv(date_format=layout)
    with pytest.raises(CarnetError, match="dayfirst"):
        read(one_year)
    assert list(read(one_year, dayfirst=layout[1] == "d").index) == list(months.index[:12])


def test_options_override_guesses(read):
    assert read("a;b\n1.234;1\n2.345;2\n", decimal=",")["a"].tolist() == [1234, 2345]
    assert read("a;b\n1.234;1\n2.345;2\n", decimal=".")["a"].tolist() == [1.234, 2.345]
    assert read("1,5\n2,5\n", separator=";").to_numpy().tolist() == [[1.5], [2.5]]
    assert list(read("7,3\n1,2\n3,4\n", header=1)) == ["7", "3"]
    assert len(read("0,1\n1,2\n3,4\n", header=0)) == 3
    assert "мощность" in read("мощность,b\n1,2\n3,4\n".encode("cp1251"), encoding="cp1251")
    assert read("a\n-1.0\nx\nx\nx\n2\n", missing=[-1, "x"])["a"].count() == 1
    two = CLEAN.assign(end=CLEAN.index + pd.Timedelta("6h")).to_csv()
    assert read(two, time_column="end").index[0] == CLEAN.index[1]
    assert read(two, time_column=["none"]).index[0] == 0
    assert str(read(CSV, timezone="Asia/Tokyo").index[0]) == "2024-01-05 00:00:00+09:00"


@pytest.mark.parametrize(
    ("header", "ids", "names"),
    [
        ("unique_id,ds,y", ["007", "8"], ["007", "8"]),
        ("Unique ID,DS,Y", ["NA", " EU "], ["NA", "EU"]),
        ("store,day,sales", ["north", "south"], ["north", "south"]),
    ],
)
def test_long_files(read, header, ids, names):
    rows = (f"{id_},2024-01-0{day},{day}.{i}" for day in (1, 2, 3) for i, id_ in enumerate(ids))
    frame = read(lines(header, *rows))
    assert frame.to_dict("list") == {names[0]: [1, 2, 3], names[1]: [1.1, 2.1, 3.1]}


def test_repeated_names_are_told_apart(read):
    assert list(read("a,a,a.1\n1,2,3\n4,5,6\n")) == ["a", "a.2", "a.1"]


def test_a_panel_keeps_markers_and_a_models_empty_channels(read, tmp_path):
    assert_array_equal(read("a,b\n1,\n-9999,\n"), [[1], [np.nan]])
    panel = to_panel(read_table(tmp_path / "data.csv"), Columns.of(value_column=["b", "a"]))
    assert_array_equal(panel.dense(), [[np.nan, 1], [np.nan, -9999]])


def test_other_formats(read, tmp_path):
    CLEAN.to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", CLEAN.to_numpy())
    np.savez(tmp_path / "a.npz", data=CLEAN.to_numpy(), other=np.ones(3))
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"about": [1, 2.5]}).to_excel(book, sheet_name="cover", index=False)
        CLEAN.to_excel(book, sheet_name="data", startrow=3, startcol=1)
    for name in ("a.parquet", "a.npy", "a.npz", "a.xlsx"):
        assert_array_equal(read_series(tmp_path / name), CLEAN)
    assert list(read_series(tmp_path / "a.xlsx").index) == list(CLEAN.index)
    assert list(read_series(tmp_path / "a.xlsx", sheet="cover")) == ["about"]
    assert_array_equal(read(gzip.compress(CSV.encode()), "a.csv.gz"), CLEAN)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2], [3, 4]], object))
    with pytest.raises(CarnetError, match="pickle"):
        read_series(tmp_path / "a.npy")


REFUSED = [
    ("", {}, "empty"),
    (HEADER, {}, "is empty"),
    ("time,101,102\n", {}, r"shape \(0, 3\)"),
    (lines(HEADER, "no,such,rows"), {}, "no table"),
    ("a;b\n1.234;1\n2.345;2\n", {}, "'1.234' in 'a'"),
    ('a,b\n"1,234",1\n"2,345",2\n', {}, "'1,234' in 'a'"),
    ("a;b\n1.5;1\n2.5;2\n", {"decimal": ","}, "'1.5'"),
    (lines(HEADER, *LINES[:9], LINES[9].replace(".", ","), *LINES[10:]), {}, "more cells"),
    (lines(HEADER, *LINES[:9], LINES[9].replace(",", ',"', 1), *LINES[10:]), {}, "quotation"),
    (lines("a", *["900", "800", "1.2k"] * 5), {}, "'1.2k'"),
    (CSV.replace("2024-01-07", "2024-13-07"), {}, "'2024-13-07"),
    (CSV.replace("06:00:00", "06:00:00Z"), {}, "UTC offset"),
    ("date,a\n5 févr. 2024,1\n6 févr. 2024,2\n", {}, "'5 févr. 2024'"),
    (CSV.replace("2024", "0000", 1), {"timezone": "Europe/Berlin"}, "the year 0"),
    (CSV, {"time_column": "when"}, "no column 'when'"),
    (CSV, {"separator": "::"}, "one character"),
    (CSV, {"encoding": "latin-99"}, "latin-99"),
    (CSV, {"header": 99}, "line 99"),
    (CSV, {"name": "a.xlsx"}, "cannot be read"),
    (CSV, {"name": "a.parquet"}, "cannot be read"),
    (gzip.compress(CSV.encode())[:-30], {"name": "a.csv.gz"}, "cannot be read"),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_cannot_be_read_safely_is_refused(read, content, options, message):
    with pytest.raises(CarnetError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("first", "last"), [(1949, 1960), (1960, 1975), (1995, 2010), (1920, 1939)]
)
@pytest.mark.parametrize("layout", ["%b-%y", "%d %b %y"])
def test_two_digit_years_are_continuous_and_past(read, first, last, layout):
    months = pd.date_range(f"{first}-01", f"{last}-12", freq="MS", name="date")
    frame = read(pd.DataFrame({"a": 1.5}, months).to_csv(date_format=layout))
    assert list(frame.index) == list(months)
    assert f"Read two-digit years as {first} to {last}." in frame.attrs["notes"]


def test_a_lone_row_of_whole_numbers_is_no_header(read):
    assert read("3,1\n").to_numpy().tolist() == [[3, 1]]


def test_an_unnamed_time_column_is_called_time(read):
    assert read(CLEAN.rename_axis(None).to_csv()).index.name == "time"
