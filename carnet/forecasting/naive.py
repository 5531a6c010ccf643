"""The yardstick: seasonal-naive forecasts, and errors beside theirs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Comparison:
    """Standardised errors of the model and of seasonal-naive, on the same cells (NaN if none)."""

    mse: float
    mae: float
    naive_mse: float
    naive_mae: float
    naive_period: int

    @classmethod
    def of(
        cls,
        errors: np.ndarray,
        naive_errors: np.ndarray,
        period: int,
        total: Callable[[list[float]], list[float]] = list,
    ) -> "Comparison":
        """Score the cells in which both have an error. `total` adds other ranks' sums to these."""
        scored = ~np.isnan(errors) & ~np.isnan(naive_errors)
        sums = [float(scored.sum())]
        for each in (errors, naive_errors):
            sizes = np.abs(each[scored])
            sums += [float(sizes @ sizes), float(sizes.sum())]
        cells, *sums = total(sums)
        mse, mae, naive_mse, naive_mae = (each / cells if cells else math.nan for each in sums)
        return cls(mse, mae, naive_mse, naive_mae, period)


def naive_periods(cycle: int, rows: int) -> list[int]:
    """The day and the week that `cycle` suggests, as far as `rows` of history hold them."""
    if cycle == 1:
        return [1]
    other = cycle // 7 if cycle % 7 == 0 else 7 * cycle
    return [period for period in (cycle, other) if 1 < period <= rows] or [1]


def seasonal_naive(
    filled: np.ndarray, origins: np.ndarray, horizon: int, period: int
) -> np.ndarray:
    """The `period` rows before each origin, repeated: [origins, horizon, channels]."""
    return filled[origins[:, None] - period + np.arange(horizon) % period]
