"""A forecast's distribution, as its quantiles at fixed probabilities called knots."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)
KNOTS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.995)


def interpolation(knots: Sequence[float], wanted: Sequence[float]) -> np.ndarray:
    """The weights [wanted, knots] that give other quantiles.

    They are linear between the knots. Beyond them the tails fall exponentially.
    """
    weights = np.stack([np.interp(wanted, knots, row) for row in np.eye(len(knots))], 1)
    for row, probability in zip(weights, wanted, strict=True):
        if (tail := min(probability, 1 - probability)) < knots[0]:
            beyond = math.log(knots[0] / tail) / math.log(knots[1] / knots[0])
            row[[0, 1] if probability < 0.5 else [-1, -2]] += beyond, -beyond
    return weights


def mean_weights() -> np.ndarray:
    """The weights [knots] that give the mean. It integrates the quantile function."""
    normal = np.log(KNOTS) - np.log1p(-np.array(KNOTS))
    grid = (np.arange(4000) + 0.5) / 4000
    logits = np.log(grid) - np.log1p(-grid)
    return np.array([np.interp(logits, normal, row).mean() for row in np.eye(len(KNOTS))])


def pinball(error: Array, knots: Array | float) -> Array:
    """Twice the quantile loss of `error`, the truth less the forecast: |error| at the median."""
    return abs(error) + (2 * knots - 1) * error
