"""The yardstick: the best of the forecasts that need no model, and errors beside its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from carnet.data import Panel
from carnet.forecasting.inputs.layout import Layout, calendar_seasons
from carnet.forecasting.members.plain import LEVELS, Plain
from carnet.forecasting.members.quantiles import interpolation
from carnet.forecasting.scoring.calibration import error_widths

_REPEATS = 4


@dataclass(frozen=True)
class Comparison:
    """The model's and the baseline's errors on the same held-out cells, or NaN if there are none.

    `mse` and `mae` are in each series' deviations, and the quantile `loss` in its usual change.
    """

    mse: float
    mae: float
    naive_mse: float
    naive_mae: float
    naive_period: int
    naive_name: str
    loss: float = math.nan
    naive_loss: float = math.nan

    @property
    def baseline_wins(self) -> bool:
        return self.naive_loss < self.loss


@dataclass(frozen=True)
class Baseline:
    """The mean of the last `repeats` values at the same place in a season of `period` steps."""

    name: str
    period: int
    repeats: int
    widths: np.ndarray  # [LEVELS, H] of its bands, in each series' usual change

    def point(self, filled: Panel, origins: np.ndarray) -> np.ndarray:
        """[H, W, S] from `origins` [W, S]. Without a whole season it is the last value."""
        series, steps = np.arange(origins.shape[1]), np.arange(self.widths.shape[1])
        latest = origins + (steps % self.period - self.period)[:, None, None]
        total, count = np.zeros(latest.shape), np.zeros(latest.shape)
        for back in range(self.repeats):
            values = filled.at(series, latest - back * self.period)
            total += np.nan_to_num(values)
            count += ~np.isnan(values)
        return np.where(count > 0, total / np.maximum(count, 1), filled.at(series, origins - 1))

    def offsets(self, quantiles: Sequence[float]) -> np.ndarray:
        """How far its `quantiles` lie from its point: [quantiles, H]."""
        knots = np.concatenate([-self.widths[::-1], 0 * self.widths[:1], self.widths])
        return interpolation(Plain.knots, quantiles) @ knots


def rules(panel: Panel, layout: Layout, rows: int) -> dict[tuple[int, int], str]:
    """The periods and repeats that `rows` of history allow, with their names."""
    found = {
        (1, 1): "the last value",
        (1, 2 * _REPEATS): f"the mean of the last {2 * _REPEATS} values",
    }
    for season in (*calendar_seasons(panel.clock), *layout.seasons):
        name, steps = season.name, season.steps
        if name.endswith("steps"):
            last, recent = f"the value {name} before", f"the mean of recent cycles of {name}"
        else:
            last = "the same time " + ("the day before" if name == "day" else f"last {name}")
            recent = f"the mean of the same time in recent {name}s"
        found |= {(steps, 1): last} if steps <= rows else {}
        found |= {(steps, _REPEATS): recent} if 2 * steps <= rows else {}
    return found


def choose(
    filled: Panel, layout: Layout, origins: np.ndarray, truth: np.ndarray, unit: np.ndarray
) -> tuple[Baseline, np.ndarray]:
    """The rule with the least absolute error against `truth` [H, W, S], and its forecasts."""
    best, least = None, math.inf
    blank = np.zeros((len(LEVELS), layout.horizon), np.float32)
    for (period, repeats), name in rules(
        filled, layout, int((origins - filled.first).max())
    ).items():
        point = Baseline(name, period, repeats, blank).point(filled, origins)
        error = float(np.nansum(np.abs(point - truth) / unit))
        if best is None or error < least:
            best, least = (name, period, repeats, point), error
    assert best is not None
    name, period, repeats, point = best
    widths = error_widths(((point - truth) / unit).reshape(len(truth), -1, 1), LEVELS)
    return Baseline(name, period, repeats, widths[..., 0]), point
