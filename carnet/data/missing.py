"""Missing values: the numbers that stand for them, and filling from the past."""

from dataclasses import replace

import numpy as np

from carnet.data.notes import counted, listed
from carnet.data.panel import Panel
from carnet.data.ragged import Ragged

MARKERS = (-9999.0, -999.0, -200.0)
_FEWEST = 20  # among fewer values than this, none counts as rare


def find_markers(panel: Panel) -> np.ndarray:
    """Which of MARKERS would mean "missing" in each series, as bool [series, 3].

    A marker does if the series is otherwise never negative, or if it lies further beyond the
    series' range than the mean lies within. It need not occur, so what is decided on training rows
    also holds for later ones. One rare value at either end of the range has no say.
    """
    return markers_of(panel.values.data[:, 0], panel.values.owner, len(panel.channels))


def markers_of(values: np.ndarray, owner: np.ndarray, series: int) -> np.ndarray:
    """`find_markers` for flat `values`, each of the series in `owner`."""
    signed = np.bincount(owner[values < 0], minlength=series) > 0
    real = signed[owner] & ~np.isnan(values) & ~np.isin(values, MARKERS)
    values, owner = values[real], owner[real]
    count = np.bincount(owner, minlength=series)
    rare = np.where(count < _FEWEST, 0, np.maximum(count // 100, 1))
    for end in _range(values, owner, series):
        extreme = values == end[owner]
        real = ~(extreme & (np.bincount(owner[extreme], minlength=series) <= rare)[owner])
        values, owner = values[real], owner[real]
    low, high = _range(values, owner, series)
    mean = np.bincount(owner, values, series) / np.maximum(np.bincount(owner, minlength=series), 1)
    markers = np.array(MARKERS)[:, None]
    return ((low >= 0) | (low - markers > mean - low) | (markers - high > high - mean)).T


def _range(values: np.ndarray, owner: np.ndarray, series: int) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(series, np.inf), np.full(series, -np.inf)
    np.minimum.at(low, owner, values)
    np.maximum.at(high, owner, values)
    return low, high


def mask_markers(panel: Panel, markers: np.ndarray) -> Panel:
    """`panel` with NaN for each series' `markers` [series, 3], and notes on them."""
    data = panel.values.data
    if not len(cells := np.flatnonzero(data <= max(MARKERS))):
        return panel
    owner = np.searchsorted(panel.values.offsets, cells, "right") - 1
    data, notes = data.copy(), []
    for marker, applies in zip(MARKERS, markers.T, strict=True):
        if (hits := (data[cells, 0] == marker) & applies[owner]).any():
            data[cells[hits]] = np.nan
            names = listed(panel.channels[i] for i in np.unique(owner[hits]).tolist())
            notes.append(f"Read {marker:g} as missing in {counted(hits.sum(), 'cell')} of {names}.")
    return replace(panel, values=replace(panel.values, data=data)).noting(notes)


def forward_fill(values: np.ndarray) -> np.ndarray:
    """`values` [rows, channels] with each NaN replaced by the last earlier value, if any."""
    return Ragged.of(values, np.zeros(1, np.int64), np.array([len(values)])).filled().data
