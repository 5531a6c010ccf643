import narwhals as nw
import pandas as pd
import pyarrow as pa
import pytest

from carnet import CarnetError, Forecaster


@pytest.fixture(params=["pyarrow", "polars"])
def convert(request):
    if request.param == "polars":
        return pytest.importorskip("polars").from_pandas
    return pa.Table.from_pandas


def assert_same(answer, expected, kind):
    assert type(answer) is kind
    answer = nw.from_native(answer).to_pandas()
    pd.testing.assert_frame_equal(answer, expected, check_dtype=False, check_exact=True)


@pytest.mark.parametrize("long", [False, True])
def test_answers_are_those_for_pandas_in_the_callers_kind(load, small, convert, long, tmp_path):
    frame = load.tz_localize("Europe/Berlin").reset_index(names="ds")
    frame.loc[390, "north"] = None  # a null in Arrow
    if long:
        frame = frame.melt("ds", var_name="unique_id", value_name="y")
    given = convert(frame)
    ours, plain = Forecaster(6, **small).fit(given), Forecaster(6, **small).fit(frame)
    ours.save(tmp_path / "model")

    assert_same(ours.predict(level=80), plain.predict(level=80), type(given))
    assert_same(plain.predict(given), plain.predict(), type(given))
    assert_same(Forecaster.load(tmp_path / "model", "cpu").predict(), plain.predict(), type(given))
    assert_same(ours.cross_validation(given, 2), plain.cross_validation(frame, 2), type(given))
    assert nw.from_native(ours.predict()).schema["ds"] == nw.from_native(given).schema["ds"]


def test_dates_stay_dates(load, small, convert):
    days = pd.date_range("2020-01-01", periods=len(load) + 2).date
    given = convert(load.reset_index(drop=True).assign(day=days[:-2]))
    forecast = nw.from_native(Forecaster(2, **small).fit(given).predict())
    assert forecast.schema["day"] == nw.Date
    assert forecast["day"].to_list() == days[-2:].tolist()


def test_a_lazy_frame_is_refused(load):
    lazy = pytest.importorskip("polars").from_pandas(load).lazy()
    with pytest.raises(CarnetError, match="LazyFrame"):
        Forecaster(6).fit(lazy)
