import numpy as np
import pandas as pd
import pytest

from carnet import CarnetError, Forecaster
from carnet.data import to_panel
from carnet.forecasting.fitting import prepare


def noise(rows, channels=1):
    return np.random.default_rng(0).normal(size=(rows, channels))


@pytest.mark.parametrize(("rows", "horizon"), [(4, 1), (6, 1), (6, 2), (10, 3), (20, 5)])
def test_a_handful_of_points_is_enough(rows, horizon):
    result = Forecaster(horizon, epochs=2).fit(noise(rows)).predict()
    assert result.shape == (horizon, 1)
    assert np.isfinite(result).all()


def test_two_hundred_daily_rows_beat_seasonal_naive():
    days = pd.date_range("2024-01-01", periods=200)
    weekend = (days.day_of_week > 4)[:, None]
    model = Forecaster(14, epochs=6).fit(pd.DataFrame(5 + 3 * weekend + 0.5 * noise(200, 2), days))
    assert model.cycle_ == 7
    assert model.validation_.mse < model.validation_.naive_mse


def test_a_random_walk_has_no_cycle_and_still_forecasts(tiny):
    walk = noise(400, 2).cumsum(0)
    model = tiny().fit(walk)
    assert model.cycle_ == 1
    assert np.abs(model.predict() - walk[-1]).max() < 6


def test_twenty_thousand_channels_get_a_small_model_batch_and_sample():
    job = prepare(Forecaster(24), to_panel(noise(500, 20_000)))
    assert job.config.d_model <= 64
    assert job.plan.batch_size == 1
    assert len(job.calibration_origins()) <= 50


@pytest.mark.parametrize(
    ("rows", "cycle", "lookbacks"),
    [(2000, 168, [96]), (2000, 756, [216]), (9000, 24, [96, 336]), (9000, 144, [288])],
)
def test_the_look_back_holds_two_days(rows, cycle, lookbacks):
    assert prepare(Forecaster(24, cycle=cycle), to_panel(noise(rows))).lookbacks == lookbacks


def test_the_cycle_and_scaler_see_only_the_training_rows(series):
    data = series().to_numpy(copy=True)
    data[:200] = noise(200, 3)
    job = prepare(Forecaster(6), to_panel(data), val_size=400)
    assert job.config.cycle == 1
    np.testing.assert_allclose(job.scaler.mean, data[:200].mean(0))
    np.testing.assert_allclose(job.scaler.deviation, data[:200].std(0))


@pytest.mark.parametrize("sizes", [{"d_model": 12}, {"heads": 3}, {"d_core": 20}])
def test_one_size_can_be_set_alone(sizes):
    config = prepare(Forecaster(6, **sizes), to_panel(noise(100))).config
    assert sizes.items() <= vars(config).items()


def test_a_job_too_large_for_memory_is_refused_with_its_cause(series):
    with pytest.raises(CarnetError, match=r"GB .* shorter cycle"):
        Forecaster(6, cycle=10**12).fit(series())
    seconds = series(freq="s")
    stray = seconds.rename(index={seconds.index[0]: pd.Timestamp("1970-01-01")})
    with pytest.raises(CarnetError, match="1970"):
        Forecaster(6).fit(stray)
