import numpy as np
import pandas as pd
import pytest

from carnet import Forecaster
from carnet.data import to_panel
from carnet.forecasting.scoring.baseline import Baseline

pytestmark = pytest.mark.filterwarnings("ignore:The baseline")
HOURS = pd.date_range("2024-01-01", periods=24 * 7 * 6, freq="h")
NOISE = np.random.default_rng(0).normal(size=len(HOURS))
DAY = 5 * np.sin(2 * np.pi * HOURS.hour.to_numpy() / 24)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (0.05 * DAY + NOISE.cumsum(), "the last value"),
        (DAY + NOISE, "the mean of the same time in recent (day|week)s"),
        (NOISE.reshape(-1, 24).cumsum(0).ravel() * 5, "the same time the day before"),
        (NOISE.reshape(-1, 168).cumsum(0).ravel() * 5, "the same time last week"),
    ],
)
def test_the_baseline_is_the_best_simple_rule_whatever_cycle_is_set(tiny, values, name):
    model = tiny(epochs=1, cycle=24).fit(pd.DataFrame({"y": values}, HOURS))
    assert pd.Series(model.validation_.naive_name).str.fullmatch(name).all()


def test_it_repeats_whole_seasons_and_else_the_last_value():
    panel, widths = to_panel(np.arange(10.0)), np.zeros((8, 5))
    origins = np.array([[10], [2]])
    last, mean = (
        Baseline("", 3, repeats, widths).point(panel, origins)[..., 0].T for repeats in (1, 2)
    )
    assert last.tolist() == [[7, 8, 9, 7, 8], [1, 0, 1, 1, 0]]
    assert mean[0].tolist() == [5.5, 6.5, 7.5, 5.5, 6.5]


def test_its_bands_hold_their_share_and_the_default_beats_it():
    result = Forecaster(6, epochs=2).backtest(pd.DataFrame({"y": DAY + NOISE}, HOURS), 60, level=80)
    scores = result.metrics.iloc[-1]
    assert scores.baseline_coverage_80 == pytest.approx(0.8, abs=0.08)
    assert scores.quantile_loss < scores.baseline_quantile_loss
