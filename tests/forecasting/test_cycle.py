import os
from pathlib import Path

import numpy as np
import pytest

from carnet import read_series
from carnet.data import to_panel
from carnet.forecasting.cycle import find_cycle

DATA = Path(os.environ.get("CARNET_DATA", Path(__file__).parents[3] / "shared" / "data"))
HOURS = (24, 168)


def noise(rows, channels=3, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, channels))


def wave(rows, period):
    return np.sin(2 * np.pi * np.arange(rows)[:, None] / period + np.arange(3))


@pytest.mark.parametrize("calendar", [HOURS, ()])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_day_becomes_a_week_only_when_weekdays_differ(calendar, spread):
    daily = wave(1680, 24) + spread * noise(1680)
    weekend = np.arange(1680)[:, None] // 24 % 7 > 4
    assert find_cycle(daily, calendar) == 24
    assert find_cycle(daily + 0.5 * weekend, calendar) == 168


@pytest.mark.parametrize("calendar", [HOURS, ()])
@pytest.mark.parametrize("rows", [900, 1430])
def test_noiseless_patterns_give_their_exact_cycle(calendar, rows):
    weekend = np.arange(rows)[:, None] // 24 % 7 > 4
    assert find_cycle(wave(rows, 24) + 0.5 * wave(rows, 168), calendar) == 168
    assert find_cycle(wave(rows, 24) * (1 - 0.5 * weekend), calendar) == 168
    assert find_cycle(wave(rows, 24) + wave(rows, 1000), calendar) == 24


@pytest.mark.parametrize("period", [5, 17, 37, 100, 250])
def test_a_period_that_no_calendar_suggests_is_found(period):
    assert find_cycle(wave(3000, period) + 0.3 * noise(3000), HOURS) == period


@pytest.mark.parametrize("rows", [3, 6, 40, 160, 3000])
@pytest.mark.parametrize("channels", [1, 4])
def test_noise_walks_and_trends_have_no_cycle(rows, channels):
    growth = np.exp(np.linspace(0, 6, rows))[:, None]
    for seed in range(5):
        steps = noise(rows, channels, seed)
        for values in (steps, steps.cumsum(0), steps.cumsum(0).cumsum(0), steps + growth):
            assert find_cycle(values, (7, *HOURS)) == 1


def test_constant_empty_and_straight_channels_have_no_cycle():
    line = (0.1 * np.arange(500)).astype(np.float32)
    assert find_cycle(np.c_[np.ones(500), np.full(500, np.nan), line], HOURS) == 1


def test_a_cycle_survives_a_trend_gaps_and_a_wild_value():
    values = wave(1200, 24) + 0.2 * noise(1200) + 0.05 * np.arange(1200)[:, None]
    values[np.random.default_rng(1).random(values.shape) < 0.2] = np.nan
    values[500] = 1e9
    assert find_cycle(values, HOURS) == 24


def test_a_week_is_found_in_few_rows_of_very_many_channels():
    assert find_cycle(wave(160, 7)[:, :1] + noise(160, 20_000), (7, 365)) == 7


@pytest.mark.parametrize(
    ("name", "cycle"),
    [
        ("ETTh1.csv.gz", 24),
        ("ETTm1.csv.gz", 96),
        ("weather.csv.gz", 144),
        ("solar_74_days.parquet", 144),
        ("nyc_taxi_od.csv.gz", 168),
        ("hangzhou_metro.csv.gz", 756),
    ],
)
def test_real_series_give_their_known_cycles(name, cycle):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in {DATA}")
    panel = to_panel(read_series(DATA / name))
    calendar = panel.clock.cycles() if panel.clock else ()
    assert find_cycle(panel.dense()[: int(0.7 * len(panel))], calendar) == cycle


@pytest.mark.parametrize(("day", "days"), [(1440, 7), (1440, 6), (288, 4), (288, 3.4), (144, 3.4)])
def test_a_few_turns_of_a_long_smooth_calendar_cycle_are_enough(day, days):
    rows, calendar = int(day * days), (day // 24, day, 7 * day)
    assert find_cycle(15 * wave(rows, day) + noise(rows), calendar) == day
    for seed in range(3):
        assert find_cycle(noise(rows, 1, seed), calendar) == 1
        assert find_cycle(noise(rows, 1, seed).cumsum(0), calendar) == 1
