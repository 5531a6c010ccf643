"""The default recipe's training, and a fitted model's life after it."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

from carnet import CarnetError, Forecaster
from carnet.data import to_panel
from carnet.forecasting import fitting, predicting
from carnet.forecasting.dense import Dense
from carnet.forecasting.recipes import learning
from carnet.forecasting.scoring import windows

pytestmark = pytest.mark.filterwarnings("ignore:The baseline|New to the model|Absent from")
SMALL = {"epochs": 2, "batch_size": 4}


@pytest.fixture(scope="module")
def rows():
    random, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=220, name="day")
    week = 1 + 0.3 * random.normal(size=(7, 48)).clip(-2, 2)[days.day_of_week]
    level = 10 ** random.uniform(0, 3, 48) * np.exp(random.normal(0, 0.01, (220, 48)).cumsum(0))
    return pd.DataFrame(level * week * random.normal(1, 0.05, (220, 48)), days).add_prefix("s")


@pytest.fixture(scope="module")
def model(rows):
    return Forecaster(7, **SMALL).fit(rows.iloc[:180, :36])


def loss(model, rows, names):
    found = pd.concat(model.predict(rows[:end]) for end in range(199, 214, 7))[names]
    return (found / rows.loc[found.index, names] - 1).abs().mean(axis=None)


@pytest.mark.parametrize("stop", [1, 3])
def test_a_resumed_fit_is_the_unbroken_one(model, rows, tmp_path, stop):
    calls = []

    def interrupt(*progress):
        calls.append(progress)
        if len(calls) > stop:
            raise KeyboardInterrupt

    panel = to_panel(rows.iloc[:180, :36])
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(fitting.prepare(Forecaster(7, **SMALL), panel), tmp_path, interrupt)
    with pytest.raises(CarnetError, match="other data or settings"):
        Forecaster(7, **SMALL).fit(rows.iloc[1:180, :36], checkpoint=tmp_path)
    resumed = []
    state = fitting.fit(
        fitting.prepare(Forecaster(7, **SMALL), panel), tmp_path, lambda *each: resumed.append(each)
    )
    assert resumed[0] == calls[-1]
    assert Forecaster(7).adopt(state).predict(level=80).equals(model.predict(level=80))


def test_members_are_chosen_without_the_held_out_rows_and_then_learn_them(rows, monkeypatch):
    latest, example = {}, learning.Lessons.example

    def watched(lessons, drawn, steps):
        found = example(lessons, drawn, steps)
        ticks = (drawn[1].flatten() + steps[:, None])[found.weight > 0]
        if lessons.sampler.rehearse:
            latest[lessons.held] = max(latest.get(lessons.held, 0), int(ticks.max()))
        return found

    monkeypatch.setattr(learning.Lessons, "example", watched)
    Forecaster(7, epochs=1, batch_size=32).fit(rows.to_numpy()[:100, :2], val_size=20)
    assert latest == {20: 79, 0: 99}


def test_a_forecast_reads_nothing_after_its_cutoff(model, rows):
    state, origins = model.state_, np.full((1, 36), 150) + model.state_.recent.ends - 180
    changed = rows.iloc[:180, :36].copy()
    changed.iloc[150:] *= -3
    first, second = (
        windows.run(state.pipeline, to_panel(each), state.roster, origins, state.parallel)
        for each in (rows.iloc[:180, :36], changed)
    )
    assert torch.equal(first.quantiles, second.quantiles)
    assert torch.equal(first.floor, second.floor)


def test_the_callers_default_type_and_autocast_change_nothing(model, rows):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.no_grad():
            result = Forecaster(7, **SMALL).fit(rows.iloc[:180, :36]).predict()
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(result, model.predict(), rtol=0.02)


def test_dropout_is_a_setting_that_acts(model, rows):
    other = Forecaster(7, embedding_dropout=0.5, **SMALL).fit(rows.iloc[:180, :36])
    assert other.history_[0]["val_loss"] == model.history_[0]["val_loss"]
    assert other.history_[-1]["val_loss"] != model.history_[-1]["val_loss"]


def test_new_series_are_forecast_about_as_well_as_fitted_ones(model, rows):
    new = list(rows.columns[36:])
    assert loss(model, rows[new], new) < 1.1 * loss(
        Forecaster(7, **SMALL).fit(rows[:180]), rows, new
    )


def test_one_series_alone_gets_about_its_forecast_among_all(model, rows):
    alone, among = (model.predict(each)["s3"] for each in (rows[["s3"]], rows.iloc[:, :36]))
    assert alone.to_numpy() == pytest.approx(among.to_numpy(), rel=0.01)


def test_a_warm_start_takes_new_series_and_few_steps(model, rows, monkeypatch):
    steps, adam, names = [], learning.adam, list(rows.columns)
    monkeypatch.setattr(learning, "adam", lambda *given: steps.append(adam(*given)))
    cold = Forecaster(7, **SMALL).fit(rows[:198])
    cold_steps, before = len(steps), model.predict(level=80)
    warm = Forecaster(7, **SMALL).fit(rows[:198], start_from=model)
    assert 0 < len(steps) - cold_steps < cold_steps / 3
    assert loss(warm, rows, names) < 1.03 * loss(cold, rows, names)
    assert model.predict(level=80).equals(before)


def test_a_model_of_another_kind_is_no_start(model, rows, tiny):
    with pytest.warns(UserWarning, match="Trained afresh, since the model .* another kind"):
        tiny(7, epochs=1).fit(rows.iloc[:, :36], start_from=model)


def test_a_model_of_a_much_shorter_history_is_no_start(rows):
    early = Forecaster(7, epochs=1).fit(rows.iloc[:20, :2])
    with pytest.warns(UserWarning, match="much shorter history"):
        assert Forecaster(7, epochs=1).fit(rows.iloc[:, :2], start_from=early).lookback_ == 112


def test_only_a_model_that_never_had_many_values_expects_to_need_wider_bands(model, rows, tmp_path):
    def prior(data, start=None):
        Forecaster(7, epochs=1).fit(data, start_from=start).save(tmp_path / "model")
        return Forecaster.load(tmp_path / "model").state_.roster.calibration.prior

    assert prior(rows.iloc[:20, :1]) > 0
    assert prior(rows.iloc[:20, :20], tmp_path / "model") == 0
    assert prior(rows.iloc[160:180, :1], model) == 0


def test_an_update_forecasts_one_window_for_each_new_row(model, rows, monkeypatch):
    counts, gather = [], windows.Pipeline.forward

    def counting(pipeline, tracks, cutoffs, parallel):
        counts.append(cutoffs.series.numel())
        return gather(pipeline, tracks, cutoffs, parallel)

    monkeypatch.setattr(windows.Pipeline, "forward", counting)
    updated = copy.deepcopy(model).update(rows.iloc[180:183, :36])
    assert sum(counts) == 3 * 36
    assert not np.array_equal(
        *(each.state_.roster.calibration.stretch for each in (model, updated))
    )


def test_recalibrating_changes_the_bands_alone_and_only_once(model, rows):
    noisy = rows.iloc[:, :36].copy()
    noisy.iloc[180:] *= np.random.default_rng(1).lognormal(0, 0.5, (40, 36))
    renewed = copy.deepcopy(model).recalibrate(noisy)
    before, after = model.predict(level=80), renewed.predict(level=80)
    assert after["s0"].equals(before["s0"])
    assert (after["s0-hi-80"] > before["s0-hi-80"]).all()
    assert renewed.recalibrate(noisy).predict(level=80).equals(after)


@pytest.mark.parametrize("group", [100, 8])
def test_the_dense_module_is_predict(model, rows, group, monkeypatch):
    monkeypatch.setattr(windows.Pipeline, "most_windows", group)
    data = rows.iloc[:, :36].copy()
    data.iloc[-3, 0], data.iloc[-9, 1], data.iloc[-2, 2] = np.nan, 1e9, -9999
    window = torch.tensor(data.to_numpy()[None, -model.lookback_ :])
    with torch.no_grad():
        found = Dense(model.state_)(window, torch.tensor(to_panel(data).ends[:1]))
    with pytest.warns(UserWarning, match="as missing"):
        np.testing.assert_allclose(found[0], model.predict(data), rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_any_series_with_a_recent_value_gets_ordered_quantiles_of_its_own_size(model, rows):
    random, shape = np.random.default_rng(0), (len(rows), 400)
    values = random.standard_cauchy(shape) ** random.integers(1, 3, 400)
    values *= random.random(shape) < random.random(400) ** 2
    values = np.where(random.random(400) < 0.3, values.cumsum(0), values)
    values = (values + random.choice([0, 0, 1, 1e6], 400)) * 10.0 ** random.integers(-30, 30, 400)
    missing = random.random(shape) < random.choice([0, 0.1, 0.97], 400)
    missing |= np.arange(len(rows))[:, None] < random.choice([0, 150, 215, 219], 400)
    missing[random.integers(205, len(rows), (3, 400)), np.arange(400)] = False
    data = np.where(missing, np.nan, values)
    found = predicting.forecast(model.state_, to_panel(data), [0.1, 0.5, 0.9])
    low, median, high = found.quantiles.values()
    assert (low <= median).all()
    assert (median <= high).all()
    size = np.nanmax(np.abs(data), 0)[:, None]
    assert (np.abs(found.mean) <= 10 * np.where(size > 0, size, 1)).all()
