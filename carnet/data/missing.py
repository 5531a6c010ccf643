"""Missing values: the numbers that stand for them, and filling from the past."""

from collections.abc import Sequence

import numpy as np

from carnet.data.notes import counted, listed

MARKERS = (-9999.0, -999.0, -200.0)
_FEWEST = 20  # among fewer values than this, none counts as rare


def find_markers(values: np.ndarray) -> np.ndarray:
    """Which of MARKERS would mean "missing" in each channel of `values`, as bool [channels, 3].

    A marker does if the channel is otherwise never negative, or if it lies further beyond the
    channel's range than the mean lies within. It need not occur in `values`, so what is decided on
    training rows also holds for later ones. One rare value at either end of the range has no say.
    """
    found = np.ones((values.shape[1], len(MARKERS)), bool)
    signed = np.fmin.reduce(values, initial=0) < 0
    values = values[:, signed]
    real = ~np.isnan(values)
    for marker in MARKERS:
        real &= values != marker
    count = real.sum(axis=0)
    rare = np.where(count < _FEWEST, 0, np.maximum(count // 100, 1))
    for end in _range(values, real):
        extreme = values == end
        real &= ~(extreme & (extreme.sum(axis=0) <= rare))
    low, high = _range(values, real)
    mean = values.sum(axis=0, where=real) / np.maximum(real.sum(axis=0), 1)
    markers = np.array(MARKERS)[:, None]
    found[signed] = ((low >= 0) | (low - markers > mean - low) | (markers - high > high - mean)).T
    return found


def _range(values: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return values.min(0, where=real, initial=np.inf), values.max(0, where=real, initial=-np.inf)


def mask_markers(
    values: np.ndarray, markers: np.ndarray, channels: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """`values` with NaN for each channel's `markers` (a copy, if any occur), and notes on them."""
    notes: list[str] = []
    if not (values <= max(MARKERS)).any():
        return values, notes
    for marker, applies in zip(MARKERS, markers.T, strict=True):
        if (hits := (values == marker) & applies).any():
            values = np.where(hits, np.nan, values)
            names = listed(channels[i] for i in np.flatnonzero(hits.any(axis=0)).tolist())
            notes.append(f"Read {marker:g} as missing in {counted(hits.sum(), 'cell')} of {names}.")
    return values, notes


def forward_fill(values: np.ndarray) -> np.ndarray:
    """A copy with each NaN replaced by its channel's last earlier value, if there is one."""
    filled = values.copy()
    missing = np.isnan(values)
    if len(gappy := np.flatnonzero(missing.any(axis=0))):
        source = np.where(missing[:, gappy], 0, np.arange(len(values))[:, None])
        filled[:, gappy] = values[np.maximum.accumulate(source, axis=0), gappy]
    return filled
