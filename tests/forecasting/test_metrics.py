import numpy as np
import pandas as pd
import pytest

from carnet.data import to_panel
from carnet.forecasting.metrics import DECILES, usual_change
from carnet.forecasting.presentation import digits


@pytest.fixture(scope="module")
def history(series):
    data = series() * [1, 100, 1] + np.random.default_rng(1).normal(size=(600, 3)) * [0, 0, 0.1]
    data.iloc[[100, 590], 0] = np.nan
    return data


@pytest.fixture(scope="module")
def result(history, tiny):
    return tiny(recipe="auto", lookback=48, epochs=1).backtest(
        history, 10, level=80, quantiles=DECILES
    )


def test_metrics_are_those_of_the_forecasts_in_the_datas_units(result, history):
    frame = result.forecasts.dropna(subset="a-truth")
    truth = frame["a-truth"]
    error = frame["a"] - truth
    excess = [(q, truth - frame[f"a-q{q}"]) for q in DECILES]
    change = history["a"][:540].diff(24).abs().mean()
    expected = {
        "mae": error.abs().mean(),
        "rmse": np.sqrt(error.pow(2).mean()),
        "wape": error.abs().sum() / truth.abs().sum(),
        "mase": error.abs().mean() / change,
        "bias": error.mean(),
        "quantile_loss": 2 * np.mean([np.maximum(q * e, (q - 1) * e) for q, e in excess]),
        "coverage_80": truth.between(frame["a-lo-80"], frame["a-hi-80"]).mean(),
    }
    assert result.metrics.loc["a", list(expected)].to_dict() == pytest.approx(expected)
    assert list(result.metrics) == [f"{of}{name}" for name in expected for of in ("", "baseline_")]


def test_the_worst_series_comes_first_and_the_last_row_pools_them_all(result):
    metrics, frame = result.metrics, result.forecasts
    errors = np.abs(frame[list("abc")].to_numpy() - frame.filter(like="truth").to_numpy())
    assert metrics.mase[:-1].is_monotonic_decreasing
    assert metrics.index[-1] == "all"
    assert metrics.mae["all"] == pytest.approx(np.nanmean(errors))
    by_step = np.nanmean(errors.reshape(10, 6, 3), (0, 2))
    assert result.metrics_by_step.mae.to_dict() == pytest.approx(dict(enumerate(by_step, 1)))


def test_the_baseline_is_scored_on_its_own_forecasts(tiny):
    ramp = pd.DataFrame({"all": 2.0 * np.arange(100)})
    with pytest.warns(UserWarning, match="baseline"):
        result = tiny(epochs=1, learning_rate=1e-9).backtest(ramp)
    assert result.metrics_by_step.baseline_bias.tolist() == [-2, -4, -6, -8, -10, -12]
    assert list(result.metrics.index) == ["all", "(all)"]


def test_a_series_shorter_than_the_season_is_scaled_by_its_steps():
    panel = to_panel(np.array([[0, np.nan], [1, np.nan], [4, 1], [7, 4]]))
    assert usual_change(panel, 2).tolist() == [5, 3]


@pytest.mark.parametrize(
    ("data", "forecast", "written"),
    [
        ([1200, 1350, 1410], 1334.567891234, 1334.57),
        ([20.5, 21.25, 29.0], 23.123456789, 23.1235),
        ([0, 0, 1], 0.004321987, 0.004),
        ([1e-12 / 3, 2e-12], 1.23456789123e-12, 1.234568e-12),
        ([1e9 + 1 / 3, 1e9 + 2], 1e9 + 0.5123456, 1e9 + 0.512346),
        ([1e-40, 3e-40], 1.23456789123e-40, 1.23456789123e-40),
        ([1 / 3, 1 / 3], 1 / 3, 1 / 3),
        ([0, 9], -1e-9, 0.0),
    ],
)
def test_a_written_forecast_keeps_the_digits_that_mean_something(data, forecast, written):
    decimals = digits.decimals(np.array([[np.nan, *data]], float))
    assert repr(digits.rounded(np.array([[forecast]]), decimals).item()) == repr(written)
