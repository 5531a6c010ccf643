"""Forecast from many points of a known history, each from the rows before it alone."""

from dataclasses import dataclass

import numpy as np
import torch

from carnet.data import Panel, forward_fill
from carnet.forecasting.naive import Comparison, seasonal_naive
from carnet.forecasting.scaling import Scaler
from carnet.forecasting.state import Model
from carnet.training.scoring import forecasts
from carnet.training.windows import Windows


@dataclass(frozen=True)
class History:
    """A panel in the data's units, beside its standardised copy on the device."""

    values: np.ndarray  # [rows, channels], NaN where missing
    filled: np.ndarray
    seen: np.ndarray  # [rows + 1, channels]: how many observations lie before each row
    windows: Windows  # with no origins yet

    @classmethod
    def of(
        cls,
        panel: Panel,
        scaler: Scaler,
        targets: np.ndarray,
        horizon: int,
        device: torch.device,
        filled: np.ndarray | None = None,
    ) -> "History":
        """`panel` has its markers masked. Give `filled` if it draws on rows before the panel."""
        filled = forward_fill(panel.values) if filled is None else filled
        truth = scaler.standardise(panel.values)
        truth[:, np.setdiff1d(np.arange(truth.shape[1]), targets)] = np.nan
        inputs = torch.from_numpy(scaler.inputs(filled)).to(device)
        windows = Windows(
            values=inputs,
            truth=torch.from_numpy(truth).to(device) if np.isnan(truth).any() else inputs,
            phase=torch.from_numpy(panel.positions()).to(device),
            origins=torch.empty(0, dtype=torch.int64, device=device),
            horizon=horizon,
        )
        return cls(panel.values, filled, _seen_before(~np.isnan(panel.values)), windows)

    def at(self, origins: np.ndarray) -> Windows:
        return self.windows.at(torch.from_numpy(origins).to(self.windows.values.device))

    def truth(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """What followed each origin: [origins, horizon, targets]."""
        rows = origins[:, None] + np.arange(model.horizon)
        return self.values[rows[..., None], model.targets]

    def forecast(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """The forecast at each origin [origins, horizon, targets], as `predict` would give it."""
        result = np.empty((len(origins), model.horizon, len(model.targets)))
        for where, forecast in forecasts(model.members, self.at(origins)):
            which = where.cpu().numpy()
            rows = origins[which]
            restored = model.scaler.restore(forecast.cpu().numpy(), self.filled[rows - 1])
            blind = self.seen[rows] == self.seen[rows - model.lookbacks[0]]
            result[which] = np.where(blind[:, None], np.nan, restored)[..., model.targets]
        return result

    def errors(self, model: Model, origins: np.ndarray, forecast: np.ndarray) -> np.ndarray:
        """The standardised errors of `forecast`, made at `origins`. NaN where either is missing."""
        return (forecast - self.truth(model, origins)) / model.unit

    def compare(
        self, model: Model, origins: np.ndarray, forecast: np.ndarray, period: int
    ) -> Comparison:
        """Score `forecast`, made at `origins`, beside seasonal-naive at `period`."""
        naive = seasonal_naive(self.filled, origins, model.horizon, period)[..., model.targets]
        naive[..., model.scaler.deviation[model.targets] == 0] = np.nan  # no scale to score by
        errors = self.errors(model, origins, forecast)
        return Comparison.of(errors, self.errors(model, origins, naive), period)

    def scorable(self, first: int, end: int) -> np.ndarray:
        """The origins from row `first` whose windows stop before row `end` and hold some truth."""
        seen = _seen_before((~self.windows.truth.isnan()).any(1).cpu().numpy())
        origins = np.arange(first, end - self.windows.horizon + 1)
        return origins[seen[origins + self.windows.horizon] > seen[origins]]


def _seen_before(observed: np.ndarray) -> np.ndarray:
    """How many observations lie before each row, and before the end."""
    counts = np.zeros((len(observed) + 1, *observed.shape[1:]), np.int32)
    np.cumsum(observed, axis=0, out=counts[1:])
    return counts
