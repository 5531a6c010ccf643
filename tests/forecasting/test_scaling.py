"""Awkward channels, through a whole fit."""

import numpy as np
import pytest

from carnet.forecasting.scaling import Scaler


@pytest.fixture(scope="module")
def awkward(series):
    wave = series()["a"] - 10
    data = wave.to_frame("plain")
    data["huge"], data["small"] = 1e9 + wave, 1e-9 * wave
    data["quiet"], data["constant"] = 1000 + 1e-3 * wave, 0.1
    data["solar"] = wave.clip(lower=0)
    data["late"] = wave.where(np.arange(len(wave)) > 350)
    data["very late"] = 1e6 * wave.where(np.arange(len(wave)) > 530)
    return data


@pytest.fixture(scope="module")
def model(awkward, tiny):
    return tiny(24, epochs=5).fit(awkward)


@pytest.mark.parametrize(
    ("name", "centre", "scale"),
    [("huge", 1e9, 1), ("small", 0, 1e-9), ("quiet", 1000, 1e-3), ("late", 0, 1)],
)
def test_a_channel_is_forecast_well_at_any_scale(model, series, name, centre, scale):
    expected = series(624, noise=0)["a"].iloc[600:] - 10
    assert ((model.predict()[name] - centre) / scale - expected).abs().mean() < 0.15


def test_a_channel_that_starts_in_the_held_out_rows_keeps_its_scale(model):
    assert 1e5 < model.predict()["very late"].std() < 2e6


def test_a_constant_channel_is_forecast_at_its_latest_value(model, awkward):
    assert (model.predict(level=80).filter(like="constant") == 0.1).all(axis=None)
    moved = model.predict(awkward.assign(constant=1e12))
    assert (moved["constant"] == 1e12).all()
    assert moved["plain"].equals(model.predict()["plain"])


def test_data_that_is_all_constant_still_forecasts(tiny):
    assert (tiny(epochs=1).fit(np.full((100, 1), 3.0)).predict() == 3).all()


def test_only_a_channel_that_rests_on_zero_has_a_floor(model):
    result = model.predict(level=80)
    assert result["solar"].min() == result["solar-lo-80"].min() == 0
    assert result["plain"].min() < -0.5


def test_lingering_near_zero_is_a_floor_and_falling_towards_it_is_not(awkward):
    values = np.c_[awkward["solar"] + 1e-3, np.linspace(100, 0, len(awkward))]
    assert Scaler.fit(values, 500).floor.tolist() == [0, -np.inf]


def test_a_channel_with_no_value_in_its_look_back_is_named_and_left_empty(model, awkward):
    data = awkward.copy()
    data.iloc[-24:, 0] = np.nan
    with pytest.warns(UserWarning, match="forecast of 'plain' empty"):
        result = model.predict(data, level=80)
    assert list(result.columns[result.isna().any()]) == ["plain", "plain-lo-80", "plain-hi-80"]
    assert result["plain"].isna().all()


def test_a_gap_is_filled_from_the_past(model, awkward):
    gappy = awkward.copy()
    gappy.iloc[-26:-10, 0] = np.nan
    assert model.predict(gappy).equals(model.predict(gappy.ffill()))


def test_a_marker_is_missing_and_reported(series, tiny):
    marked, blank = series(), series()
    marked.iloc[[100, 550, 597], 1], blank.iloc[[100, 550, 597], 1] = -9999, np.nan
    with pytest.warns(UserWarning, match="-9999"):
        model = tiny().fit(marked)
    with pytest.warns(UserWarning, match="-9999"):
        assert model.predict(marked).equals(tiny().fit(blank).predict())


def test_missing_cells_count_in_neither_loss_nor_score(series, tiny):
    data = series()
    data.loc[np.isin(data.index.hour, range(6, 13))] = np.nan  # filling makes these far too high
    model = tiny(1, cycle=24, epochs=5).fit(data)
    windows = model.state_.calibration.counts
    assert (windows == data.iloc[-90:].count().to_numpy()).all()
    best = min(epoch["val_mse"] for epoch in model.history_)
    assert best == pytest.approx(model.validation_.mse, rel=1e-4)


def test_negative_values_in_the_look_back_lift_the_floor(model, awkward):
    result = model.predict(awkward.assign(solar=awkward["solar"] - 50), level=80)
    assert (result["solar-hi-80"] < -45).all()
    assert (result["solar-lo-80"] < result["solar"]).all()


def test_a_negligible_negative_value_neither_removes_nor_lifts_the_floor(model, awkward):
    data = awkward.copy()
    data.loc[data.index[-5], "solar"] = -1e-4
    assert Scaler.fit(data[["solar"]].to_numpy(), 500).floor == 0
    assert model.predict(data, level=80)["solar-lo-80"].min() == 0


def test_a_constant_channel_that_moves_gets_no_band_and_is_named(model, awkward):
    with pytest.warns(UserWarning, match="80% band of 'constant' empty: constant"):
        result = model.predict(awkward.assign(constant=awkward["plain"]), level=80)
    assert list(result.columns[result.isna().any()]) == ["constant-lo-80", "constant-hi-80"]
