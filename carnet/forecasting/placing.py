"""Put new data on a fitted model's clock."""

from dataclasses import replace
from typing import Any

import numpy as np

from carnet.data import Panel, to_tail
from carnet.errors import CarnetError
from carnet.forecasting.settings import check_count
from carnet.forecasting.state import State


def place(
    state: State, data: Any, rows: int, timezone: str | None, start: int | None
) -> tuple[Panel, np.ndarray]:
    """The last `rows` rows of `data` in the model's channel order, and the same with gaps filled.

    Data with no timestamps is placed by `start`, the position of its first row, or else by where
    it overlaps the end of the fitted data.
    """
    recent = state.recent

    def read(rows: int) -> tuple[Panel, np.ndarray]:
        return to_tail(
            data,
            rows,
            timezone=timezone,
            clock=recent.clock,
            channels=recent.channels,
            markers=state.model.markers,
            missing=recent.missing,
        )

    tail, filled = read(rows)
    if tail.clock and not recent.clock:
        raise CarnetError(
            "The model was fitted on data with no timestamps, and this data has them. "
            "Remove them, or fit again on data that has them."
        )
    if tail.clock:
        if start is not None:
            raise CarnetError("start is for data with no timestamps. Leave it out.")
        return tail, filled
    if start is None:
        start = _overlap(state, tail)
    if start is None and tail.first:
        start = _overlap(state, read(tail.first + len(tail))[0])
    if start is None:
        raise CarnetError(
            "This data has no timestamps and does not clearly overlap the end of the fitted data, "
            "so its place in the cycle is unknown. Give start, the position of its first row "
            f"(the fitted data had rows 0 to {recent.first + len(recent) - 1})."
        )
    check_count("start", start, least=0)
    return replace(tail, first=tail.first + int(start)), filled


def _overlap(state: State, new: Panel) -> int | None:
    """The position of the new data's row 0, if the values of `new` settle it beyond doubt."""
    old = state.recent
    numbers: dict[bytes, int] = {}
    known, rows = (
        np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in _comparable(panel)])
        for panel in (old, new)
    )
    # Shift s lays new row s + i on old row i. Their first common row must agree.
    shifts = [*-np.flatnonzero(known[1:] == rows[0]) - 1, *np.flatnonzero(rows == known[0])]
    lengths = {}
    for shift in shifts:
        first, end = max(-shift, 0), min(len(known), len(rows) - shift)
        start = int(old.first - shift - new.first)
        if start >= 0 and np.array_equal(known[first:end], rows[first + shift : end + shift]):
            shared = old.values[first:end]
            # A few zeros or small counts agree by chance.
            if end - first == len(old) or len(np.unique(shared[~np.isnan(shared)])) >= 3:
                lengths[start] = end - first
    # Data that repeats exactly fits in many places, which is harmless while they share a phase.
    whole = [start for start, length in lengths.items() if length == len(old)]
    starts = whole or sorted(lengths, key=lengths.__getitem__, reverse=True)
    if len({start % state.model.cycle for start in starts}) != 1:
        return None
    return 0 if 0 in starts else starts[0]


def _comparable(panel: Panel) -> np.ndarray:
    """Values whose bytes are equal when they are: one NaN, and one zero."""
    return np.where(np.isnan(panel.values), np.nan, panel.values + 0.0)
