"""Reading series by the local wall clock, so that 08:00 meets 08:00 across a clock change.

Commuters and shops follow that clock and the sun does not, so the fitted rows decide.
"""

import numpy as np

from carnet.data import Panel, Ragged
from carnet.data.time.clock import DAY
from carnet.forecasting.inputs.layout import Layout


def on_wall_clock(track: Ragged, panel: Panel) -> Ragged:
    """`track` by position instead of by tick. A skipped hour is missing.

    A repeated hour keeps its first reading, which is the one that every later cutoff has seen.
    """
    first = panel.positions(track.first)
    places = panel.positions(track.ticks) - first[track.owner]
    cells = np.flatnonzero(places >= 0)[::-1]  # of repeated places, the last to be written stays
    owner, places = track.owner[cells], places[cells]
    lengths = np.zeros_like(first)
    np.maximum.at(lengths, owner, places + 1)
    moved = Ragged.blank(first, first + lengths, track.width)
    moved.data[moved.offsets[owner] + places] = track.data[cells]
    return moved


def wall_steps(panel: Panel, origins: np.ndarray, horizon: int) -> np.ndarray:
    """Which step by the wall clock each elapsed step after `origins` is: [horizon, *origins]."""
    distinct, which = np.unique(origins, return_inverse=True)
    positions = panel.positions(distinct + np.arange(horizon)[:, None])
    return (positions - positions[0]).clip(0, horizon - 1)[:, which.reshape(origins.shape)]


def follows_wall_clock(panel: Panel, layout: Layout) -> bool:
    """Whether the zone changes its clocks, and the series' days line up no worse by them."""
    clock = panel.clock
    if clock is None or clock.wall or clock.size >= DAY or not layout.seasons:
        return False
    year = panel.ends.max() + np.arange(-12, 13) * (30 * DAY // clock.size)
    if np.ptp(panel.positions(year) - year) == 0:
        return False
    lags = [season.steps for season in layout.seasons[:2]]
    wall, elapsed = (_mismatch(t, lags) for t in (on_wall_clock(panel.values, panel), panel.values))
    return bool(np.sum((wall - elapsed) / np.maximum(elapsed, 1e-300)) <= 0)


def _mismatch(track: Ragged, lags: list[int]) -> np.ndarray:
    """Each series' mean absolute change over `lags`."""
    values, owner, count = track.data[:, 0], track.owner, len(track.first)
    total, pairs = np.zeros(count), np.zeros(count)
    for lag in lags:
        change = np.abs(values[lag:] - values[:-lag])
        paired = (owner[lag:] == owner[:-lag]) & np.isfinite(change)
        total += np.bincount(owner[lag:][paired], change[paired], count)
        pairs += np.bincount(owner[lag:][paired], minlength=count)
    return total / np.maximum(pairs, 1)
