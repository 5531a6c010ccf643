import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from carnet import CarnetError


def test_by_default_it_covers_the_last_fifth_and_leaves_the_forecaster_alone(series, tiny):
    data, model = series(), tiny()
    result = model.cross_validation(data)
    assert result.index.equals(data.index[480:])
    assert result["a-truth"].equals(data["a"].iloc[480:])
    assert list(result["cutoff"].unique()) == list(data.index[479:-6:6])
    assert not hasattr(model, "cycle_")


def test_each_window_is_what_predict_gives_at_its_cutoff(series, tiny):
    data = series()
    result = tiny(recipe="auto").cross_validation(data, n_windows=3, step_size=5, level=80)
    cutoffs = result["cutoff"].unique()
    model = tiny(recipe="auto").fit(data[: cutoffs[0]])
    for cutoff in cutoffs:  # the later bands have learned from the earlier windows
        expected = model.predict(data[:cutoff], level=80 if cutoff == cutoffs[0] else None)
        np.testing.assert_allclose(
            result[result["cutoff"] == cutoff][expected.columns], expected, 1e-6
        )


@pytest.mark.parametrize("changed_from", [480, 540])
def test_changing_the_future_changes_no_earlier_forecast_or_band(series, tiny, changed_from):
    data = series()
    data.iloc[changed_from - 3 : changed_from + 2, 0] = np.nan  # a gap across the cutoff
    other = data.copy()
    other.iloc[changed_from:] = -9999 * np.sin(np.arange(changed_from, 600))[:, None]
    same, changed = (
        tiny().cross_validation(each, level=[80]).filter(regex="(?<!truth)$")
        for each in (data, other)
    )
    earlier = same["cutoff"] < data.index[changed_from]
    assert_frame_equal(same[earlier], changed[earlier], check_exact=True)
    assert not np.allclose(same["b-hi-80"][~earlier], changed["b-hi-80"][~earlier])


def test_bands_follow_errors_that_grow_after_the_fit(series, tiny):
    data = series(2000)
    data.iloc[500:] = series(2000, noise=0.4).iloc[500:]
    result = tiny().cross_validation(data, n_windows=250, level=80).iloc[-900:]
    covered = result["a-truth"].between(result["a-lo-80"], result["a-hi-80"])
    assert 0.73 < covered.mean() < 0.87


def test_a_channel_that_starts_after_the_fit_is_empty_until_it_does(series, tiny):
    data = series()
    data.iloc[:540, 2] = np.nan
    with pytest.warns(UserWarning, match="'c'"):
        result = tiny().cross_validation(data)
    assert result["c"].isna().equals(result["cutoff"] < data.index[540])
    assert result["a"].notna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_windows": 200}, "cover 1,200 rows"),
        ({"step_size": 0}, "step_size"),
        ({"refit": -1}, "refit"),
    ],
)
def test_impossible_backtests_are_refused(series, tiny, options, message):
    with pytest.raises(CarnetError, match=message):
        tiny(epochs=10**6, patience=10**6).cross_validation(series(), **options)


def test_a_refit_is_a_warm_start_on_the_rows_before_its_cutoff(series, tiny):
    data = series(300)
    result = tiny(recipe="auto", epochs=1).cross_validation(data, 3, refit=2)
    first = tiny(recipe="auto", epochs=1).fit(data[:282])
    second = tiny(recipe="auto", epochs=1).fit(data[:294], start_from=first)
    expected = pd.concat([first.predict(), first.predict(data[:288]), second.predict()])
    np.testing.assert_allclose(result[list("abc")], expected, 1e-6)


def test_series_that_share_no_dates_are_each_tested_on_their_own_last_rows(sales, tiny):
    table = sales.rename(columns={"shop": "unique_id", "day": "ds", "units": "y"})
    kept = table.ds.where(table.unique_id != 11, table.ds - pd.Timedelta(days=700))
    table = table.assign(ds=kept).drop(columns="promotion")[:-230]  # the last has 10 rows
    with pytest.warns(UserWarning, match="own last row"):
        result = tiny(7, recipe="auto", epochs=1).backtest(table, 2)
    by_series = result.forecasts.groupby("unique_id")
    assert by_series.ds.max().equals(table.groupby("unique_id").ds.max())
    assert by_series.size().tolist() == [14, 14, 7]
    assert result.metrics.mae.notna().all()


@pytest.mark.filterwarnings("ignore:Left the bands")
def test_floors_and_empty_bands_are_those_of_predict(series, tiny):
    data = series()
    data["a"], data["b"] = (data["a"] - 10).clip(lower=0), 1.0
    data.iloc[590:, :2] -= 50
    result = tiny().cross_validation(data, n_windows=2, level=80)
    model = tiny().fit(data[:588])
    for end in (588, 594):
        expected = model.predict(data[:end], level=80 if end == 588 else None)
        window = result.loc[expected.index, expected.columns]
        np.testing.assert_allclose(window, expected, rtol=1e-6, atol=1e-6)
    assert result["a-lo-80"].iloc[:6].min() == 0
    assert result["a"].iloc[6:].min() < -1
    assert result["b-lo-80"].isna().tolist() == [False] * 6 + [True] * 6


def test_later_rows_never_decide_the_step(series, tiny):
    data = series(300, freq="B")
    saturdays = series(6, start=data.index[-40], freq="W-SAT")
    with pytest.warns(UserWarning, match="1 timestamp between steps"):
        result = tiny().cross_validation(pd.concat([data, saturdays[:1]]))
    assert_frame_equal(result, tiny().cross_validation(data))
    with pytest.raises(CarnetError, match="differ in their weekdays"):
        tiny().cross_validation(pd.concat([data, saturdays]))
