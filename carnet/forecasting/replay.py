"""Forecast from many points of a known history, each from the rows before it alone."""

from dataclasses import dataclass

import numpy as np
import torch

from carnet.data import Panel, forward_fill
from carnet.forecasting.intervals import Calibration
from carnet.forecasting.naive import Comparison, seasonal_naive
from carnet.forecasting.scaling import Scaler
from carnet.forecasting.state import Model
from carnet.training.parallel import Parallel
from carnet.training.scoring import forecasts
from carnet.training.windows import Windows


@dataclass(frozen=True)
class History:
    """A panel in the data's units, beside its standardised copy on the device.

    Where ranks split the channels, it has this rank's channels and targets, and so do its results.
    """

    values: np.ndarray  # [rows, channels], NaN where missing
    filled: np.ndarray
    seen: np.ndarray  # [rows + 1, channels]: how many observations lie before each row
    negatives: np.ndarray  # the same count of clearly negative values
    windows: Windows  # with no origins yet
    scaler: Scaler
    targets: np.ndarray  # their columns here
    own: np.ndarray  # bool: which of the model's targets those are

    @classmethod
    def of(
        cls,
        panel: Panel,
        scaler: Scaler,
        targets: np.ndarray,
        horizon: int,
        device: torch.device,
        parallel: Parallel,
        filled: np.ndarray | None = None,
    ) -> "History":
        """`panel` has its markers masked. Give `filled` if it draws on rows before the panel."""
        columns = parallel.columns
        values = panel.values[:, columns]
        filled = forward_fill(values) if filled is None else filled[:, columns]
        scaler = Scaler(*(array[columns] for array in vars(scaler).values()))
        own = (columns.start <= targets) & (targets < columns.start + values.shape[1])
        targets = targets[own] - columns.start
        truth = scaler.standardise(values)
        truth[:, np.setdiff1d(np.arange(truth.shape[1]), targets)] = np.nan
        inputs = torch.from_numpy(scaler.inputs(filled)).to(device)
        windows = Windows(
            values=inputs,
            truth=torch.from_numpy(truth).to(device) if np.isnan(truth).any() else inputs,
            phase=torch.from_numpy(panel.positions()).to(device),
            origins=torch.empty(0, dtype=torch.int64, device=device),
            horizon=horizon,
            parallel=parallel,
        )
        seen, negatives = _seen_before(~np.isnan(values)), _seen_before(scaler.negative(values))
        return cls(values, filled, seen, negatives, windows, scaler, targets, own)

    def whole(self, part: np.ndarray) -> np.ndarray:
        """[..., all targets], from each rank's `part` for its own."""
        return self.windows.parallel.whole_array(part, self.own)

    def calibration(self, errors: np.ndarray) -> Calibration:
        """The calibration of all targets, from each rank's `errors`."""
        part = Calibration.of(errors)
        return Calibration(self.whole(part.widths), self.whole(part.counts))

    def at(self, origins: np.ndarray) -> Windows:
        return self.windows.at(torch.from_numpy(origins).to(self.windows.values.device))

    def truth(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """What followed each origin: [origins, horizon, targets]."""
        rows = origins[:, None] + np.arange(model.horizon)
        return self.values[rows[..., None], self.targets]

    def floors(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """`Scaler.floor_after` each origin's look-back: [origins, channels]."""
        lifted = _lately(self.negatives, origins, model.lookbacks[-1])
        return np.where(lifted, -np.inf, self.scaler.floor)

    def moved(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """Whether a constant channel has moved in each origin's look-back: [origins, channels]."""
        return _lately(_seen_before(self.scaler.moved(self.values)), origins, model.lookbacks[-1])

    def forecast(self, model: Model, origins: np.ndarray) -> np.ndarray:
        """The forecast at each origin [origins, horizon, targets], as `predict` would give it."""
        parallel = self.windows.parallel
        result = np.zeros((len(origins), model.horizon, len(self.targets)))
        members = [parallel.shard(member) for member in model.members]
        for where, forecast in forecasts(members, self.at(origins)):
            which = where.cpu().numpy()
            rows = origins[which]
            floors = self.floors(model, rows)
            restored = self.scaler.restore(forecast.cpu().numpy(), self.filled[rows - 1], floors)
            blind = ~_lately(self.seen, rows, model.lookbacks[0])
            result[which] = np.where(blind[:, None], np.nan, restored)[..., self.targets]
        if parallel.by_batch:  # each rank has filled in its own windows
            parallel.total(torch.from_numpy(result))
        return result

    def errors(self, model: Model, origins: np.ndarray, forecast: np.ndarray) -> np.ndarray:
        """The standardised errors of `forecast`, made at `origins`. NaN where either is missing."""
        return (forecast - self.truth(model, origins)) / model.unit[self.own]

    def compare(
        self, model: Model, origins: np.ndarray, forecast: np.ndarray, period: int
    ) -> Comparison:
        """Score `forecast`, made at `origins`, beside seasonal-naive at `period`."""
        naive = seasonal_naive(self.filled, origins, model.horizon, period)[..., self.targets]
        naive[..., self.scaler.deviation[self.targets] == 0] = np.nan  # no scale to score by
        errors = self.errors(model, origins, forecast)
        return Comparison.of(errors, self.errors(model, origins, naive), period, self._total)

    def _total(self, sums: list[float]) -> list[float]:
        return self.windows.parallel.over_channels(torch.tensor(sums, dtype=torch.float64)).tolist()

    def scorable(self, first: int, end: int) -> np.ndarray:
        """The origins from row `first` whose windows stop before row `end` and hold some truth."""
        observed = (~self.windows.truth.isnan()).any(1).cpu().int()
        seen = _seen_before(self.windows.parallel.over_channels(observed).numpy() > 0)
        origins = np.arange(first, end - self.windows.horizon + 1)
        return origins[seen[origins + self.windows.horizon] > seen[origins]]


def _lately(counts: np.ndarray, origins: np.ndarray, rows: int) -> np.ndarray:
    """Whether the running `counts` grew in the `rows` before each origin."""
    return counts[origins] > counts[origins - rows]


def _seen_before(observed: np.ndarray) -> np.ndarray:
    """How many observations lie before each row, and before the end."""
    counts = np.zeros((len(observed) + 1, *observed.shape[1:]), np.int32)
    np.cumsum(observed, axis=0, out=counts[1:])
    return counts
