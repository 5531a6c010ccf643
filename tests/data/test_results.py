import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from carnet.data import backtest_frame, forecast_frame, to_panel

DAYS = pd.date_range("2024-01-01", periods=23, name="ds")
WIDE = pd.DataFrame(np.arange(46.0).reshape(23, 2), DAYS, ["a", "b"])
FUTURE = WIDE.to_numpy()[20:].T
BANDS = {80: (FUTURE - 1, FUTURE + 1)}


def to_long(wide, value="y"):
    long = wide.reset_index().melt("ds", var_name="unique_id", value_name=value)
    return long[["unique_id", "ds", value]]


@pytest.mark.parametrize(
    "form",
    [
        lambda d: d,
        lambda d: d.reset_index(),
        lambda d: d.to_period(),
        lambda d: d.tz_localize("Asia/Tokyo").reset_index(),
        lambda d: d.set_axis(d.index.as_unit("s")),
        lambda d: d.set_axis(d.index.date),
        lambda d: d.set_axis(d.index.strftime("%Y%m%d").astype(int)).reset_index(),
        lambda d: d.set_axis(d.index.as_unit("ms").astype(int)).reset_index(),
        lambda d: d.set_axis([3, 7], axis=1),
        lambda d: d.set_axis(pd.MultiIndex.from_product([["x"], [1, 2]]), axis=1),
    ],
)
def test_a_perfect_forecast_is_the_rest_of_the_frame(form):
    answer = forecast_frame(to_panel(form(WIDE[:20])), FUTURE)
    pd.testing.assert_frame_equal(answer, form(WIDE[20:]), check_freq=False)


def test_bands_and_targets_in_a_wide_frame():
    bands = {80: (FUTURE[1:] - 1, FUTURE[1:] + 1)}
    answer = forecast_frame(to_panel(WIDE[:20]).select([1]), FUTURE[1:], bands=bands)
    assert answer.iloc[0].to_dict() == {"b": 41, "b-lo-80": 40, "b-hi-80": 42}


def test_a_long_frame_has_neuralforecasts_columns():
    answer = forecast_frame(to_panel(to_long(WIDE[:20])), FUTURE, bands=BANDS)
    expected = to_long(WIDE[20:], "CARNet")
    expected["CARNet-lo-80"], expected["CARNet-hi-80"] = expected.CARNet - 1, expected.CARNet + 1
    pd.testing.assert_frame_equal(answer, expected)


def test_an_array_comes_back_as_one_unless_it_has_bands():
    panel = to_panel(WIDE[:20].to_numpy())
    assert type(forecast_frame(panel, FUTURE)) is np.ndarray
    answer = forecast_frame(panel, FUTURE, bands=BANDS)
    assert answer.index.tolist() == [20, 21, 22]
    assert_array_equal(answer["1-hi-80"], FUTURE[1] + 1)


def test_a_backtest_has_truth_and_cutoff():
    origins = np.array([10, 12])
    truth = WIDE.to_numpy()[origins[:, None] + np.arange(3)].swapaxes(1, 2)
    origins = origins[:, None] + to_panel(WIDE).first
    wide = backtest_frame(to_panel(WIDE), origins, truth + 0.5)
    assert list(wide) == ["cutoff", "a", "a-truth", "b", "b-truth"]
    assert wide["cutoff"].tolist() == [DAYS[9]] * 3 + [DAYS[11]] * 3
    assert_array_equal(wide["b-truth"], WIDE.loc[wide.index, "b"])
    long = backtest_frame(to_panel(to_long(WIDE)), origins, truth + 0.5)
    assert list(long) == ["unique_id", "ds", "cutoff", "CARNet", "y"]
    assert len(long.merge(to_long(WIDE))) == 12
    assert_array_equal(long["CARNet"], long["y"] + 0.5)


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
@pytest.mark.parametrize("time", [pa.date32(), pa.timestamp("ms", "UTC")])
@pytest.mark.parametrize("long", [False, True])
def test_other_libraries_get_their_own_frames(library, time, long):
    convert = pytest.importorskip("polars").from_arrow if library == "polars" else pa.table

    def native(wide, value):
        frame = to_long(wide, value) if long else wide.reset_index()
        columns = {name: pa.array(frame[name]) for name in frame}
        return convert(pa.table(columns | {"ds": columns["ds"].cast(time)}))

    answer = forecast_frame(to_panel(native(WIDE[:20], "y")), FUTURE)
    assert answer.equals(native(WIDE[20:], "CARNet"))
