"""Ordinary data on which a forecaster with no settings must be right."""

import numpy as np
import pandas as pd
import pytest

from carnet import Forecaster

pytestmark = pytest.mark.filterwarnings("ignore:The baseline")
QUICK = {"epochs": 2}


def hourly(days, level=100.0, seed=0, names="ab"):
    time = pd.date_range("2024-01-01", periods=24 * days, freq="h", name="time")
    wave = 5 * np.sin(2 * np.pi * time.hour.to_numpy() / 24)[:, None]
    noise = np.random.default_rng(seed).normal(size=(len(time), len(names)))
    return pd.DataFrame(level + wave + noise, time, list(names))


def daily(**columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range("2022-01-01", periods=len(frame), name="day"))


def error(forecast, truth):
    return (forecast[truth.columns] - truth.loc[forecast.index]).abs().mean()


@pytest.fixture(scope="module")
def rows():
    return hourly(71)


@pytest.fixture(scope="module")
def model(rows):
    return Forecaster(24, **QUICK).fit(rows[: 24 * 40])


@pytest.mark.parametrize("days", [29, 3])
def test_a_new_level_is_followed(model, rows, days):
    moved = rows[: 24 * (40 + days)].copy()
    moved.iloc[24 * 40 :] += 200
    assert model.predict(moved).mean().to_numpy() == pytest.approx(300, abs=3 if days > 3 else 30)


def test_the_papers_model_without_instance_norm_follows_a_new_level(rows, tiny):
    raw = tiny(24, instance_norm=False).fit(rows[: 24 * 40])
    assert raw.predict(rows + 200).mean().to_numpy() == pytest.approx(300, abs=3)
    assert raw.predict(rows).mean().to_numpy() == pytest.approx(100, abs=1)


@pytest.mark.parametrize("row", [-1, -5, -200])
def test_a_wild_value_in_the_look_back_is_named_and_does_no_harm(model, rows, row):
    spoilt = rows[:-24].copy()
    spoilt.iloc[row, 0] = 9999
    with pytest.warns(UserWarning, match="1 lone value of 'a' as missing, such as 9999"):
        result = model.predict(spoilt)
    assert (error(result, rows) < 1.1 * error(model.predict(rows[:-24]), rows)).all()


@pytest.mark.parametrize("row", [-1, -5, -200])
def test_a_spike_too_small_to_be_masked_is_named_and_does_little_harm(model, rows, row):
    spoilt = rows[:-24].copy()
    spoilt.iloc[row, 0] = 2000
    with pytest.warns(UserWarning, match="1 spike in 'a', such as 2000 at 2024-03"):
        result = model.predict(spoilt)
    assert (error(result, rows) < 1.5 * error(model.predict(rows[:-24]), rows)).all()


def test_a_wild_value_among_the_training_rows_is_as_if_missing(rows):
    spoilt, blank = rows[:500].copy(), rows[:500].copy()
    spoilt.iloc[300, 0], blank.iloc[300, 0] = 999999, np.nan
    with pytest.warns(UserWarning, match="999999"):
        result = Forecaster(24, epochs=1).fit(spoilt).predict(level=80)
    assert result.equals(Forecaster(24, epochs=1).fit(blank).predict(level=80))


@pytest.mark.filterwarnings("error")
def test_peaks_that_recur_are_data():
    rows = hourly(30, level=10).abs()
    rows.loc[rows.index.hour == 18] *= 100
    result = Forecaster(24, epochs=1).fit(rows).predict()
    peak = rows[rows.index.hour == 18].mean()
    assert result.iloc[18].to_numpy() == pytest.approx(peak.to_numpy(), rel=0.15)
    assert result.drop(result.index[18]).max(axis=None) < 25


def test_empty_dated_rows_at_the_end_do_not_delay_the_forecast(model, rows):
    padded = rows.copy()
    padded.iloc[-24:] = np.nan
    assert model.predict(padded).equals(model.predict(rows[:-24]))


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_silent_series_is_named_and_gets_wider_bands(rows, tiny, recipe):
    walk = np.random.default_rng(1).normal(size=rows.shape).cumsum(0)
    rows = rows + walk
    model = Forecaster(24, epochs=3) if recipe == "auto" else tiny(24, lookback=96)
    model.fit(rows[: 24 * 40])
    held, widths = [], []
    for end in range(24 * 46, len(rows) - 24, 40):
        silent = rows[:end].copy()
        silent.iloc[-90:, 0] = np.nan
        with pytest.warns(UserWarning, match="No value in the last 90 rows of 'a'"):
            result = model.predict(silent, level=80)
        usual = model.predict(rows[:end], level=80)
        held.append(rows.a[result.index].between(result["a-lo-80"], result["a-hi-80"]).mean())
        widths.append([(each["a-hi-80"] - each["a-lo-80"]).mean() for each in (result, usual)])
    assert np.divide(*np.mean(widths, 0)) > 1.5
    assert np.mean(held) > 0.65


def test_four_years_of_growing_monthly_data_beat_seasonal_naive():
    months = pd.date_range("1949-01-01", periods=60, freq="MS")
    season = np.tile([0.9, 0.88, 1.0, 0.97, 0.98, 1.1, 1.23, 1.22, 1.06, 0.92, 0.8, 0.9], 5)
    noise = np.random.default_rng(0).normal(1, 0.025, 60)
    rows = pd.DataFrame({"y": (120 + 2 * np.arange(60)) * season * noise}, months)
    model = Forecaster(3).fit(rows[:48])
    assert (model.cycle_, model.state_.facts().seasons) == (12, ("year",))
    errors = [error(model.predict(rows[:end]), rows).y for end in range(48, 58)]
    assert np.mean(errors) < 0.5 * rows.y.diff(12).abs()[48:].mean()


def test_a_band_holds_its_share_at_every_hour():
    time = pd.date_range("2024-01-01", periods=24 * 200, freq="h")
    usual = 3 + 400 * np.exp(-0.5 * ((time.hour.to_numpy()[:, None] - [8, 17]) / 1.5) ** 2).sum(1)
    noise = np.random.default_rng(0).lognormal(0, 0.3, (len(time), 4))
    rows = pd.DataFrame(usual[:, None] * noise, time, list("abcd"))
    found = Forecaster(24, epochs=6).cross_validation(rows, 100, level=80)
    held = sum(found[f"{n}-truth"].between(found[f"{n}-lo-80"], found[f"{n}-hi-80"]) for n in rows)
    by_hour = (held.to_numpy() / 4).reshape(-1, 24).mean(0)
    assert by_hour.min() > 0.7
    assert by_hour.max() < 0.9


def test_a_product_that_starts_late_and_grows_follows_its_own_history():
    random, days = np.random.default_rng(0), np.arange(414)
    rows = daily(**{f"old {n}": 100 + random.normal(0, 5, 414) for n in range(5)})
    rows["new"] = np.where(days < 340, np.nan, 5.0 * (days - 335) + random.normal(0, 5, 414))
    result = Forecaster(14).fit(rows[:400]).predict()
    assert error(result, rows)["new"] < 0.1 * rows["new"].iloc[-1]
    assert result["new"].iloc[-1] > rows["new"].iloc[399]


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_counts_of_at_least_one_get_no_negative_band(recipe):
    counts = 1 + np.random.default_rng(0).geometric(0.15, (2, 300))
    model = Forecaster(7, recipe=recipe, **QUICK).fit(daily(a=counts[0], b=counts[1]))
    assert model.predict(level=99).min(axis=None) >= 0


def test_the_point_forecast_is_the_mean_and_zero_can_be_a_quantile():
    random = np.random.default_rng(0)
    sales = (random.random((30, 200)) < 0.25) * random.poisson(8, (30, 200))
    result = Forecaster(7, epochs=6).fit(
        daily(**dict(zip(map(str, range(30)), sales, strict=True)))
    )
    result = result.predict(quantiles=[0.5, 0.9])
    assert result[list(map(str, range(30)))].mean(axis=None) == pytest.approx(2, rel=0.15)
    assert result.filter(like="q0.5").mean(axis=None) < 0.2
    assert result.filter(like="q0.9").mean(axis=None) > 6


def test_quantiles_never_cross(model):
    wanted = [0.0001, 0.003, 0.01, 0.1, 0.25, 0.5, 0.55, 0.9, 0.999]
    result = model.predict(quantiles=wanted)[[f"a-q{each}" for each in wanted]]
    assert (np.diff(result, axis=1) > 0).all()


def test_a_known_input_moves_the_forecast_and_a_past_one_warns_of_it():
    random = np.random.default_rng(0)
    offer, lead = random.random(900) < 0.2, random.normal(size=903)
    rows = daily(
        y=50 + 20 * offer + 6 * lead[:-3] + random.normal(size=900), offer=offer, lead=lead[3:]
    )
    model = Forecaster(3, known=["offer"], past=["lead"])
    found = model.cross_validation(rows, 40)
    assert (found.y - found["y-truth"]).abs().mean() < 2.5  # 4.9 without the lead, 8 without both


def test_the_same_day_of_earlier_years_is_seen():
    rows = daily(y=100 + np.random.default_rng(0).normal(0, 2, 4 * 365))
    rows.loc[(rows.index.month == 12) & (rows.index.day > 10), "y"] += 30
    result = Forecaster(28).fit(rows[:"2025-11-30"]).predict().y
    assert result["2025-12-16":].mean() > result[:"2025-12-05"].mean() + 15


def test_series_may_share_no_dates_and_be_a_few_rows_long():
    random, parts = np.random.default_rng(0), []
    for number, length in enumerate([1, 3, 8, *[40] * 5]):
        months = pd.date_range(f"{1950 + 8 * number}-01-01", periods=length, freq="MS")
        values = 10.0**number * random.normal(1, 0.02, length)
        parts.append(pd.DataFrame({"unique_id": number, "ds": months, "y": values}))
    with pytest.warns(UserWarning, match="its own last row"):
        result = Forecaster(6, **QUICK).fit(pd.concat(parts)).predict(level=80)
    assert (result.CARNet / 10.0**result.unique_id).between(0.8, 1.25).all()
    assert (result["CARNet-lo-80"] < result["CARNet-hi-80"]).all()


def test_the_band_of_a_lone_short_series_holds_about_its_share():
    held = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        rows = daily(y=100 + random.normal(size=7 + seed).cumsum())
        truths = rows.y.iloc[-1] + random.normal(size=(500, 3)).cumsum(1)
        _, low, high = Forecaster(3).fit(rows).predict(level=80).to_numpy().T
        held.append(((low <= truths) & (truths <= high)).mean())
    assert np.mean(held) == pytest.approx(0.8, abs=0.1)


def test_a_season_that_has_not_come_twice_must_begin_to_repeat_and_is_still_doubted():
    random = np.random.default_rng(0)
    noise, week = random.normal(100, 1, 12), np.resize([0, 9, 3, -6, 12, -9, 6], 14)
    assert not Forecaster(2, **QUICK).fit(daily(y=noise)).state_.facts().seasons
    rows = daily(y=100 + week[:9] + 0.01 * noise[:9])
    mean, low, high = Forecaster(5, **QUICK).fit(rows).predict(level=80).to_numpy().T
    assert np.corrcoef(mean, week[9:])[0, 1] > 0.9
    assert (high - low > week.std()).all()
