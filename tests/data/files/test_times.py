"""The ways in which files write their time."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.errors import CarnetError

HOURS = pd.date_range("2024-05-13", periods=72, freq="h")
NEXT = HOURS + pd.Timedelta("1h")
START, END = HOURS.strftime("%H:%M"), NEXT.strftime("%H:%M")
DATE = HOURS.strftime("%Y-%m-%d")
WEEKS = pd.date_range("2020-06-01", periods=90, freq="W-MON")
ISO = WEEKS.isocalendar().reset_index(drop=True)
QUARTERS = pd.date_range("2015-04", periods=30, freq="QS")
MONTHS = pd.date_range("2015-04", periods=30, freq="MS")
DAYS = pd.date_range("2023-12-01", periods=60)
YEARS = pd.date_range("2001", periods=11, freq="YS")
QUARTER_HOURS = pd.date_range("2024-05-13", periods=200, freq="15min")
BY_HOUR = {"date": QUARTER_HOURS.date, "Delivery Hour": QUARTER_HOURS.hour + 1}
NEW_YEARS = pd.date_range("2018-06-04", periods=140, freq="W-MON")
SERIALS = (45425 + np.arange(72) / 24).round(5)

WRITTEN = {
    "range": ({"period": HOURS.astype(str) + " to " + NEXT.astype(str)}, HOURS),
    "range under any name": ({"x": DATE + " " + START + " - " + END}, HOURS),
    "range with no spaces": ({"x": DATE + " " + START + "-" + END}, HOURS),
    "range beside a date": ({"day": DATE, "slot": START + " - " + END}, HOURS),
    "range of hours": ({"day": DATE, "Hours": START.str[:2] + " - " + END.str[:2]}, HOURS),
    "range in UTC": ({"x": DATE + " " + START + " - " + END + " (UTC)"}, HOURS.tz_localize("UTC")),
    "range of days": ({"x": WEEKS.to_period("W").astype(str)}, WEEKS),
    "a date beside the time": ({"Date": DATE, "time": HOURS}, HOURS),
    "hour ending": ({"day": DATE, "Hour Ending": HOURS.hour + 1}, NEXT),
    "half-hour periods": (
        {"date": ["2024-05-13"] * 48 + ["2024-05-14"] * 48, "Period": [*range(1, 49)] * 2},
        pd.date_range("2024-05-13", periods=96, freq="30min"),
    ),
    "hour and interval": ({**BY_HOUR, "Interval": QUARTER_HOURS.minute // 15 + 1}, QUARTER_HOURS),
    "hour and minute": (
        {"date": QUARTER_HOURS.date, "hour": QUARTER_HOURS.hour, "minute": QUARTER_HOURS.minute},
        QUARTER_HOURS,
    ),
    "seasons": ({"x": [f"{year}-{year % 100 + 1:02}" for year in YEARS.year]}, YEARS),
    "months that begin like seasons": (
        {"x": [f"2001-{month:02}" for month in range(2, 13)]},
        pd.date_range("2001-02", periods=11, freq="MS"),
    ),
    "weeks as text": ({"x": WEEKS.strftime("%G-%V")}, WEEKS),
    **{
        f"calendar year of each week's day {day}": (
            {"year": (NEW_YEARS + pd.Timedelta(days=day)).year, "week": NEW_YEARS.strftime("%V")},
            NEW_YEARS,
        )
        for day in (0, 6)
    },
    "a year that heads its quarters": (
        {
            "Year": pd.Series(QUARTERS.year).mask(QUARTERS.year.duplicated()),
            "Quarter": np.array(["I", "II", "III", "IV"])[QUARTERS.quarter - 1],
        },
        QUARTERS,
    ),
    "yyyyww": ({"week": 100 * ISO.year + ISO.week}, WEEKS),
    "yyyyww under any name": ({"x": 100 * ISO.year + ISO.week}, WEEKS),
    "year and week": ({"year": ISO.year, "week": ISO.week}, WEEKS),
    "year and named week": ({"Jahr": ISO.year, "x": ISO.week.map("W{:02}".format)}, WEEKS),
    "weeks from Sunday": (
        {"year": [2014] * 3 + [2015] * 2, "week": [51, 52, 53, 1, 2]},
        pd.date_range("2014-12-14", periods=5, freq="W"),
    ),
    "year and quarter": ({"Year": QUARTERS.year, "Qtr": QUARTERS.quarter}, QUARTERS),
    "year and named quarter": (
        {"Year": QUARTERS.year, "x": QUARTERS.quarter.map("Q{}".format)},
        QUARTERS,
    ),
    "yyyyq": ({"period": 10 * QUARTERS.year + QUARTERS.quarter}, QUARTERS),
    "a quarter beside the month": (
        {"year": MONTHS.year, "quarter": MONTHS.quarter, "month": MONTHS.month},
        MONTHS,
    ),
    "fractions of years": ({"time": (2015.25 + np.arange(30) / 12).round(3)}, MONTHS),
    "year and day": ({"YEAR": DAYS.year, "DOY": DAYS.day_of_year}, DAYS),
    **{name: ({name: SERIALS}, HOURS) for name in ("time", "Timestamp", "Zeit", "Reading time")},
    "whole day numbers": ({"Day": 45261 + np.arange(60)}, DAYS),
    "steps that are no day numbers": ({"step": 45261 + np.arange(60)}, range(45261, 45321)),
    "digit dates in a later column": ({"site": "a", "x": DAYS.strftime("%Y%m%d")}, DAYS),
}


@pytest.mark.parametrize("way", WRITTEN)
def test_ways_to_write_time(read, way):
    columns, index = WRITTEN[way]
    values = np.random.default_rng(0).normal(size=len(index)).round(3)
    frame = read(pd.DataFrame({**columns, "load": values}))
    assert list(frame.index) == list(index)
    assert frame.to_dict("list") == {"load": values.tolist()}


AUTUMN = pd.date_range("2023-10-28", periods=60, freq="h", tz="Europe/Berlin")
WALL = AUTUMN.strftime("%d.%m.%Y %H:%M")


@pytest.mark.parametrize("name", ["(CET/CEST)", "Europe/Berlin"])
@pytest.mark.parametrize("order", ["series", "time"])
def test_a_zones_name_gives_the_repeated_hour_its_own_row(read, name, order):
    ranges = WALL + " - " + (AUTUMN + pd.Timedelta("1h")).strftime("%d.%m.%Y %H:%M ") + name
    rows = pd.DataFrame({"area": np.repeat(["a", "b"], 60), "MTU": ranges.append(ranges)})
    rows["load"] = np.tile(np.arange(60) + 0.5, 2)
    frame = read(rows if order == "series" else rows.sort_values("load"))
    assert list(frame.index) == list(AUTUMN)
    assert_array_equal(frame.T, [np.arange(60) + 0.5] * 2)


def test_a_zone_in_the_header(read):
    frame = read(pd.DataFrame({"Time (CET/CEST)": WALL, "load": np.arange(60) + 0.5}))
    assert list(frame.index) == list(AUTUMN)
    assert_array_equal(frame["load"], np.arange(60) + 0.5)


@pytest.mark.parametrize("start", ["2023-03-10", "2023-11-03"])
def test_hours_ending_over_a_clock_change(read, start):
    hours = pd.date_range(start, periods=120, freq="h", tz="America/Chicago")
    table = pd.DataFrame({"day": hours.date, "HourEnding": hours.hour + 1, "load": range(120)})
    table["DSTFlag"] = np.where(hours.tz_localize(None).duplicated(), "Y", "N")
    frame = read(table, timezone="America/Chicago")
    assert list(frame.index) == list(hours + pd.Timedelta("1h"))
    assert frame.to_dict("list") == {"load": list(range(120))}


def test_months_of_which_only_some_can_be_read_are_refused(read):
    names = ["Januar", "Februar", "März", "April", "Mai", "Juni", "Juli", "August", "September"]
    with pytest.raises(CarnetError, match="März 2023"):
        read("Monat,a\n" + "".join(f"{name} 2023,1.5\n" for name in [*names, "Oktober"]))


@pytest.mark.parametrize("marks", [("", " DST"), (" (DST)", ""), (" (CEST)", " (CET)")])
def test_a_marked_repeated_hour(read, marks):
    stamps = WALL.tolist()
    stamps[26:28] = [stamps[26] + mark for mark in marks]
    table = pd.DataFrame({"time": stamps, "load": np.arange(60) + 0.5})
    assert read(table)["load"].tolist() == table["load"].drop(26).tolist()
    assert read(table, timezone="Europe/Berlin")["load"].tolist() == table["load"].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        DAYS.strftime("%b %d"),
        DAYS.strftime("%d/%m"),
        WEEKS.strftime("KW %V %G"),
        DAYS.strftime("%d. Dezember, Jahr %Y"),
        START[::-1],
        [f"Week {week}" for week in range(40, 0, -1)],
    ],
    ids=lambda cells: cells[0],
)
def test_a_column_that_holds_the_time_is_never_just_left_out(read, cells):
    table = pd.DataFrame({"x": cells, "load": np.arange(len(cells)) + 0.5})
    with pytest.raises(CarnetError, match=repr(cells[0])):
        read(table)
    assert len(read(table, time_column="none")) == len(cells)


def test_columns_that_are_not_the_time(read):
    measured = np.random.default_rng(0).integers(30_000, 50_000, 72)
    frame = read(pd.DataFrame({"clock": START, "response time": measured, "remark": "v2, 2024"}))
    assert frame.to_dict("list") == {"response time": measured.tolist()}


@pytest.mark.parametrize("name", ["time", "cases to date"])
def test_measurements_are_not_day_numbers(read, name):
    measured = 30_000 + np.random.default_rng(0).integers(1, 400, 72).cumsum()
    assert read(pd.DataFrame({name: measured, "b": 1.5}))[name].tolist() == measured.tolist()


def test_a_week_that_no_calendar_has_is_refused(read):
    with pytest.raises(CarnetError, match="2022 has no week 53"):
        read("year,week,a\n2022,52,1\n2022,53,2\n2023,1,3\n")
