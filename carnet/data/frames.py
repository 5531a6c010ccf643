"""Turn frames and arrays into a Panel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.clock import Clock
from carnet.data.columns import LONG, channel_values, is_long, split_time
from carnet.data.grid import check_overlap, place, spread
from carnet.data.notes import counted, listed
from carnet.data.panel import Form, Panel
from carnet.data.zones import settle_zone
from carnet.errors import CarnetError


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
    frame, form = as_pandas(data)
    panel = frame_to_panel(frame, form, timezone=timezone, clock=clock, channels=channels)
    return carry_over(data, panel)


def as_pandas(data: Any) -> tuple[pd.DataFrame, Form]:
    """`data` as a pandas frame, which may share its memory, and the kind of thing it was."""
    if isinstance(data, pd.DataFrame):
        if data.index.nlevels > 1 or (data.index.name in LONG[:2] and "y" in data):
            levels = [name for name in data.index.names if name not in data.columns]
            if data.index.nlevels > 1 or is_long([*levels, *data.columns]):
                data = data.reset_index(levels)
        return data, Form()
    if isinstance(data, Panel):
        return data.to_wide(), Form()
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
    return table.to_pandas(date_as_object=False, split_blocks=True, ignore_metadata=True), form


def carry_over(data: Any, panel: Panel) -> Panel:
    """If `panel` was made from another Panel, give it that one's form and notes."""
    if not isinstance(data, Panel):
        return panel
    form = data.form
    if form.labels is not None:
        form = replace(
            form, labels=form.labels[pd.Index(data.channels).get_indexer(panel.channels)]
        )
    return replace(panel, form=form, notes=tuple(dict.fromkeys(data.notes + panel.notes)))


def frame_to_panel(
    frame: pd.DataFrame,
    form: Form,
    *,
    timezone: str | None = None,
    clock: Clock | None = None,
    channels: Sequence[str] | None = None,
    time_column: Any = None,
    dayfirst: bool | None = None,
) -> Panel:
    if 0 in frame.shape:
        raise CarnetError(f"The data is empty: it has shape {frame.shape}. Give rows of numbers.")
    _check_distinct(frame.columns)
    notes: list[str] = []
    long = is_long(frame.columns)
    times, used, form = split_time(frame, form, "ds" if long else time_column, dayfirst, notes)
    series = None
    if long:
        if extra := [name for name in frame.columns if name not in LONG]:
            notes.append(f"Left out columns other than unique_id, ds and y: {listed(extra)}.")
        series, labels = frame["unique_id"].factorize()
        if series.min() < 0:
            raise CarnetError("Some rows have no unique_id. Name their series, or remove them.")
        _check_distinct(labels)
        values = channel_values(frame["y"].to_frame(), (), ["y"], notes)[0]
        form = replace(form, kind="long", labels=labels)
    else:
        values, labels = channel_values(frame, used, channels or (), notes)
        form = replace(form, labels=labels)
    names = tuple(map(str, labels.tolist()))

    first = 0
    if times is not None:
        if times.hasnans:
            notes.append(f"Left out {counted(times.isna().sum(), 'row')} with no timestamp.")
            times, values, series = _rows(times.notna(), times, values, series)
        if series is not None:
            check_overlap(times, series, names)
        times, zone = settle_zone(times, series, timezone, clock)
        clock, ticks, on_grid = place(times, zone, clock, notes)
        if not on_grid.all():
            ticks, values, series = _rows(on_grid, ticks, values, series)
        values, first = spread(clock, ticks, values, series, names, notes), int(ticks.min())
    elif clock is not None:
        raise CarnetError(
            "The model was fitted on data with timestamps, and this data has none. "
            "Give it a time index or a time column."
        )
    panel = Panel(values, names, clock, first, form, tuple(notes))
    return panel if channels is None else _in_order(panel, labels, tuple(channels))


def _rows(keep: np.ndarray, *arrays: Any) -> list[Any]:
    return [None if array is None else array[keep] for array in arrays]


def _check_distinct(labels: pd.Index) -> None:
    names = list(map(str, labels.tolist()))
    if len(set(names)) < len(names):
        twice = [name for name, count in Counter(names).items() if count > 1]
        raise CarnetError(f"More than one column is named {listed(twice)}. Give each its own name.")


def _in_order(panel: Panel, labels: pd.Index, channels: tuple[str, ...]) -> Panel:
    if panel.channels == channels:
        return panel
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
    form = replace(panel.form, labels=labels[order])
    return replace(panel, values=panel.values[:, order], channels=channels, form=form)
