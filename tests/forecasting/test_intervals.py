import copy
import math

import numpy as np
import pytest

from carnet import CarnetError
from carnet.forecasting.intervals import Calibration, Sampling


def test_a_width_is_the_conformal_order_statistic_of_its_own_step_and_channel():
    errors = np.random.default_rng(0).normal(size=(50, 2, 3)).astype(np.float32)
    errors[:10, 1, 2] = np.nan
    width = Calibration.of(errors).width(80)
    assert width[0, 0] == np.sort(np.abs(errors[:, 0, 0]))[math.ceil(51 * 0.8) - 1]
    assert width[1, 2] == np.sort(np.abs(errors[10:, 1, 2]))[math.ceil(41 * 0.8) - 1]


@pytest.mark.parametrize("level", [10, 60, 80, 85, 97.5])
def test_any_level_covers_its_share_of_new_errors(level):
    past, new = np.random.default_rng(0).normal(size=(2, 500, 10, 10))
    covered = np.abs(new) <= Calibration.of(past).width(level)
    assert covered.mean() == pytest.approx(level / 100, abs=0.015)


def test_the_sample_is_bounded_and_sees_every_phase():
    sampling = Sampling.plan(1_000_000, 96, 7, cycle=24)
    origins = sampling.origins(0, 999_999)
    assert len(origins) <= 1000
    assert len(set(origins[-sampling.size :] % 24)) == 24


def test_bands_nest_around_the_forecast(fitted):
    result = fitted.predict(level=[95, 80])
    ordered = result[["a-lo-95", "a-lo-80", "a", "a-hi-80", "a-hi-95"]].to_numpy()
    assert (np.diff(ordered) > 0).all()


@pytest.mark.parametrize("level", [0, 0.8, 100, "80", float("nan")])
def test_a_level_must_be_a_percentage(fitted, level):
    with pytest.raises(CarnetError, match="percentage"):
        fitted.predict(level=[level])


def test_a_level_that_the_sample_cannot_support_is_refused(fitted):
    with pytest.raises(CarnetError, match=r"99\.9 needs 999 past errors"):
        fitted.predict(level=99.9)


def test_a_channel_with_too_few_errors_gets_no_band_and_is_named(series, tiny):
    data = series()
    data.iloc[500:-2, 1] = np.nan
    model = tiny().fit(data)
    with pytest.warns(UserWarning, match="80% band of 'b'"):
        result = model.predict(level=80)
    assert result["b-lo-80"].isna().all()
    assert result[["b", "a-lo-80"]].notna().all(axis=None)


def test_recalibrating_follows_newer_errors_and_keeps_the_forecast(series, fitted):
    noisier = series(1000, noise=0.5)
    model = copy.deepcopy(fitted)
    before = model.predict(noisier, level=80)
    after = model.recalibrate(noisier).predict(noisier, level=80)
    assert after["a"].equals(before["a"])
    assert ((after["a-hi-80"] - after["a"]) > 2 * (before["a-hi-80"] - before["a"])).all()


def test_recalibrating_never_uses_the_rows_trained_on(series, fitted):
    model = copy.deepcopy(fitted).recalibrate(series())
    np.testing.assert_allclose(model.predict(level=80), fitted.predict(level=80), rtol=1e-6)
    with pytest.raises(CarnetError, match="later than the rows that the model was trained on"):
        model.recalibrate(series().iloc[:400])


def test_recalibrating_on_too_little_is_refused_and_keeps_the_old_sample(series, fitted):
    model, hollow = copy.deepcopy(fitted), series(3000)
    hollow.iloc[600:-3] = np.nan
    for data in (series(1000)[-31:], hollow):
        with pytest.raises(CarnetError, match="Give more"):
            model.recalibrate(data)
    assert model.predict(level=80).equals(fitted.predict(level=80))
