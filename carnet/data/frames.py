"""Turn frames and arrays into a Panel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.clock import Clock, to_instants
from carnet.data.columns import read_channels, read_column
from carnet.data.grid import check_overlap, place, spread
from carnet.data.notes import counted, listed
from carnet.data.panel import Form, Panel
from carnet.data.text.numerals import Spelling
from carnet.data.times import find_time, read_time
from carnet.data.zones import settle_zone
from carnet.errors import CarnetError

LONG = ("unique_id", "ds", "y")


def to_panel(
    data: Any,
    *,
    timezone: str | None = None,
    clock: Clock | None = None,
    channels: Sequence[str] | None = None,
) -> Panel:
    """Put a wide frame, a long frame, an array or a Panel on a regular grid.

    `timezone` is the zone of naive stamps, and the one that zoned stamps are converted to. For a
    fitted model pass its `clock`, which the data must lie on, and its `channels`, which the data
    must have and which set the order. Missing markers stay as they are: see `find_markers`.
    """
    if isinstance(data, Panel):
        return _regrid(data, timezone, clock, channels)
    frame, form = as_pandas(data)
    return frame_to_panel(frame, form, timezone=timezone, clock=clock, channels=channels)


def is_long(columns: Iterable[Any]) -> bool:
    return set(LONG) <= set(columns)


def as_pandas(data: Any) -> tuple[pd.DataFrame, Form]:
    """`data` as a pandas frame, which may share its memory, and the kind of thing it was."""
    if isinstance(data, pd.DataFrame):
        if data.index.nlevels > 1 or (data.index.name in LONG[:2] and "y" in data):
            levels = [i for i, name in enumerate(data.index.names) if name not in data.columns]
            if data.index.nlevels > 1 or is_long([data.index.name, *data.columns]):
                data = data.reset_index(levels)
        return data, Form()
    if isinstance(data, pd.Series):
        return as_pandas(data.to_frame())[0], Form(flat=True)
    if isinstance(data, np.ndarray):
        if data.ndim not in (1, 2):
            raise CarnetError(f"The array has shape {data.shape}. Give [rows, channels].")
        return pd.DataFrame(data, copy=False), Form("array", flat=data.ndim == 1)
    import narwhals as nw

    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise CarnetError(
            f"The data is of type {type(data).__name__}. Give a DataFrame or a 2-D NumPy array; "
            "carnet.read_series(path) reads a file."
        )
    table = frame.to_arrow()
    dates = any(str(kind).startswith("date") for kind in table.schema.types)
    form = Form(library=frame.implementation.value, time_style="date" if dates else None)
    table = table.replace_schema_metadata()
    return table.to_pandas(date_as_object=False, split_blocks=True, use_threads=False), form


def _regrid(
    panel: Panel, timezone: str | None, clock: Clock | None, channels: Sequence[str] | None
) -> Panel:
    notes = list(panel.notes)
    if clock not in (None, panel.clock) or (timezone and panel.clock):
        # Empty rows stand for gaps, and the other clock may have no place for them.
        rows = np.flatnonzero(~np.isnan(panel.values).all(axis=1))
        rows = np.union1d(rows, [0, len(panel) - 1])
        times = panel.stamps(rows) if panel.clock else None
        repairs: list[str] = []
        values, clock, first, given = _on_grid(
            times, panel.values[rows], None, panel.channels, timezone, clock, repairs
        )
        notes += [note for note in repairs if not note.startswith("Added")]
        panel = replace(panel, values=values, clock=clock, first=first, given=given)
    return in_order(replace(panel, notes=tuple(dict.fromkeys(notes))), channels)


def frame_to_panel(
    frame: pd.DataFrame,
    form: Form,
    *,
    timezone: str | None = None,
    clock: Clock | None = None,
    channels: Sequence[str] | None = None,
    time_columns: Sequence[Any] | None = None,
    dayfirst: bool | None = None,
    spelling: Spelling | None = None,
) -> Panel:
    """`to_panel` for a pandas frame. An empty `time_columns` says that it has no time."""
    if 0 in frame.shape:
        raise CarnetError(f"The data is empty: it has shape {frame.shape}. Give rows of numbers.")
    _check_distinct(frame.columns)
    notes: list[str] = []
    spelling, wanted = spelling or Spelling(), frozenset(channels or ())
    long = is_long(frame.columns.tolist())
    if long or time_columns is not None:
        used = ["ds"] if long else time_columns or None
    else:
        used = find_time(frame, wanted)
    times = series = None
    if used is not None:
        times, form = read_time(frame, used, form, clock, dayfirst, notes)
        if times.hasnans:
            frame, times = _rows(times.notna(), frame, times)
    if long:
        if extra := [name for name in frame.columns.tolist() if name not in LONG]:
            notes.append(f"Left out columns other than unique_id, ds and y: {listed(extra)}.")
        series, labels = frame["unique_id"].factorize()
        if series.min() < 0:
            raise CarnetError("Some rows have no unique_id. Name their series, or remove them.")
        _check_distinct(labels)
        counts = np.bincount(series)
        if (rare := (counts <= 2) & (counts.max() > 20)).any():
            notes.append(f"Hardly any rows have the unique_id {listed(labels[rare])}.")
        values = read_column(frame["y"], spelling, notes)
    else:
        values, labels = read_channels(frame, used or (), wanted, spelling, notes)
    form = replace(form, kind="long" if long else form.kind, labels=labels)
    names = tuple(map(str, labels.tolist()))
    values, clock, first, given = _on_grid(times, values, series, names, timezone, clock, notes)
    panel = Panel(values, names, clock, first, form, tuple(notes), spelling.missing, given)
    return in_order(panel, channels)


def _on_grid(
    times: pd.Index | None,
    values: np.ndarray,
    series: np.ndarray | None,
    names: tuple[str, ...],
    timezone: str | None,
    clock: Clock | None,
    notes: list[str],
) -> tuple[np.ndarray, Clock | None, int, np.ndarray | None]:
    if times is None:
        if clock is not None:
            raise CarnetError(
                "The model was fitted on data with timestamps, and this data has none. "
                "Give it a time index or a time column."
            )
        return values, None, 0, None
    if series is not None:
        check_overlap(times, series, names)
    times, zone = settle_zone(times, series, timezone, clock)
    given = None if clock else to_instants(times)
    clock, ticks, on_grid = place(times, zone, clock, notes)
    if not on_grid.all():
        ticks, values, series = _rows(on_grid, ticks, values, series)
    return spread(clock, ticks, values, series, names, notes), clock, int(ticks.min()), given


def _rows(keep: np.ndarray, *arrays: Any) -> list[Any]:
    return [None if array is None else array[keep] for array in arrays]


def _check_distinct(labels: pd.Index) -> None:
    names = list(map(str, labels.tolist()))
    if len(set(names)) < len(names):
        twice = [name for name, count in Counter(names).items() if count > 1]
        raise CarnetError(f"More than one column is named {listed(twice)}. Give each its own name.")


def in_order(panel: Panel, channels: Sequence[str] | None) -> Panel:
    if channels is None or panel.channels == tuple(channels):
        return panel
    channels = tuple(channels)
    if panel.form.kind == "array":  # its columns have no names, so they are taken in order
        if len(panel.channels) != len(channels):
            raise CarnetError(
                f"The array has {counted(len(panel.channels), 'column')}, but the model was fitted "
                f"on {len(channels):,}: {listed(channels)}. Give one column for each, in order."
            )
        return replace(panel, channels=channels, form=replace(panel.form, labels=None))
    where, known = {name: i for i, name in enumerate(panel.channels)}, set(channels)
    faults = []
    if absent := [name for name in channels if name not in where]:
        faults.append(f"lacks the model's {listed(absent)}")
    if unknown := [name for name in panel.channels if name not in known]:
        faults.append(f"has {listed(unknown)}, unknown to the model")
    if faults:
        raise CarnetError(f"The data {' and '.join(faults)}. Give the channels it was fitted on.")
    order = [where[name] for name in channels]
    labels = panel.form.labels
    form = replace(panel.form, labels=None if labels is None else labels[order])
    return replace(panel, values=panel.values[:, order], channels=channels, form=form)
