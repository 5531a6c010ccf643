"""Between the data's own units, in float64, and the model's standardised float32."""

from dataclasses import dataclass

import numpy as np

# In deviations. One absurd reading must not overflow float32 and reach every channel via the core.
LIMIT = 1e6
# In deviations: how far below zero a reading may be and still count as zero.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Scaler:
    """Per-channel float64 arrays [channels].

    A channel that never moved while fitting has deviation 0. The model can have learned nothing
    about it, so it reads as 0 and its forecast is its latest value.
    """

    mean: np.ndarray
    deviation: np.ndarray
    floor: np.ndarray  # 0 for a channel that rests on zero, otherwise -inf

    @classmethod
    def fit(cls, values: np.ndarray, training_rows: int) -> "Scaler":
        """Measure the first `training_rows` of `values`, or all for a channel idle in those."""
        mean, deviation = _moments(values[:training_rows])
        idle = deviation == 0
        mean[idle], deviation[idle] = _moments(values[:, idle])
        # A series that merely falls towards zero spends too little time there to count.
        lingers = (values < 0.1 * deviation).sum(0) > 0.05 * (~np.isnan(values)).sum(0)
        positive = np.fmin.reduce(values) >= -NEGLIGIBLE * deviation
        rests = positive & (lingers | ((values == 0).sum(0) > 1))
        return cls(mean, deviation, np.where(rests, 0, -np.inf))

    def negative(self, values: np.ndarray) -> np.ndarray:
        """Which of `values` [..., channels] lie clearly below zero."""
        return values < -NEGLIGIBLE * self.deviation

    def moved(self, values: np.ndarray) -> np.ndarray:
        """Which of `values` [..., channels] differ from a channel's constant."""
        if self.deviation.all():
            return np.zeros(values.shape, bool)
        return (self.deviation == 0) & (np.abs(values - self.mean) > 0)

    def floor_after(self, window: np.ndarray) -> np.ndarray:
        """The floor for a forecast from `window` [rows, channels]. A negative value lifts it."""
        return np.where(self.negative(np.fmin.reduce(window)), -np.inf, self.floor)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """`values` [..., channels] as float32, with NaN where missing."""
        scaled = values - self.mean
        scaled /= np.where(self.deviation > 0, self.deviation, np.inf)
        return scaled.clip(-LIMIT, LIMIT, out=scaled).astype(np.float32, order="C")

    def inputs(self, filled: np.ndarray) -> np.ndarray:
        """What the model reads: before its first observation, a channel lies at its mean."""
        scaled = self.standardise(filled)
        scaled[np.isnan(scaled)] = 0
        return scaled

    def restore(self, forecast: np.ndarray, latest: np.ndarray, floor: np.ndarray) -> np.ndarray:
        """`forecast` [..., horizon, channels] in the data's units. `latest` is the row before."""
        centre = np.where(self.deviation > 0, self.mean, latest)[..., None, :]
        return np.maximum(forecast * self.deviation + centre, floor[..., None, :])


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and biased deviation of each column's observed cells, or 0 and 0 if it has none."""
    values = np.ascontiguousarray(values)  # or the layout would decide how sums are rounded
    seen = ~np.isnan(values)
    count = np.maximum(seen.sum(0), 1)
    # Within the unit interval a constant's deviation is exactly 0, and no square can overflow.
    low = np.nan_to_num(np.fmin.reduce(values))
    span = np.nan_to_num(np.fmax.reduce(values)) - low
    unit = (values - low) / np.where(span > 0, span, 1)
    mean = unit.sum(0, where=seen) / count
    variance = np.square(unit - mean).sum(0, where=seen) / count
    return low + span * mean, span * np.sqrt(variance)
