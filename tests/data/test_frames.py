import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import to_panel
from carnet.errors import CarnetError


@pytest.fixture
def wide():
    index = pd.date_range("2024-01-01", periods=300, freq="h", name="ds")
    return pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), index, ["a", "b"])


def to_long(wide):
    return wide.reset_index().melt("ds", var_name="unique_id", value_name="y")


FORMS = {
    "column": lambda d: d.reset_index(),
    "last column": lambda d: d.reset_index()[["a", "b", "ds"]],
    "text": lambda d: d.reset_index().astype({"ds": str}),
    "text index": lambda d: d.set_axis(d.index.strftime("%d.%m.%Y %H:%M")),
    "periods": lambda d: d.to_period(),
    "period column": lambda d: d.to_period().reset_index(),
    "arrow types": lambda d: d.reset_index().convert_dtypes(dtype_backend="pyarrow"),
    "nullable": lambda d: d.astype("Float64"),
    "objects": lambda d: d.reset_index().astype(object),
    "decimals": lambda d: d.map(Decimal),
    "digits": lambda d: d.set_axis(d.index.strftime("%Y%m%d%H").astype(int)).reset_index(),
    "date and hour": lambda d: d.assign(day=d.index.date, hour=d.index.hour).reset_index(drop=True),
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "twice": lambda d: pd.concat([d, d]),
    "with labels": lambda d: d.assign(site="north", site_id=7, index=np.arange(len(d))),
    "long": to_long,
    "long categories": lambda d: to_long(d).astype({"unique_id": "category"}),
    "long by index": lambda d: to_long(d).set_index(["unique_id", "ds"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_panel_and_is_left_alone(wide, form):
    data = FORMS[form](wide)
    before = data.copy(deep=True)
    panel = to_panel(data)
    assert panel.channels == ("a", "b")
    assert list(panel.to_wide().index) == list(wide.index)
    assert_array_equal(panel.dense(), wide)
    panel.values.data[:] = 0
    pd.testing.assert_frame_equal(data, before)


def test_without_timestamps_rows_count_from_zero(wide):
    array = wide.to_numpy(copy=True)
    for data in (array, wide.reset_index(drop=True).set_axis(range(7, 307))):
        panel = to_panel(data)
        assert panel.clock is None
        assert (panel.first.tolist(), panel.ends.tolist()) == ([0, 0], [300, 300])
        assert not np.shares_memory(panel.values.data, array)


def test_whole_numbers_in_ds_are_a_clock():
    panel = to_panel(pd.DataFrame({"unique_id": 1, "ds": [5, 6, 8, 9], "y": [1, 2, 3, 4]}))
    assert_array_equal(panel.values.ticks, [5, 6, 7, 8, 9])
    assert_array_equal(panel.dense()[:, 0], [1, 2, np.nan, 3, 4])


def test_a_measured_duration_named_time_is_a_channel():
    frame = pd.DataFrame({"time": np.random.default_rng(0).integers(1, 900, 99), "size": 1.5})
    assert to_panel(frame).channels == ("time", "size")


def test_repairs_are_made_and_reported(wide):
    extra = wide.iloc[[5, 40]] + 1
    extra.index += pd.to_timedelta([0, 17], "min")
    messy = pd.concat([wide.drop(wide.index[10:13]), extra])
    messy.iloc[0, 0] = np.inf
    expected = wide.to_numpy(copy=True)
    expected[5] += 1
    expected[10:13] = expected[0, 0] = np.nan
    panel = to_panel(messy)
    assert_array_equal(panel.dense(), expected)
    for words in ("1 infinite", "1 timestamp between", "Sorted", "1 repeated", "3 empty rows"):
        assert words in " ".join(panel.notes)


@pytest.mark.parametrize("freq", ["h", "15min"])
@pytest.mark.parametrize("order", [1, -1])
def test_both_clock_changes(freq, order):
    index = pd.date_range("2023-03-20", "2023-11-05", freq=freq, tz="Europe/Berlin", name="ds")
    zoned = pd.DataFrame({"a": np.arange(len(index), dtype=float)}, index)
    naive = zoned.tz_localize(None)[::order]
    offsets = zoned.set_axis([stamp.isoformat() for stamp in index])[::order]
    long = to_long(naive.assign(b=1.0))
    for data, timezone in [(offsets, None), (naive, "Europe/Berlin"), (long, "Europe/Berlin")]:
        panel = to_panel(data, timezone=timezone)
        assert panel.clock == to_panel(zoned).clock
        assert_array_equal(panel.dense()[:, :1], zoned)
    as_written = to_panel(naive)
    assert np.isnan(as_written.dense()).sum() == (1 if freq == "h" else 4)
    assert "repeated" in " ".join(as_written.notes)


def test_a_stray_word_does_not_cost_the_column(wide):
    for cells in (wide.astype(object), wide.astype(str)):
        cells.iloc[3, 1] = "offline"
        panel = to_panel(cells)
        assert np.argwhere(np.isnan(panel.dense())).tolist() == [[3, 1]]
        assert "'offline'" in panel.notes[0]


def test_long_data_may_start_late_and_have_extra_columns(wide):
    panel = to_panel(to_long(wide).iloc[50:].assign(price=1.0))
    assert np.isnan(panel.dense()).sum(axis=0).tolist() == [50, 0]
    assert "'price'" in panel.notes[0]


def test_a_model_reads_any_series_and_an_array_in_order(wide):
    like = to_panel(wide)
    panel = to_panel(wide[["b"]].assign(c=1.0), like=like)
    assert panel.index_in(like.channels).tolist() == [1, -1]
    like = to_panel(wide.reset_index(drop=True))
    assert to_panel(wide.to_numpy(), like=like).channels == ("a", "b")
    with pytest.raises(CarnetError, match="1 column, but"):
        to_panel(wide.to_numpy()[:, :1], like=like)


def by_the_second(stray):
    index = pd.date_range("2024", periods=300, freq="s").insert(0, pd.Timestamp(stray))
    return pd.DataFrame({"a": 1.0}, index)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.set_axis(["a", "a"], axis=1), "named 'a'"),
        (lambda d: d.set_axis([1, "1"], axis=1), "named '1'"),
        (lambda d: d.iloc[:0], "empty"),
        (lambda d: d.iloc[:1], "one timestamp"),
        (lambda d: d.map(lambda _: "word"), "no column of numbers"),
        (lambda d: pd.concat([d, d + 1]), "id_column"),
        (lambda d: to_long(d).replace({"unique_id": {"a": None}}), "no unique_id"),
        (lambda d: by_the_second("1970-01-01"), "jump from 1970"),
        (lambda d: by_the_second("2090-01-01"), "to 2090"),
        (lambda d: np.zeros((4, 3, 2)), "shape"),
        (lambda d: "load.csv", "read_series"),
    ],
)
def test_bad_data_is_refused_with_its_cause(wide, spoil, message):
    with pytest.raises(CarnetError, match=message):
        to_panel(spoil(wide))


def test_imports_no_torch_and_no_polars():
    code = "import sys, carnet.data; sys.exit(any(m in sys.modules for m in ('torch', 'polars')))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
