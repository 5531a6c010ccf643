import numpy as np
import pandas as pd
import pytest

from carnet import CarnetError, Forecaster

pytest.importorskip("sktime")

from sktime.forecasting.base import ForecastingHorizon
from sktime.utils.estimator_checks import check_estimator

from carnet.integrations.sktime import CARNetForecaster


@pytest.mark.filterwarnings("ignore")
def test_passes_sktimes_checks():
    results = check_estimator(CARNetForecaster, verbose=False)
    assert any(name.startswith("test_predict_interval") for name in results)
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}


def test_forecasts_and_intervals_are_the_forecasters(load, small):
    wrapped = CARNetForecaster(**small).fit(load, fh=[2, 6])
    expected = Forecaster(6, **small).fit(load).predict(level=[50, 80], quantiles=0.5).iloc[[1, 5]]
    pd.testing.assert_frame_equal(wrapped.predict(), expected[load.columns], check_freq=False)
    intervals = wrapped.predict_interval(coverage=[0.8, 0.5])
    for (name, coverage, side), bound in intervals.items():
        column = f"{name}-{'lo' if side == 'lower' else 'hi'}-{100 * coverage:g}"
        np.testing.assert_allclose(bound, expected[column])
    quantiles = wrapped.predict_quantiles(alpha=[0.1, 0.5])["south"]
    np.testing.assert_allclose(quantiles, expected[["south-lo-80", "south-q0.5"]])


def test_x_holds_known_inputs_unless_past_names_them(load):
    X = pd.DataFrame({"promo": np.random.default_rng(0).choice(["on", "off"], 400)}, load.index)
    X["south"], y = load["south"], load["north"] + 5 * (X["promo"] == "on")
    wrapped = CARNetForecaster(6, past="south", epochs=1).fit(y[:-6], X=X[:-6])
    plain = Forecaster(6, known="promo", past="south", epochs=1).fit(X[:-6].assign(y=y))
    steps = [1, 2, 3, 4, 5, 6]
    np.testing.assert_array_equal(wrapped.predict(steps, X=X[-6:]), plain.predict(future=X[-6:]).y)
    on, off = (wrapped.predict([2], X=X[-5:-4].assign(promo=word)).item() for word in ("on", "off"))
    assert on > off + 2
    with pytest.raises(CarnetError, match=f"no value of 'promo' for {X.index[-4]}"):
        wrapped.predict([2, 3], X=X[-6:-4])


def test_the_papers_model_reads_only_the_past_of_x(load, small):
    wrapped = CARNetForecaster(6, **small).fit(load["north"][:-6], X=load[["south"]])
    expected = Forecaster(6, targets="north", **small).fit(load[:-6]).predict()["north"]
    np.testing.assert_array_equal(wrapped.predict(range(1, 7)), expected)


@pytest.mark.parametrize("update_params", [False, True])
def test_update_moves_the_forecast_and_may_renew_the_intervals(load, small, update_params):
    wrapped = CARNetForecaster(6, **small).fit(load[:300])
    wrapped.update(load[300:], update_params=update_params)
    plain = Forecaster(6, **small).fit(load[:300])
    expected = (plain.recalibrate(load) if update_params else plain).predict(load, level=80)
    upper = wrapped.predict_interval(range(1, 7), coverage=0.8)["north", 0.8, "upper"]
    pd.testing.assert_series_equal(
        upper, expected["north-hi-80"], check_names=False, check_freq=False
    )


def test_rows_after_a_moved_cutoff_reach_no_forecast(load, small):
    from sktime.split import SingleWindowSplitter

    wrapped = CARNetForecaster(1, **small).fit(load)
    earlier = wrapped.update_predict(load[:350], SingleWindowSplitter(1), update_params=False)
    expected = Forecaster(1, **small).fit(load).predict(load[:349])
    np.testing.assert_array_equal(earlier, expected)


def test_an_integer_index_is_a_count_even_if_it_looks_like_years(load, small):
    y = load.set_axis(pd.RangeIndex(1700, 2100))
    assert CARNetForecaster(**small).fit(y, fh=[1, 3]).predict().index.tolist() == [2100, 2102]


def test_an_integer_index_may_have_a_step(load, small):
    expected = CARNetForecaster(**small).fit(load.reset_index(drop=True), fh=[1, 2]).predict()
    y = load.set_axis(pd.RangeIndex(0, 2000, 5))
    for fh in ([1, 2], ForecastingHorizon([2000, 2005], is_relative=False)):
        np.testing.assert_array_equal(CARNetForecaster(**small).fit(y, fh=fh).predict(), expected)


@pytest.mark.parametrize(("freq", "rows"), [("bh", 400), ("bh", 35), ("SMS", 100)])
def test_any_frequency_goes_on_as_pandas_has_it(load, small, freq, rows):
    index = pd.date_range("2024-01-01", periods=rows + 4, freq=freq)
    y = load[:rows].set_axis(index[:rows])
    forecast = CARNetForecaster(**small | {"lookback": 8}).fit(y, fh=[1, 2, 3, 4]).predict()
    assert forecast.index.equals(index[rows:])
    assert forecast.notna().all(axis=None)


def test_a_channel_may_be_named_id(load, small):
    y = load.round().set_axis(["id", "index"], axis=1)
    forecast = CARNetForecaster(**small).fit(y, fh=1).predict()
    np.testing.assert_allclose(forecast[["id", "index"]], [[10, 50]], atol=3)


def test_the_forecast_starts_at_the_cutoff_after_empty_rows(load, small):
    y = load.copy()
    y.iloc[-2:] = np.nan
    forecast = CARNetForecaster(**small).fit(y, fh=[1, 2]).predict()
    assert forecast.index[0] == y.index[-1] + pd.Timedelta("1h")
    assert forecast.notna().all(axis=None)


def test_a_step_past_the_horizon_is_refused(load, small):
    with pytest.raises(CarnetError, match="longer horizon"):
        CARNetForecaster(6, **small).fit(load).predict(fh=7)
