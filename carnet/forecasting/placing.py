"""Find where new data lies among the rows that a model has seen."""

from dataclasses import replace

import numpy as np

from carnet.data import Panel
from carnet.errors import CarnetError
from carnet.forecasting.settings import check_count
from carnet.forecasting.state import State


def place(state: State, panel: Panel, start: int | None, otherwise: int | None = None) -> Panel:
    """`panel` on the model's ticks.

    Data with no timestamps is placed by `start`, the position of its first row, or else by where
    it overlaps the model's last rows, or else at `otherwise`.
    """
    if panel.clock and not state.recent.clock:
        raise CarnetError(
            "The model was fitted on data with no timestamps, and this data has them. "
            "Remove them, or fit again on data that has them."
        )
    if panel.clock:
        if start is not None:
            raise CarnetError("start is for data with no timestamps. Leave it out.")
        return panel
    if start is None:
        start = _overlap(state, panel)
    if start is None:
        start = otherwise
    if start is None:
        raise CarnetError(
            "This data has no timestamps and does not clearly overlap the end of the fitted data, "
            "so its place in the cycle is unknown. Give start, the position of its first row "
            f"(the fitted data had rows 0 to {state.recent.ends.max() - 1})."
        )
    check_count("start", start, least=0)
    return panel.shifted(int(start))


def caught_up(state: State, panel: Panel) -> Panel:
    """`panel` with zeros up to the model's end, if it is some of its series and they had no sale.

    Such a part of a table that leaves out its zeros stops at its last sale, not at the last date.
    """
    recent = state.recent
    if panel.columns.absent != "zero" or len(panel.channels) >= len(recent.channels):
        return panel
    there = panel.index_in(recent.channels)
    if (there < 0).any() or (panel.ends >= recent.ends[there]).any():
        return panel
    last = panel.at(np.arange(len(there)), panel.ends - 1)
    if not last.any() or recent.values.select(there).cut(panel.ends, None).data.any():
        return panel
    return replace(panel, values=panel.values.until(recent.ends[there], 0.0))


def _overlap(state: State, panel: Panel) -> int | None:
    """The position of `panel`'s row 0, if the series that the model knows settle it."""
    there = panel.index_in(state.recent.channels)
    if not len(shared := np.flatnonzero(there >= 0)):
        return None
    end = int(state.recent.ends.max())
    first = max(end - state.layout.lookback, int(state.recent.first.min()))
    old = state.recent.select(there[shared]).dense(first, end)
    new = panel.select(shared).dense(0, int(panel.ends.max()))
    numbers: dict[bytes, int] = {}
    known, rows = (
        np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in _comparable(values)])
        for values in (old, new)
    )
    # Shift s lays new row s + i on old row i. Their first common row must agree.
    shifts = [*-np.flatnonzero(known[1:] == rows[0]) - 1, *np.flatnonzero(rows == known[0])]
    lengths = {}
    for shift in shifts:
        low, high = max(-shift, 0), min(len(known), len(rows) - shift)
        start = int(first - shift)
        if start >= 0 and np.array_equal(known[low:high], rows[low + shift : high + shift]):
            common = old[low:high]
            # A few zeros or small counts agree by chance.
            if high - low == len(old) or len(np.unique(common[~np.isnan(common)])) >= 3:
                lengths[start] = high - low
    # Data that repeats exactly fits in many places, which is harmless while they share a phase.
    whole = [start for start, length in lengths.items() if length == len(old)]
    starts = whole or sorted(lengths, key=lengths.__getitem__, reverse=True)
    if len({start % state.layout.cycle for start in starts}) != 1:
        return None
    return 0 if 0 in starts else starts[0]


def _comparable(values: np.ndarray) -> np.ndarray:
    """Values whose bytes are equal when they are: one NaN, and one zero."""
    return np.where(np.isnan(values), np.nan, values + 0.0)
