"""Between the data's own units, in float64, and the standardised float32 that members read."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from carnet.data import Panel, find_markers, mask_markers
from carnet.data.notes import counted, listed
from carnet.data.ragged import Ragged
from carnet.forecasting.members.quantiles import Array

LIMIT = 1e6  # in units: one absurd reading must not overflow float32
NEGLIGIBLE = 0.01  # in deviations: how far below zero a reading may be and still count as zero
WILD = 30  # times a series' largest ordinary size, from which a lone value is a fault
_LONE = 48  # rows, among which a third such value shows that they are real
_SPIKE = 10  # times the range of a series' other values, from which one or two beyond it are named
_STEADY = 4  # equal values that make a constant


@dataclass(frozen=True)
class Scaler:
    """What is measured of each series, as arrays [S]."""

    mean: np.ndarray
    deviation: np.ndarray  # 0 for a series that never moved
    unit: np.ndarray  # its usual change over a season, which errors are divided by; never 0
    floor: np.ndarray  # 0 for a series that rests on zero, otherwise -inf
    limit: np.ndarray  # the size above which a lone value is wild
    steady: np.ndarray  # bool: a constant, which is forecast as itself until it moves
    markers: np.ndarray  # [S, len(MARKERS)] bool: the numbers that mean "missing"

    @classmethod
    def measure(cls, panel: Panel, season: int = 1) -> "Scaler":
        markers = find_markers(panel)
        track = mask_markers(panel, markers).values
        limit = _limits(track)
        values, owner = _without_wild(track, limit).data[:, 0], track.owner
        mean, deviation = _moments(values, track)

        def average(cells: np.ndarray, where: np.ndarray) -> np.ndarray:
            total = np.bincount(owner, np.where(where, cells, 0), len(mean))
            return total / np.maximum(np.bincount(owner, where, len(mean)), 1)

        row = np.arange(len(values)) - track.offsets[owner]
        lag = np.where(track.lengths >= 1.5 * season, season, 1)[owner]
        change = np.abs(values - values[np.maximum(np.arange(len(values)) - lag, 0)])
        unit = np.maximum(average(change, (row >= lag) & ~np.isnan(change)), 0.01 * deviation)

        seen = ~np.isnan(values)
        positive = _reduce(np.fmin, values, track) >= -NEGLIGIBLE * deviation
        # A measure that is on its way down, and has not come to rest, may well cross zero.
        latest = average(values, seen & (row >= 0.9 * track.lengths[owner] - 1))
        falls = (latest < mean - 1.3 * deviation) & (average(values % 1, seen) > 0)
        rests = average(values < 0.1 * deviation[owner], seen) > 0.05
        floor = np.where(positive & (rests | ~falls), 0, -np.inf)
        steady = (deviation == 0) & (np.bincount(owner, seen, len(mean)) >= _STEADY)
        # A few equal values are no proof of a constant. Their size is all that is known of them.
        unit = np.where(unit > 0, unit, np.where(steady | (mean == 0), 1, 10 * np.abs(mean)))
        return cls(mean, deviation, unit, floor, limit, steady, markers)

    def take(self, series: np.ndarray) -> "Scaler":
        return Scaler(*(array[series] for array in vars(self).values()))

    def updated(self, series: np.ndarray, other: "Scaler") -> "Scaler":
        """With `other` in the places `series`."""
        arrays = [array.copy() for array in vars(self).values()]
        for array, new in zip(arrays, vars(other).values(), strict=True):
            array[series] = new
        return Scaler(*arrays)

    def landmarks(self) -> np.ndarray:
        """[3, S]: the standardised zero, the value under which its floor lifts, and `steady`."""
        places = np.stack([-self.mean, -NEGLIGIBLE * self.deviation - self.mean]) / self.unit
        zero, negative = places.clip(-1e30, 1e30)
        negative = np.where(self.floor == 0, negative, np.inf)
        return np.stack([zero, negative, self.steady]).astype(np.float32)

    def clean(self, panel: Panel) -> Panel:
        """`panel` with NaN for its markers and wild values, and notes on them."""
        panel = mask_markers(panel, self.markers)
        track = _without_wild(panel.values, self.limit)
        if track is panel.values:
            return panel
        cells = np.flatnonzero(np.isnan(track.data) & ~np.isnan(panel.values.data))
        names = listed(panel.channels[each] for each in np.unique(track.owner[cells]))
        note = (
            f"Read {counted(len(cells), 'lone value')} of {names} as missing, such as "
            f"{panel.values.data[cells[0], 0]:g}: over {WILD} times the largest of the others."
        )
        return replace(panel, values=track).noting([note])


def spike_notes(panel: Panel, rows: int) -> list[str]:
    """Name the spikes in each series' last `rows`. They stay data, and the evidence cuts them."""
    track = panel.values.cut(panel.ends - rows, None)
    values, spikes = track.data[:, 0], []
    enough = _reduce(np.add, np.isfinite(values).astype(float), track) >= 20
    for side in (values, -values):
        top, bottom = _reduce(np.fmax, side, track), _reduce(np.fmin, side, track)
        highest = side == np.repeat(top, track.lengths)
        second = _reduce(np.fmax, np.where(highest, np.nan, side), track)
        few = enough & (_reduce(np.add, highest.astype(float), track) <= 2)
        # Among nothing but zeros, a rare sale is no spike.
        far = (top / _SPIKE - second / _SPIKE > second - bottom) & ((second != 0) | (bottom != 0))
        spikes += np.flatnonzero(highest & np.repeat(few & far, track.lengths)).tolist()
    if not spikes:
        return []
    names = listed(panel.channels[each] for each in np.unique(track.owner[spikes]))
    stamp = panel.stamps(track.ticks[spikes[:1]])[0]
    return [
        f"Found {counted(len(spikes), 'spike')} in {names}, such as {values[spikes[0]]:g} at "
        f"{stamp}. A spike gets little weight unless it lasts."
    ]


def standardise(values: Array, mean: Array, unit: Array) -> Array:
    return ((values - mean) / unit).clip(-LIMIT, LIMIT)


def wild(over: Tensor, start: Tensor) -> Tensor:
    """Which of the cells `over` their limit are lone. `start` is each one's series' first cell.

    Only earlier rows count, so that a backtest sees what a forecast would have.
    """
    before = over.long().cumsum(0) - over.long()
    since = torch.maximum(torch.arange(over.shape[0], device=over.device) - _LONE, start)
    return over & (before - before[since] < 2)


def _without_wild(track: Ragged, limit: np.ndarray) -> Ragged:
    over = np.abs(track.data[:, 0]) > np.repeat(limit, track.lengths)
    if over.any():
        over = wild(torch.from_numpy(over), torch.from_numpy(track.offsets[track.owner])).numpy()
    return replace(track, data=np.where(over[:, None], np.nan, track.data)) if over.any() else track


def _limits(track: Ragged) -> np.ndarray:
    """`WILD` times each series' largest size, not counting one or two that stand that far out."""
    sizes = np.nan_to_num(np.abs(track.data[:, 0]))
    values = _reduce(np.add, (sizes > 0).astype(float), track)
    top = high = _reduce(np.maximum, sizes, track)
    for _ in range(2):
        sizes = sizes * (sizes < np.repeat(top, track.lengths))
        above, top = top, _reduce(np.maximum, sizes, track)
        left = _reduce(np.add, (sizes > 0).astype(float), track)
        apart = (above / WILD > top) & (values - left <= np.maximum(values / 100, 2))
        high = np.where(apart, top, high)
    with np.errstate(over="ignore"):
        return np.where(values >= 20, WILD * high, np.inf)


def _reduce(operation: np.ufunc, cells: np.ndarray, track: Ragged) -> np.ndarray:
    """`operation` over each series' cells, or 0 for a series with no value."""
    result, filled = np.zeros(len(track.first)), track.lengths > 0
    result[filled] = operation.reduceat(cells, track.offsets[:-1][filled])
    return np.nan_to_num(result)


def _moments(values: np.ndarray, track: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Mean and biased deviation of each series' observed cells, or 0 and 0 if it has none."""
    owner, seen = track.owner, ~np.isnan(values)
    count = np.maximum(_reduce(np.add, seen.astype(float), track), 1)
    # Within the unit interval a constant's deviation is exactly 0, and no square can overflow.
    low = _reduce(np.fmin, values, track)
    span = _reduce(np.fmax, values, track) - low
    unit = np.nan_to_num((values - low[owner]) / np.where(span > 0, span, 1)[owner])
    mean = _reduce(np.add, unit, track) / count
    variance = _reduce(np.add, np.square(unit - mean[owner]) * seen, track) / count
    return low + span * mean, span * np.sqrt(variance)
