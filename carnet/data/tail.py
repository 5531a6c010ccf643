"""The last rows of a panel, at a cost that hardly depends on how many come before."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.clock import DAY, HOUR, Clock
from carnet.data.frames import as_pandas, frame_to_panel, is_long, to_panel
from carnet.data.missing import forward_fill, mask_markers
from carnet.data.panel import Panel
from carnet.data.text.dates import parse_iso
from carnet.data.text.numerals import Spelling
from carnet.data.times import column_cells, find_time
from carnet.errors import CarnetError

_SPARE = 16  # steps before the tail, where the value to carry forward is usually found
_GROWTH = 8
_PER_MICROSECOND = {"s": 1e-6, "ms": 1e-3, "us": 1, "ns": 1e3}


def to_tail(
    data: Any,
    rows: int,
    *,
    timezone: str | None = None,
    clock: Clock | None = None,
    channels: Sequence[str] | None = None,
    markers: np.ndarray | None = None,
    missing: tuple[str, ...] = (),
) -> tuple[Panel, np.ndarray]:
    """The last `rows` rows of `to_panel(data, ...)`, or all if it has fewer, and the same filled.

    The panel has NaN where a value is missing or one of `markers`. The filled values carry each
    channel's last observation forward, from however long before the tail. A frame is also read
    with the user's own `missing` words and numbers.
    """
    settings: dict[str, Any] = {"timezone": timezone, "clock": clock, "channels": channels}
    if isinstance(data, Panel):
        return _cut(to_panel(data, **settings), rows, markers)
    frame, form = as_pandas(data)
    settings["spelling"] = Spelling(missing=missing)
    # A part that begins inside a repeated hour, or a repeated stamp, has its first rows wrong.
    unsure = 1
    if timezone and clock and clock.unit == "microsecond":
        unsure += 2 * HOUR // clock.size
    for part, labels in _recent_parts(frame, rows + unsure + _SPARE, clock, channels or ()):
        try:
            panel = frame_to_panel(part, form, time_columns=labels or None, **settings)
        except CarnetError:  # only the whole can tell whether the fault is real
            continue
        if panel.clock != clock:
            break
        if len(panel) >= rows + unsure:
            first = panel.first + unsure + (0 if clock else len(frame) - len(part))
            panel = replace(panel, values=panel.values[unsure:], first=first)
            tail, filled = _cut(panel, rows, markers)
            if not np.isnan(filled[0]).any():
                return tail, filled
    return _cut(frame_to_panel(frame, form, **settings), rows, markers)


def _cut(panel: Panel, rows: int, markers: np.ndarray | None) -> tuple[Panel, np.ndarray]:
    values, notes = panel.values, panel.notes
    if markers is not None:
        values, masked = mask_markers(values, markers, panel.channels)
        notes += tuple(masked)
    skipped = max(0, len(panel) - rows)
    tail = replace(panel, values=values[skipped:], first=panel.first + skipped, notes=notes)
    return tail, forward_fill(values)[skipped:]


def _recent_parts(
    frame: pd.DataFrame, steps: int, clock: Clock | None, channels: Sequence[str]
) -> Iterator[tuple[pd.DataFrame, list[Any]]]:
    """The rows of the last `steps` steps, then of ever more, while that is a saving.

    Each part comes with the labels of its time column, if it has one.
    """
    if not channels or len(frame) < 2 * steps or not frame.columns.is_unique:
        return
    if clock is None:
        while 2 * steps < len(frame):
            yield frame.iloc[-steps:], []
            steps *= _GROWTH
        return
    labels = ["ds"] if is_long(frame.columns.tolist()) else find_time(frame, set(channels))
    if labels is None or (times := _times(frame, labels, clock)) is None:
        return
    # pandas remembers whether an index is sorted. A column has to be read once.
    in_order = times is frame.index and times.is_monotonic_increasing
    numbers = times.to_numpy(None if clock.unit == "count" else f"M8[{times.unit}]").view(np.int64)
    end = int(numbers[-1] if in_order else numbers.max())
    step: float = {"month": 31 * DAY, "business day": 2 * DAY}.get(clock.unit, 1) * clock.size
    if clock.unit != "count":
        step *= _PER_MICROSECOND[times.unit]
    while (since := end - int(steps * step) - 1) > np.iinfo(np.int64).min:
        if in_order:
            recent = np.arange(np.searchsorted(numbers, since), len(frame))
        else:
            recent = np.flatnonzero(numbers >= since)
        if 2 * len(recent) > len(frame):
            return
        suffix = recent[0] + len(recent) == len(frame)
        yield frame.iloc[recent[0] :] if suffix else frame.take(recent), labels
        steps *= _GROWTH


def _times(frame: pd.DataFrame, labels: list[Any], clock: Clock) -> pd.Index | None:
    """The frame's times, if they can be had without real parsing."""
    if len(labels) > 1:
        return None
    times = column_cells(frame, labels[0]) if labels else frame.index
    if clock.unit == "count":
        return times if times.dtype == np.int64 else None
    return times if isinstance(times, pd.DatetimeIndex) else parse_iso(times)
