"""A backtest's errors in the data's own units, by series or by step, beside the baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from carnet.data import Panel
from carnet.forecasting.uncertainty import Quantiles, edges

DECILES = tuple(each / 10 for each in range(1, 10))


@dataclass(frozen=True)
class Errors:
    """One forecaster's errors, summed over windows: each array is [series, horizon]."""

    count: np.ndarray
    size: np.ndarray  # of the true values
    signed: np.ndarray
    absolute: np.ndarray
    square: np.ndarray
    pinball: np.ndarray
    held: dict[float, np.ndarray]  # how many values lay in the band of each level

    @classmethod
    def of(
        cls, truth: np.ndarray, mean: np.ndarray, quantiles: Quantiles, levels: Sequence[float]
    ) -> Self:
        """Compare arrays [windows, series, horizon] wherever `truth` is not NaN."""
        scored = ~np.isnan(truth)

        def total(cells: np.ndarray) -> np.ndarray:
            return cells.sum(0, where=scored)

        error, pinball = mean - truth, np.zeros(truth.shape[1:])
        for decile in DECILES:
            excess = truth - quantiles[decile]
            pinball += total(excess * (decile - (excess < 0))) * 2 / len(DECILES)
        held = {}
        for level in levels:
            low, high = (quantiles[edge] for edge in edges(level))
            held[level] = total((low <= truth) & (truth <= high))
        terms = scored, np.abs(truth), error, np.abs(error), np.square(error)
        count, size, signed, absolute, square = map(total, terms)
        return cls(count, size, signed, absolute, square, pinball, held)

    def metrics(self, scale: np.ndarray, axis: int | None) -> dict[str, np.ndarray]:
        """Each metric, pooled along `axis`. `scale` [series] is what MASE divides by."""

        def ratio(part: np.ndarray, whole: np.ndarray = self.count) -> np.ndarray:
            below = np.atleast_1d(whole.sum(axis))
            return part.sum(axis) / np.where(below > 0, below, np.nan)

        weight = 1 / np.where(scale > 0, scale, np.inf)[:, None]
        return {
            "mae": ratio(self.absolute),
            "rmse": np.sqrt(ratio(self.square)),
            "wape": ratio(self.absolute, self.size),
            "mase": ratio(self.absolute * weight, self.count * (weight > 0)),
            "bias": ratio(self.signed),
            "quantile_loss": ratio(self.pinball),
            **{f"coverage_{level:g}": ratio(held) for level, held in self.held.items()},
        }

    def standardised(self, unit: np.ndarray) -> tuple[float, float]:
        """MSE and MAE in units of `unit` [series], over the series where it is positive."""
        kept = unit > 0
        count, unit = self.count[kept].sum() or np.nan, unit[kept, None]
        square, absolute = self.square[kept] / unit / unit, self.absolute[kept] / unit
        return float(square.sum() / count), float(absolute.sum() / count)


def table(model: Errors, baseline: Errors, scale: np.ndarray, axis: int | None) -> pd.DataFrame:
    """Each of the model's metrics, followed by the baseline's."""
    theirs, columns = baseline.metrics(scale, axis), dict[str, np.ndarray]()
    for name, values in model.metrics(scale, axis).items():
        columns |= {name: values, f"baseline_{name}": theirs[name]}
    return pd.DataFrame(columns)


def usual_change(panel: Panel, period: int) -> np.ndarray:
    """Each series' mean absolute change over `period` steps, or over one if it is too short."""
    values, series, scale = panel.values, len(panel.channels), np.zeros(len(panel.channels))
    owner, ticks = values.owner, values.ticks
    for lag in sorted({1, period}):
        change = np.abs(values.data[:, 0] - panel.at(owner, ticks - lag))
        seen = ~np.isnan(change)
        count = np.bincount(owner[seen], minlength=series)
        total = np.bincount(owner[seen], change[seen], minlength=series)
        scale = np.where(count > 0, total / np.maximum(count, 1), scale)
    return scale
