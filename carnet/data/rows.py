"""Read which series and time each row of a table belongs to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.alignment import align, check_steps, own_grid
from carnet.data.grid import Slots, place
from carnet.data.keys import find_keys, id_names, read_keys
from carnet.data.notes import listed
from carnet.data.panel import Columns, Form, Panel
from carnet.data.ragged import runs
from carnet.data.roles import check_distinct, flattened, labels_by_name, settled, time_labels
from carnet.data.table import Table
from carnet.data.time.clock import Clock, to_instants
from carnet.data.time.finding import read_time
from carnet.data.time.zones import settle_zone
from carnet.errors import CarnetError


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's rows. Here a wide table is one series with many columns."""

    frame: pd.DataFrame
    named: dict[str, Any]  # the labels of the columns that are neither time nor ids, by name
    columns: Columns
    form: Form
    times: pd.Index | None
    series: np.ndarray  # [rows]
    names: list[str] | None  # of the series, in a long table
    subject: str  # what errors call the table

    def take(self, rows: np.ndarray | slice) -> "Rows":
        times = None if self.times is None else self.times[rows]
        return replace(self, frame=self.frame.iloc[rows], times=times, series=self.series[rows])

    def latest(self, count: int) -> "Rows":
        """The last `count` rows of each series, if the rows are in order; otherwise all."""
        if self.names is None:
            in_order = self.times is None or self.times.is_monotonic_increasing
            return self.take(slice(-count, None)) if in_order and len(self.series) > count else self
        counts = np.bincount(self.series)
        kept = np.minimum(counts, count)
        if self.times is None or 2 * kept.sum() > len(self.series):
            return self
        order = np.argsort(self.series, kind="stable")
        if np.count_nonzero(_falls(self.series[order], to_instants(self.times)[order])):
            return self
        return self.take(order[runs(np.cumsum(counts) - kept, kept)])


def read_rows(table: Table, columns: Columns, like: Panel | None, notes: list[str]) -> Rows:
    frame, form, times = flattened(table, columns), table.form, None
    named = labels_by_name(frame.columns)
    columns = settled(table, columns, frame, named, like)
    if (time := time_labels(table, frame, named, columns, like)) is not None:
        if time and form.schema and pa.types.is_date(form.schema.field(time[0]).type):
            form = replace(form, time_style="date")
        times, form = read_time(
            frame, time, form, like.clock if like else None, table.dayfirst, notes
        )
        if times.hasnans:
            frame, times = frame[times.notna()], times[times.notna()]
        if columns.time and time:
            columns = replace(columns, time=tuple(map(str, time)))
    roles = [*map(str, time or ()), *columns.id, *columns.value, *columns.known, *columns.past]
    if twice := [name for name, count in Counter(roles).items() if count > 1]:
        raise CarnetError(
            f"{twice[0]!r} already holds the time or the series' ids. Give each column one role."
        )
    for label in time or ():
        del named[str(label)]
    if not columns.id and form.kind != "array":
        wide = like.channels if like and like.form.ids is None else ()
        taken = {*columns.value, *columns.known, *columns.past, *columns.targets, *wide}
        spare = [label for name, label in named.items() if name not in taken]
        if spare and (keys := find_keys(frame, spare, times)):
            notes.append(f"Read one series for each {listed(keys)}.")
            columns = replace(columns, id=tuple(map(str, keys)))
    if not columns.id:
        series = np.zeros(len(frame), np.int64)
        return Rows(frame, named, columns, form, times, series, None, table.subject)
    series, ids = read_keys(frame, [named.pop(name) for name in columns.id], table.file)
    names = id_names(ids)
    check_distinct(names, len(set(names)), "series")
    form = replace(form, kind="long", ids=ids)
    return Rows(frame, named, columns, form, times, series, names, table.subject)


@dataclass(frozen=True, eq=False)
class Placed:
    slots: Slots
    order: np.ndarray | slice  # the rows that `slots` holds
    clock: Clock | None
    grids: np.ndarray | None = None  # each series' own, if they differ
    given: np.ndarray | None = None  # the instants that the clock was found from


def place_rows(
    rows: Rows,
    timezone: str | None,
    like: Panel | None,
    notes: list[str],
    *,
    compare_steps: bool = False,
    wide: tuple[np.ndarray, Sequence[str]] | None = None,
) -> Placed:
    """Put `rows` on a clock, which is that of `like` if there is one.

    With a `wide` table's values and their names, each column's step is taken from its own values.
    """
    series, clock, count = rows.series, like.clock if like else None, len(rows.names or [None])
    _check_kind(rows, like)
    order: Any
    if rows.times is None:
        order = np.argsort(series, kind="stable")
        ticks = runs(np.zeros(count, np.int64), np.bincount(series))
        return Placed(Slots(Clock("count"), ticks, series[order], count), order, None)
    times, zone = settle_zone(rows.times, series if rows.names else None, timezone, clock)
    instants, calendar = to_instants(times), isinstance(times, pd.DatetimeIndex)
    order = slice(None)
    if _falls(series, instants).any():
        order = np.argsort(series, kind="stable")
        if _falls(series[order], instants[order]).any():
            order = np.lexsort((instants, series))
            notes += [] if rows.names else ["Sorted the rows by time."]
        series, instants = series[order], instants[order]

    cells: Any = slice(None)
    owner, names, grids = series, rows.names, None
    if wide and (seen := ~np.isnan(wide[0][order])).mean(axis=0).min() < 0.75:
        (owner, cells), names = np.nonzero(seen.T), list(wide[1])
    if names and len(owner):
        if compare_steps:
            check_steps(instants[cells], owner, names, zone, calendar)
        mixed = like is not None and like.form.grids is not None
        if calendar and (aligned := align(instants[cells], owner, zone, clock, mixed)):
            instants = instants.copy()
            instants[cells], clock, grids = aligned
            moved = np.flatnonzero((grids != grids[np.bincount(owner).argmax()]).any(axis=1))
            if len(moved):
                notes.append(
                    f"Matched the stamps of {listed(names[i] for i in moved)} with those of the "
                    f"other series in the same period of {clock.step}."
                )
            elif (grids == own_grid(clock)).all():
                grids = None
    sparse = bool(rows.columns.absent)
    clock, ticks, on_grid = place(
        instants, zone, calendar, clock, notes, sparse=sparse, names=names
    )
    if not on_grid.all() or _falls(series, ticks).any():
        kept = np.flatnonzero(on_grid)[np.lexsort((ticks[on_grid], series[on_grid]))]
        order, ticks, series = np.arange(len(ticks))[order][kept], ticks[kept], series[kept]
    slots = Slots(clock, ticks, series, count)
    return Placed(slots, order, clock, grids if rows.names else None, None if like else instants)


def _falls(series: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Which rows belong before the one above them, in the order of series and then of time."""
    return (series[1:] < series[:-1]) | ((series[1:] == series[:-1]) & (times[1:] < times[:-1]))


def _check_kind(rows: Rows, like: Panel | None) -> None:
    times, subject = rows.times, rows.subject
    if like is None or (times is None and like.clock is None):
        return
    if times is None:
        raise CarnetError(
            f"The model was fitted on data with timestamps, and {subject} has none. "
            "Give it a time index or a time column."
        )
    if like.clock is None:
        raise CarnetError(
            f"The model was fitted on data with no timestamps, and {subject} has them. "
            "Remove them, or fit again on data that has them."
        )
    if (calendar := isinstance(times, pd.DatetimeIndex)) == (like.clock.unit == "count"):
        kinds = ("whole numbers", "timestamps")
        raise CarnetError(
            f"The model's times are {kinds[not calendar]}, but those of {subject} are "
            f"{kinds[calendar]}. Give times of the kind it was fitted on."
        )
