import copy
import pickle
import random

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal

from carnet import CarnetError, Forecaster


def to_long(wide):
    return wide.rename_axis("ds").reset_index().melt("ds", var_name="unique_id", value_name="y")


def test_the_forecast_is_the_real_future_in_the_original_units(series, fitted):
    future = series(606, noise=0).iloc[600:]
    result = fitted.predict()
    assert result.index.equals(future.index)
    assert list(result) == ["a", "b", "c"]
    np.testing.assert_allclose(result, future, atol=0.25)
    assert fitted.cycle_ == 24
    assert fitted.validation_.mse < 0.1
    assert {"candidate", "kept", "epoch", "train_loss", "val_mse"} <= set(fitted.history_[0])


def test_each_form_of_data_gets_the_same_numbers_in_its_own_form(series, fitted):
    wide, expected = series(), fitted.predict(level=[80])
    assert_frame_equal(fitted.predict(wide.reset_index(), [80]), expected.reset_index())
    with pytest.warns(UserWarning, match="price"):
        long = fitted.predict(to_long(wide).assign(price=1.0), [80])
    assert list(long) == ["unique_id", "ds", "CARNet", "CARNet-lo-80", "CARNet-hi-80"]
    np.testing.assert_array_equal(long[long.unique_id == "b"]["CARNet-hi-80"], expected["b-hi-80"])


def test_an_array_gets_an_array_or_with_a_level_a_frame(series, tiny):
    model = tiny().fit(series().to_numpy())
    assert isinstance(model.predict(), np.ndarray)
    assert model.predict().shape == (6, 3)
    np.testing.assert_array_equal(model.predict(level=[80]).iloc[:, ::3], model.predict())


def test_dropping_early_rows_and_reordering_leave_a_forecast_unchanged(series, fitted):
    data, expected = series(), fitted.predict()
    assert_frame_equal(fitted.predict(data.iloc[-29:]), expected)
    assert_frame_equal(fitted.predict(data[["c", "a", "b"]])[["a", "b", "c"]], expected)
    with pytest.warns(UserWarning):
        assert_frame_equal(fitted.predict(data.drop(data.index[-40]).iloc[-60:][::-1]), expected)


def test_the_phase_comes_from_the_timestamp(series, fitted):
    data, expected = series(), fitted.predict().to_numpy()
    np.testing.assert_array_equal(fitted.predict(data.shift(2 * 168, freq="h")), expected)
    assert np.abs(fitted.predict(data.shift(5, freq="h")).to_numpy() - expected).max() > 1e-3


def test_the_phase_follows_the_wall_clock_through_a_clock_change(series, tiny):
    model = tiny().fit(series(tz="Europe/Berlin"))
    winter = series(48, start="2024-02-05", tz="Europe/Berlin")
    summer = winter.set_axis(series(48, start="2024-07-01", tz="Europe/Berlin").index)
    np.testing.assert_array_equal(model.predict(summer), model.predict(winter))
    assert_frame_equal(model.predict(summer.tz_convert("Asia/Tokyo")), model.predict(summer))


def test_naive_and_zoned_stamps_mix_only_with_a_timezone(series, tiny, fitted):
    zoned = series(tz="Europe/Berlin")
    with pytest.raises(CarnetError, match="timezone"):
        fitted.predict(zoned)
    model = tiny(timezone="Europe/Berlin").fit(zoned)
    assert_frame_equal(model.predict(series()), model.predict())


@pytest.mark.parametrize("freq", ["s", "B", "W", "ME"])
def test_other_steps_continue_their_own_calendar(series, tiny, freq):
    data = series(126, freq=freq)
    assert tiny(epochs=1).fit(data.iloc[:120]).predict().index.equals(data.index[120:])


def test_targets_are_the_only_channels_forecast_and_scored(series, tiny):
    data = series()
    data["c"] = np.random.default_rng(1).normal(size=len(data))
    model = tiny(targets=["b", "a"]).fit(data)
    assert list(model.predict()) == ["b", "a"]
    assert model.validation_.mse < 0.15  # the noise alone has 1
    assert model.history_[-1]["val_mse"] < 0.15
    with pytest.raises(CarnetError, match="no channel 'z'"):
        tiny(targets="z").fit(data)


def test_the_papers_model_names_a_series_that_it_does_not_know(series, tiny):
    with pytest.raises(CarnetError, match="'extra'"):
        tiny(epochs=1).fit(series()).predict(series().assign(extra=1.0))


def test_the_callers_data_and_random_state_are_untouched(series, tiny, tmp_path):
    data = series()
    data.iloc[50, 0] = np.nan
    original = data.copy()

    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    before = states()
    tiny().fit(data).save(tmp_path / "model")
    Forecaster.load(tmp_path / "model").predict(data, level=[80])
    assert states() == before
    assert_frame_equal(data, original)


def test_the_seed_decides_the_result(series, tiny):
    first, again, other = (tiny(seed=seed).fit(series()).predict() for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_it_can_be_pickled_and_copied_after_use(fitted):
    expected = fitted.predict(level=80)
    assert_frame_equal(pickle.loads(pickle.dumps(fitted)).predict(level=80), expected)
    assert_frame_equal(copy.deepcopy(fitted).predict(level=80), expected)


@pytest.mark.parametrize(
    "bad", [{"horizon": 0}, {"horizon": 2.5}, {"cycle": -1}, {"recipe": "x"}, {"learning_rate": 0}]
)
def test_the_constructor_only_stores_and_fit_names_a_bad_setting(series, tiny, bad):
    model = tiny(**bad)
    assert not hasattr(model, "cycle_")
    with pytest.raises(CarnetError, match=next(iter(bad))):
        model.fit(series())


def test_too_little_history_is_refused(series, tiny):
    with pytest.raises(CarnetError, match=r"20 rows.* at least \d+"):
        Forecaster(24).fit(series(20))
    with pytest.raises(CarnetError, match="10 rows, but the model looks back 24"):
        tiny(epochs=1).fit(series(100)).predict(series(10))
    with pytest.raises(CarnetError, match="not fitted"):
        tiny().predict()
