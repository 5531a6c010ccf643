"""Long frames: their keys, their series' own spans and steps, and absent rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import Columns, backtest_frame, forecast_frame, read_series, to_panel
from carnet.errors import CarnetError

nan = np.nan


def run(name, start, rows, freq="D", key="unique_id", time="ds", value="y"):
    stamps = pd.date_range(start, periods=rows, freq=freq)
    return pd.DataFrame({key: name, time: stamps, value: np.arange(rows) + 0.5})


def next_stamps(frame, **options):
    panel = to_panel(frame, Columns.of(**options))
    answer = forecast_frame(panel, np.zeros((len(panel.channels), 1)))
    return answer.iloc[:, 1].astype(str).tolist()


def test_each_series_is_forecast_from_its_own_last_row():
    frame = pd.concat([run("a", "1990", 40), run("b", "2020", 3), run("c", "2020-01-02", 1)])
    assert next_stamps(frame) == ["1990-02-10", "2020-01-04", "2020-01-03"]
    assert next_stamps(frame.sample(frac=1, random_state=1).sort_values("unique_id")) == (
        next_stamps(frame)
    )


def test_empty_last_rows_delay_nothing_but_a_silent_series_ends_with_its_fellows():
    a, b, c = run("a", "2020", 20), run("b", "2020", 20), run("c", "2010", 20)
    a.loc[15:, "y"] = b.loc[10:, "y"] = c.loc[15:, "y"] = nan
    assert next_stamps(pd.concat([a, b, c])) == ["2020-01-16", "2020-01-16", "2010-01-16"]
    wide = pd.concat([a, b]).pivot(index="ds", columns="unique_id", values="y")
    assert to_panel(wide).lengths.tolist() == [15, 15]
    assert to_panel(wide, Columns.of(targets="b")).lengths.tolist() == [10, 10]


def test_memory_follows_the_rows_and_not_the_calendar():
    starts = np.arange(2000).repeat(5) * 50 + np.tile(np.arange(5), 2000)
    ids, ticks = np.r_[np.arange(2000).repeat(5), [-1] * 20_000], np.r_[starts, :20_000]
    frame = pd.DataFrame({"unique_id": ids, "ds": ticks.astype("M8[h]").astype("M8[s]"), "y": 1.5})
    tracemalloc.start()
    panel = to_panel(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(panel.values.data) == len(frame)
    assert peak < 400 * len(frame)


def test_answers_come_back_under_the_users_own_names():
    days = pd.date_range("2024", periods=6)
    keys = [["north", "south"], [7, 8], days]
    frame = pd.MultiIndex.from_product(keys, names=["shop", "sku", "day"]).to_frame(index=False)
    frame = frame.assign(units=np.arange(24.0), takings=np.arange(24.0) * 2, remark="x")
    columns = Columns.of(["shop", "sku"], "day", ["units", "takings"])
    panel = to_panel(frame.sample(frac=1, random_state=0), columns)
    assert "south/7/takings" in panel.channels
    early = panel.before(panel.ends - 2)
    truth = panel.at(np.arange(8)[:, None], early.ends[:, None] + np.arange(2))
    answer = forecast_frame(early, truth, quantiles={0.1: truth - 1})
    assert list(answer) == ["shop", "sku", "day", "units", "units-q0.1", "takings", "takings-q0.1"]
    assert len(answer.merge(frame)) == len(answer) == 8
    tested = backtest_frame(panel, early.ends[None], truth[None])
    assert_array_equal(tested["takings-truth"], answer["takings"])
    assert (tested["cutoff"] == days[3]).all()


def test_a_backtest_skips_the_windows_before_a_series_starts():
    panel = to_panel(pd.concat([run("a", "2020", 10), run("b", "2021", 3)]))
    answer = backtest_frame(panel, panel.ends - np.array([[4], [2]]), np.zeros((2, 2, 2)))
    assert answer["y"].tolist() == [6.5, 7.5, 8.5, 9.5, 1.5, 2.5]


def sensors(key, second="2024-01-01 00:05"):
    first = run("hall", "2024", 60, "10min", key, "at", "state")
    return pd.concat([first, run("roof", second, 60, "10min", key, "at", "state")])


@pytest.mark.parametrize(
    "frame",
    [
        sensors("what"),
        sensors("what").sort_values("at"),
        sensors("what", "2024-01-01"),
        sensors("what", "2024-01-01 09:00"),
        sensors("shop", "2024-01-01 10:00"),
        sensors("what", "2024-01-01").replace({"hall": 1, "roof": 2}).infer_objects(),
        sensors("sensor_id").replace({"hall": 1, "roof": 2}).infer_objects(),
        sensors("what", "2024-01-01").assign(unit="W", quality=["good", "fair", "good"] * 40),
    ],
)
def test_a_column_that_tells_series_apart_is_the_key(frame):
    panel = to_panel(frame)
    assert (panel.clock.step, panel.lengths.tolist()) == ("10 minutes", [60, 60])
    answer = forecast_frame(panel, np.zeros((2, 1)))
    assert list(answer) == list(frame)[:3]
    last = frame.groupby(frame.columns[0])["at"].max()
    assert answer["at"].tolist() == (last + pd.Timedelta("10min")).tolist()


@pytest.mark.parametrize("second", ["2024-01-01", "2024-01-01 00:05"])
def test_sensors_whose_stamps_waver_are_told_apart(second):
    frame = sensors("what", second)
    frame["at"] += pd.to_timedelta(np.random.default_rng(0).permutation(120) * 200, "ms")
    panel = to_panel(frame.sort_values("at"))
    assert (sorted(panel.channels), panel.clock.step) == (["hall", "roof"], "10 minutes")
    assert_array_equal(panel.dense().T, [np.arange(60) + 0.5] * 2)
    assert_array_equal(to_panel(frame, like=panel).dense(), panel.dense())


def test_corrected_rows_are_no_series_of_their_own():
    rows = [run("ok", "2024", 60, key="status"), run("corrected", "2024-02-28", 2, key="status")]
    assert to_panel(pd.concat(rows)).dense()[-3:, 0].tolist() == [57.5, 0.5, 1.5]


def test_month_starts_beside_month_ends_are_no_repeats():
    columns = {freq: run("x", "2020", 30, freq).set_index("ds")["y"] for freq in ("MS", "ME")}
    panel = to_panel(pd.concat(columns, axis=1, sort=True))
    assert len(panel) == 30
    assert "repeated" not in " ".join(panel.notes)


def test_a_shop_that_follows_another_is_a_series_of_its_own():
    shops = [run("old", "2020", 400), run("new", "2021-02-02", 300)]
    assert to_panel(pd.concat(shops).rename(columns={"unique_id": "Laden"})).channels == (
        "old",
        "new",
    )
    shops = [run("old", "2020", 40), run("new", "2020-02-10", 40), run("other", "2020", 80)]
    frame = pd.concat(shops).rename(columns={"unique_id": "shop"})
    frame["region"] = np.where(frame.shop == "other", "south", "north")
    assert to_panel(frame).channels == ("old", "new", "other")


def test_a_second_key_counts_even_if_one_series_needs_it():
    parts = [run(f"s{i}", "2020", 30, key="outlet").assign(line="tea") for i in range(20)]
    frame = pd.concat([*parts, parts[0].assign(line="coffee", y=7.5)])
    assert len(to_panel(frame).channels) == 21


@pytest.mark.parametrize(("freq", "step"), [("D", "1 day"), ("W", "1 week"), ("MS", "1 month")])
def test_the_step_of_one_rarely_sold_product(freq, step):
    frame = run("saffron", "2020", 60, freq).iloc[[0, 3, 6, 10, 17, 20, 31, 34, 45, 59]]
    with pytest.raises(CarnetError, match=r"'saffron'.*absent"):
        to_panel(frame.assign(y=2))
    panel = to_panel(frame, Columns.of(absent="zero"))
    assert (panel.clock.step, len(panel)) == (step, 60)


def test_words_that_only_describe_a_row_are_no_key():
    frame = run("x", "2024", 140).drop(columns="unique_id")
    sky = np.random.default_rng(0).choice(["sun", "rain"], 140)
    frame = frame.assign(
        tags=[[1]] * 140, sky=sky, name=frame.ds.dt.day_name(), part=["train"] * 100 + ["test"] * 40
    )
    assert to_panel(frame).channels == ("y",)


def test_labels_of_the_time_of_day_are_no_key():
    frame = run("x", "2024", 240, "h").drop(columns="unique_id")
    frame["until"] = (frame.ds + pd.Timedelta("1h")).dt.strftime("%H:%M")
    assert to_panel(frame.assign(band=[chr(65 + i) for i in range(24)] * 10)).channels == ("y",)


def test_numbered_stores_in_a_file(tmp_path):
    sales = np.random.default_rng(0).integers(50, 99, (60, 3))
    wide = pd.DataFrame(sales, pd.date_range("2024", periods=60, name="Date"), [1, 2, 3])
    long = wide.reset_index().melt("Date", var_name="Store", value_name="Sales")
    long[["Store", "Date", "Sales"]].to_csv(tmp_path / "sales.csv", index=False)
    for options in ({}, {"id_column": "Store", "value_column": "Sales"}):
        frame = read_series(tmp_path / "sales.csv", **options)
        assert_array_equal(frame, sales)
        assert to_panel(frame, Columns.of(**options)).channels == ("1", "2", "3")


@pytest.mark.parametrize(
    ("freqs", "expected"),
    [
        (("MS", "ME"), ["2022-01-01", "2022-01-31"]),
        (("QS", "QE"), ["2026-01-01", "2026-03-31"]),
        (("W-MON", "W-FRI"), ["2020-06-22", "2020-06-19"]),
    ],
)
def test_series_that_name_one_period_differently_are_aligned(freqs, expected):
    frame = pd.concat([run("a", "2020", 24, freqs[0]), run("b", "2020", 24, freqs[1])])
    assert next_stamps(frame) == expected
    wide = to_panel(frame.pivot(index="ds", columns="unique_id", values="y"))
    assert len(wide) <= 25
    assert wide.clock.step == to_panel(frame).clock.step == to_panel(frame[:24]).clock.step
    like = to_panel(frame)
    assert_array_equal(to_panel(frame[24:], like=like).ends, like.ends[1:])


@pytest.mark.parametrize(("freq", "step"), [("W", "1 week"), ("MS", "1 month")])
def test_series_with_different_steps_are_refused_by_name(freq, step):
    frame = pd.concat([run("fine", "2020", 400), run("coarse", "2020", 3, freq)])
    for data in (frame, frame.pivot(index="ds", columns="unique_id", values="y")):
        with pytest.raises(CarnetError, match=f"{step} for 'coarse', but 1 day for 'fine'"):
            to_panel(data)
    assert len(to_panel(frame, Columns.of(absent="missing"))) == 400


@pytest.mark.parametrize(("name", "absent"), [("a", None), ("a", "zero"), ("new", "zero")])
def test_a_stray_date_moves_no_forecast(name, absent):
    frame = pd.concat([run("a", "2024", 30), run("b", "2024", 30), run(name, "2090", 1)])
    with pytest.raises(CarnetError, match=r"jump from 2024-01-30.* to 2090"):
        to_panel(frame, Columns.of(absent=absent))


def test_absent_rows_of_counts_need_a_meaning():
    sold = np.random.default_rng(0).poisson([[20], [0.3]], (2, 100)).astype(float)
    sold[1, 0], sold[1, -9:] = 1, 0
    frame = pd.concat([run("milk", "2024", 100), run("saffron", "2024", 100)]).assign(
        y=sold.ravel()
    )
    frame = frame[frame.y > 0]
    with pytest.raises(CarnetError, match=r"'saffron'.*absent='zero'"):
        to_panel(frame)
    assert_array_equal(to_panel(frame, Columns.of(absent="zero")).dense(), sold.T)
    unknown = to_panel(frame, Columns.of(absent="missing"))
    assert_array_equal(unknown.dense(), np.where(sold > 0, sold, nan).T)
    assert not unknown.aligned
    assert len(to_panel(frame.assign(y=frame.y + 0.25))) == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id_column": "shop"}, "no column 'shop', which id_column"),
        ({"time_column": "day"}, "no column 'day', which time_column"),
        ({"value_column": "sales"}, "no column 'sales', which value_column"),
        ({"known": "price"}, "no column 'price', which known"),
        ({"known": "y", "value_column": "y"}, "both value_column and known"),
        ({"value_column": "remark"}, "'remark' should hold numbers"),
        ({"known": "ds"}, "'ds' already holds the time"),
        ({"known": "tags"}, "'tags' holds lists"),
        ({"absent": "nil"}, "'zero' or 'missing'"),
    ],
)
def test_a_wrong_role_is_named(options, message):
    with pytest.raises(CarnetError, match=message):
        to_panel(run("a", "2024", 9).assign(remark="fine", tags=[[1]] * 9), Columns.of(**options))
