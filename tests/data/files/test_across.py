"""Tables whose time runs across the columns."""

import calendar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import read_series, to_panel
from carnet.errors import CarnetError

MONTHS = list(calendar.month_abbr)[1:]
DAYS = pd.date_range("2024-01-01", periods=20)
YEARS = pd.date_range("2000", periods=20, freq="YS")
NAMES = ["Chad", "Peru", "Fiji", "Sumatra"]


def table(header, **leading):
    rows = len(next(iter(leading.values())))
    values = np.random.default_rng(0).uniform(1, 99, (rows, len(header))).round(2)
    frame = pd.concat([pd.DataFrame(leading), pd.DataFrame(values, columns=list(header))], axis=1)
    return frame, values


SERIES_IN_ROWS = {
    "years": (YEARS.year, YEARS),
    "years with a code": (YEARS.strftime("%Y [YR%Y]"), YEARS),
    "years from R": (YEARS.strftime("X%Y"), YEARS),
    "seasons": ([f"{year}/{year + 1}" for year in YEARS.year], YEARS),
    "dates": (DAYS.strftime("%Y-%m-%d"), DAYS),
    "short dates": (DAYS.strftime("%m/%d/%y"), DAYS),
    "digit dates": (DAYS.strftime("%Y%m%d"), DAYS),
    "months": ([f"{name}-24" for name in MONTHS], pd.date_range("2024", periods=12, freq="MS")),
    "quarters": (
        pd.period_range("2020", periods=9, freq="Q").astype(str),
        pd.date_range("2020", periods=9, freq="QS"),
    ),
    "numbered days": ([f"d_{n}" for n in range(1, 21)], range(1, 21)),
}


@pytest.mark.parametrize("layout", SERIES_IN_ROWS)
def test_a_series_in_each_row(read, layout):
    header, index = SERIES_IN_ROWS[layout]
    frame, values = table(header, name=NAMES, source=["survey"] * 4, latitude=[1.5, 2.5, 3.5, 4.5])
    result = read("Some title\n\n" + frame.to_csv(index=False) + "Total,,,1,2\nSource: a survey\n")
    assert (list(result), list(result.index)) == (NAMES, list(index))
    assert_array_equal(result, values.T)


def test_years_across_in_a_workbook_and_newest_first(tmp_path):
    frame, values = table(YEARS.year[::-1], name=NAMES)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert_array_equal(read_series(tmp_path / "a.xlsx"), values.T[::-1])


def test_a_lone_row_below_years_needs_no_name(read):
    frame = read("2001,2002,2003,2004\n1.5,2.5,3.5,4.5\n")
    assert (list(frame.index), frame.iloc[:, 0].tolist()) == (
        list(YEARS[1:5]),
        [1.5, 2.5, 3.5, 4.5],
    )


@pytest.mark.parametrize("own_column", [False, True])
def test_flagged_values_are_kept(read, own_column):
    frame, values = table(YEARS.year, geo=NAMES)
    if own_column:
        for year in range(20, 0, -1):
            frame.insert(year + 1, "", "p" if year > 17 else "", allow_duplicates=True)
    else:
        frame[[2018, 2019]] = frame[[2018, 2019]].astype(str) + " ep"
    assert_array_equal(read(frame), values.T)


def test_rows_are_named_by_as_many_columns_as_it_takes(read):
    frame, _ = table(YEARS.year, shop=["a", "a", "b", "b"], item=["x", "y"] * 2, code=[7, 8, 9, 5])
    assert list(read(frame)) == ["a/x", "a/y", "b/x", "b/y"]
    assert list(read(frame, id_column="code")) == ["7", "8", "9", "5"]
    assert list(read(frame.iloc[:, 2:])) == ["7", "8", "9", "5"]


HALF_HOURS = pd.date_range("2024-01-01", periods=960, freq="30min")
CLOCK = HALF_HOURS[:49].strftime("%H:%M")
PERIODS_IN_ROWS = {
    "months": (MONTHS, {"Year": YEARS.year}, pd.date_range("2000", periods=240, freq="MS")),
    "months in French": (
        "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc.".split(),  # noqa: SIM905
        {"Année": YEARS.year},
        pd.date_range("2000", periods=240, freq="MS"),
    ),
    "quarters": (
        ["Q1", "Q2", "Q3", "Q4"],
        {"Jahr": YEARS.year},
        pd.date_range("2000", periods=80, freq="QS"),
    ),
    "weekdays": (
        list(calendar.day_abbr),
        {"week": pd.date_range("2024-01-01", periods=20, freq="7D")},
        pd.date_range("2024-01-01", periods=140),
    ),
    "starts": (CLOCK[:-1], {"date": DAYS}, HALF_HOURS),
    "periods": ([f"hh_{n}" for n in range(48)], {"date": DAYS}, HALF_HOURS),
    "times with a unit": ("kWh " + CLOCK[:-1], {"date": DAYS}, HALF_HOURS),
    "times as digits": (CLOCK[:-1].str.replace(":", ""), {"date": DAYS}, HALF_HOURS),
    "hours as 5h": ([f"{hour}h" for hour in range(24)], {"date": DAYS}, HALF_HOURS[::2]),
    "ends": (CLOCK[1:], {"date": DAYS}, HALF_HOURS + pd.Timedelta("30min")),
    "ranges": (CLOCK[:-1] + "-" + CLOCK[1:], {"date": DAYS}, HALF_HOURS),
    "hours": (
        [f"h{hour}" for hour in range(1, 25)],
        {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
        HALF_HOURS[::2] + pd.Timedelta("1h"),
    ),
}


@pytest.mark.parametrize("layout", PERIODS_IN_ROWS)
def test_a_year_or_a_day_in_each_row(read, layout):
    header, leading, index = PERIODS_IN_ROWS[layout]
    frame, values = table(header, **leading)
    result = read(frame.assign(Total=values.sum(axis=1)))
    assert list(result.index) == list(index)
    assert_array_equal(result, values.reshape(-1, 1))


def test_days_in_rows_for_several_meters(read):
    frame, values = table(
        CLOCK[:-1], meter=["a"] * 20 + ["b"] * 20, date=DAYS.append(DAYS), size=[1.5] * 40
    )
    assert read(frame).to_dict("list") == dict(
        zip("ab", values.reshape(2, -1).tolist(), strict=True)
    )


def test_months_down_the_rows_and_years_across(read):
    frame, values = table(YEARS.year, month=MONTHS)
    assert list(read(frame).index) == list(pd.date_range("2000", periods=240, freq="MS"))
    assert_array_equal(read(frame), values.T.reshape(-1, 1))


def test_a_last_year_that_is_not_over(read):
    frame, _ = table(MONTHS, Year=YEARS.year)
    frame.iloc[-1, 4:] = np.nan
    assert read(frame).index[-1] == pd.Timestamp("2019-03")


UNCLEAR = {
    "months with no year": table(MONTHS, name=NAMES)[0],
    "a year from April": table(MONTHS[3:] + MONTHS[:3], Year=YEARS.year)[0],
    "numbered half-hours": table(range(1, 49), date=DAYS)[0],
    "numbered months": table(range(1, 13), Year=YEARS.year)[0],
    "a meter's records": table(range(48), record=[300] * 20, day=DAYS.strftime("%Y%m%d"))[0]
    .assign(quality="A")
    .to_csv(index=False, header=False),
    "numbered weeks": table([f"W{n}" for n in range(1, 53)], Year=YEARS.year)[0],
    "uneven years": table([1990, 2000, 2010, 2015, 2019, 2020], name=NAMES)[0],
    "years within names": table(YEARS.strftime("%Y Population"), name=NAMES)[0],
    "numbered stores": table(range(1, 53), Store=range(1, 30))[0],
    "numbered values": table([f"V{n}" for n in range(2, 30)], V1=NAMES)[0],
    "a series on each line": "@data\n"
    + "".join(f"S{n}:2020-01-06 00-00-00:{'1.5,' * 30}2\n" for n in range(9)),
}


@pytest.mark.parametrize("layout", UNCLEAR)
def test_an_unclear_layout_is_named(read, layout):
    with pytest.raises(CarnetError, match=r"across the columns|along the header"):
        read(UNCLEAR[layout])


def test_columns_that_only_look_like_times(read):
    assert read(table([2001, 2002, 2003], date=DAYS)[0]).shape == (20, 3)
    assert read(table(range(1, 31), date=DAYS)[0]).shape == (20, 30)
    assert read(table([f"H{n}" for n in range(1, 41)], date=DAYS)[0]).shape == (20, 40)
    assert read(table([f"Q{n}" for n in range(1, 9)], year=YEARS.year)[0]).shape == (20, 8)
    assert read(table(MONTHS, date=DAYS)[0]).shape == (20, 12)
    assert read(table(["Temp 09:00", "Rain 12:00", "Wind 15:00"], date=DAYS)[0]).shape == (20, 3)
    assert read(table(["Q2", "Q3", "Q4"], Q1=[0.5] * 50)[0]).shape == (50, 4)
    assert read(UNCLEAR["numbered half-hours"], time_column="date").shape == (20, 48)
    assert read(UNCLEAR["months with no year"], time_column="none").shape == (4, 12)


def test_a_frame_with_dates_for_columns_is_refused():
    with pytest.raises(CarnetError, match="Transpose"):
        to_panel(pd.DataFrame(np.ones((4, 20)), NAMES, DAYS))
