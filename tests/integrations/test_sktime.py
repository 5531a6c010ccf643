import numpy as np
import pandas as pd
import pytest

from carnet import CarnetError, Forecaster

pytest.importorskip("sktime")

from sktime.utils.estimator_checks import check_estimator

from carnet.integrations.sktime import CARNetForecaster


@pytest.mark.filterwarnings("ignore")
def test_passes_sktimes_checks():
    results = check_estimator(CARNetForecaster, verbose=False)
    assert any(name.startswith("test_predict_interval") for name in results)
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}


def test_forecasts_and_intervals_are_the_forecasters(load, small):
    wrapped = CARNetForecaster(**small).fit(load, fh=[2, 6])
    expected = Forecaster(6, **small).fit(load).predict(level=[50, 80]).iloc[[1, 5]]
    pd.testing.assert_frame_equal(wrapped.predict(), expected[load.columns], check_freq=False)
    intervals = wrapped.predict_interval(coverage=[0.8, 0.5])
    for (name, coverage, side), bound in intervals.items():
        column = f"{name}-{'lo' if side == 'lower' else 'hi'}-{100 * coverage:g}"
        np.testing.assert_array_equal(bound, expected[column])
    quantiles = wrapped.predict_quantiles(alpha=[0.1, 0.5])["south"]
    np.testing.assert_allclose(quantiles, expected[["south-lo-80", "south"]])


def test_the_past_of_x_informs_and_its_future_does_not(load, small):
    past, future = load[:-6], load[-6:]
    wrapped = CARNetForecaster(6, **small).fit(past["north"], X=load[["south"]])
    expected = Forecaster(6, targets="north", **small).fit(past).predict()["north"]
    np.testing.assert_array_equal(wrapped.predict(range(1, 7), X=0 * future[["south"]]), expected)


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


def test_an_unsupported_coverage_is_unbounded(load, small):
    wrapped = CARNetForecaster(val_size=10, **small).fit(load["north"], fh=1)
    with pytest.warns(UserWarning, match="unbounded"):
        bounds = wrapped.predict_interval(coverage=[0.5, 0.99]).to_numpy()[0]
    assert np.isfinite(bounds[:2]).all()
    assert bounds[2:].tolist() == [-np.inf, np.inf]


def test_a_step_past_the_horizon_is_refused(load, small):
    with pytest.raises(CarnetError, match="longer horizon"):
        CARNetForecaster(6, **small).fit(load).predict(fh=7)
