"""Awkward series, through a whole fit of each recipe."""

import numpy as np
import pandas as pd
import pytest
import torch

from carnet.data import Columns, to_panel
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.scaling import Scaler

pytestmark = pytest.mark.filterwarnings("ignore:The baseline")


@pytest.fixture(scope="module")
def awkward(series):
    wave = series()["a"] - 10
    data = wave.to_frame("plain")
    data["huge"], data["small"] = 1e9 + wave, 1e-9 * wave
    data["quiet"], data["constant"] = 1000 + 1e-3 * wave, 0.1
    data["solar"] = (wave - 0.2).clip(lower=0)
    data["late"] = wave.where(np.arange(len(wave)) > 350)
    data["very late"] = 1e6 * wave.where(np.arange(len(wave)) > 530)
    return data


@pytest.fixture(scope="module", params=["paper", "auto"])
def model(awkward, tiny, request):
    if request.param == "auto":
        return tiny(24, recipe="auto", epochs=2, lookback=96, learning_rate=None).fit(awkward)
    return tiny(24, epochs=5).fit(awkward)


@pytest.mark.parametrize(
    ("name", "centre", "scale"),
    [("huge", 1e9, 1), ("small", 0, 1e-9), ("quiet", 1000, 1e-3), ("late", 0, 1)],
)
def test_a_series_is_forecast_well_at_any_scale(model, series, name, centre, scale):
    expected = series(624, noise=0)["a"].iloc[600:] - 10
    assert ((model.predict()[name] - centre) / scale - expected).abs().mean() < 0.15


def test_a_series_that_starts_in_the_held_out_rows_keeps_its_scale(model):
    assert 1e5 < model.predict()["very late"].std() < 2e6


def test_a_constant_is_forecast_at_its_latest_value(model, awkward):
    assert (model.predict(level=80).filter(like="constant") == 0.1).all(axis=None)
    moved = model.predict(awkward.assign(constant=500.0))
    assert moved["constant"].to_numpy() == pytest.approx(500)
    assert moved["plain"].to_numpy() == pytest.approx(model.predict()["plain"], abs=1e-3)


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_data_that_is_all_constant_still_forecasts(tiny, recipe):
    assert (tiny(epochs=1, recipe=recipe).fit(np.full((100, 1), 3.0)).predict() == 3).all()


def test_only_a_series_that_is_never_negative_has_a_floor(model):
    result = model.predict(level=80)
    assert result["solar"].min() >= result["solar-lo-80"].min() == 0
    assert result["plain"].min() < -0.5


def test_a_measure_that_falls_towards_zero_may_cross_it_and_a_count_may_not(awkward):
    falling = np.linspace(100, 1, len(awkward))
    values = np.c_[awkward["solar"] + 1e-3, falling, falling.round()]
    assert Scaler.measure(to_panel(values)).floor.tolist() == [0, -np.inf, 0]


def test_a_series_with_no_value_in_its_look_back_is_named_and_left_empty(model, awkward):
    data = awkward.copy()
    data.iloc[-model.lookback_ :, 0] = np.nan
    with pytest.warns(UserWarning, match="forecast of 'plain' empty"):
        result = model.predict(data, level=80)
    assert list(result.columns[result.isna().any()]) == ["plain", "plain-lo-80", "plain-hi-80"]
    assert result["plain"].isna().all()


def test_the_papers_model_fills_a_gap_from_the_past(awkward, tiny):
    model, gappy = tiny(24, epochs=1).fit(awkward), awkward.copy()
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
    model = tiny(1, cycle=24, epochs=5, precision="fp32").fit(data)
    best = min(epoch["val_mse"] for epoch in model.history_)
    assert best == pytest.approx(model.validation_.mse, rel=1e-4)


def test_negative_values_in_the_look_back_lift_the_floor(model, awkward):
    result = model.predict(awkward.assign(solar=awkward["solar"] - 5), level=80)
    assert (result["solar-hi-80"] < -3).all()
    assert (result["solar-lo-80"] < result["solar-hi-80"]).all()


def test_a_negligible_negative_value_neither_removes_nor_lifts_the_floor(model, awkward):
    data = awkward.copy()
    data.loc[data.index[-5], "solar"] = -1e-4
    assert Scaler.measure(to_panel(data[["solar"]])).floor == 0
    assert model.predict(data, level=80)["solar-lo-80"].min() == 0


def test_a_constant_that_moves_gets_honest_bands_or_none(model, awkward):
    moved = awkward.assign(constant=awkward["plain"])
    if model.recipe == "auto":
        result = model.predict(moved, level=80)
        assert (result["constant-hi-80"] - result["constant-lo-80"]).between(0.1, 1).all()
        return
    with pytest.warns(UserWarning, match="bands of 'constant' empty: constant"):
        result = model.predict(moved, level=80)
    assert list(result.columns[result.isna().any()]) == ["constant-lo-80", "constant-hi-80"]


@pytest.mark.parametrize(
    ("changes", "masked"),
    [
        ({50: 1e6}, [50]),
        ({50: -1e6, 51: 5e5}, [50, 51]),
        ({50: 999999, 150: 999999, 250: 999999}, [50, 150, 250]),
        ({50: 1500}, []),
        ({row: 1e4 + row for row in range(0, 400, 50)}, []),
        ({row: 1e4 + row for row in range(390, 400)}, []),
    ],
)
def test_only_lone_values_far_beyond_the_rest_are_wild(changes, masked):
    values = np.random.default_rng(0).normal(100, 5, 400)
    values[list(changes)] = list(changes.values())
    panel = to_panel(values)
    assert (
        np.flatnonzero(np.isnan(Scaler.measure(panel).clean(panel).values.data)).tolist() == masked
    )


def test_a_leap_after_the_fit_is_believed_from_its_third_row():
    values = np.random.default_rng(0).normal(100, 5, 400)
    scaler, later = Scaler.measure(to_panel(values)), to_panel(np.r_[values, 1000 * values[:9]])
    assert np.flatnonzero(np.isnan(scaler.clean(later).values.data)).tolist() == [400, 401]


def test_categories_become_flags_and_a_constant_input_is_left_out():
    rows = pd.DataFrame(
        {"y": 1.0, "sky": list("aaabbc") * 5, "same": 7.0, "open": [True, False] * 15}
    )
    panel = to_panel(rows, Columns.of(known=["sky", "same", "open"]))
    coding = Coding.measure(panel.known, panel.known_columns)
    inputs = coding(torch.from_numpy(panel.known.data))
    assert coding.source.tolist() == [0, 0, 2]
    assert (inputs[:6] > 0).int().T.tolist() == [[0, 0, 0, 1, 1, 0], [0] * 5 + [1], [1, 0] * 3]
