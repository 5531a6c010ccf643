"""Turn frames, arrays and tables into a Panel."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.columns import ends_in_a_total, read_channels, read_column, without_fillers
from carnet.data.covariates import borrowed, read_covariates, with_holidays
from carnet.data.grid import ABSENT, check_memory, check_pace
from carnet.data.notes import counted, listed
from carnet.data.panel import Columns, Form, Panel
from carnet.data.ragged import Ragged, runs
from carnet.data.results import to_frame
from carnet.data.roles import check_distinct
from carnet.data.rows import Rows, place_rows, read_rows
from carnet.data.table import Table, as_table
from carnet.errors import CarnetError

_SPARE_ROWS = 64  # read beyond a tail, for the empty rows that may follow the last value


def to_panel(
    data: Any,
    columns: Columns | None = None,
    *,
    timezone: str | None = None,
    like: Panel | None = None,
    last: int | None = None,
) -> Panel:
    """Put a wide frame, a long frame, an array, a Table or a Panel on a regular grid.

    `timezone` is the zone of naive stamps, and the one that zoned stamps are converted to. `like`
    is the panel that a model was fitted on: the data must lie on its clock, and is read with its
    columns and their coding. `last` gives the panel's `tail`, and reads little more if it can.
    Missing markers stay as they are: see `find_markers`.
    """
    if isinstance(data, Panel) and (like is None or _coded_alike(data, like)):
        return data.tail(last) if last else data
    table, rows = read_table_rows(data, columns, like)
    if last and (latest := rows.latest(last + last // 4 + _SPARE_ROWS)) is not rows:
        with suppress(CarnetError):  # only the whole can tell whether a fault is real
            part = finished(assemble(table, latest, timezone, like))
            whole = np.bincount(latest.series) == np.bincount(rows.series)
            enough = part.observed_ends - part.first > last + _SPARE_ROWS // 4
            if (enough.reshape(len(whole), -1).all(axis=1) | whole).all():
                skipped = 0 if part.clock else len(rows.series) - len(latest.series)
                return part.tail(last).shifted(skipped)
    panel = finished(assemble(table, rows, timezone, like))
    return panel.tail(last) if last else panel


def _coded_alike(panel: Panel, like: Panel) -> bool:
    fields = ("clock", "known_columns", "past_columns")
    return all(getattr(panel, field) == getattr(like, field) for field in fields)


def read_table_rows(data: Any, columns: Columns | None, like: Panel | None) -> tuple[Table, Rows]:
    table = as_table(to_frame(data) if isinstance(data, Panel) else data)
    columns, notes = columns or Columns(), list(table.notes)
    if like:
        columns = columns.over(like.columns)
        missing = tuple(dict.fromkeys(like.missing + table.spelling.missing))
        table = replace(table, spelling=replace(table.spelling, missing=missing))
    rows = read_rows(table, columns, like, notes)
    return replace(table, notes=tuple(notes)), rows


def assemble(
    table: Table, rows: Rows, timezone: str | None, like: Panel | None, appending: bool = False
) -> Panel:
    """`rows` as a panel yet to be `finished`: its series hold ABSENT and run to their last row.

    Rows for `appending` to `like` may be scattered corrections, so their gaps say nothing.
    """
    columns, notes, absent = rows.columns, list(table.notes), rows.columns.absent
    values, labels = _read_values(table, rows, like, notes)
    if table.file and rows.times is None and len(values) > 10 and ends_in_a_total(values):
        notes.append("Left out the last row, which is the sum of the others.")
        rows, values = rows.take(slice(-1)), values[:-1]
    names = [str(label) for label in labels.tolist()]
    wide = (values, names) if not rows.names and len(names) > 1 else None
    # A model's own channel may be nearly silent for a while, whatever step that suggests.
    compare_steps = not (absent or appending or (wide and like))
    placed = place_rows(rows, timezone, like, notes, compare_steps=compare_steps, wide=wide)
    slots, values = placed.slots, values[placed.order]
    if like and like.clock:
        new = slots.ticks >= like.ends.max() if appending else slice(None)
        check_pace(like.clock, slots.ticks[new], sparse=bool(absent))
    if not (absent or appending):
        slots.check_absent(values, rows.names or (names if len(names) == 1 else None))
    slots.check_span(sparse=bool(absent) or appending, together=absent == "zero")
    slots.report(values, None if appending else "zero" if absent == "zero" else "empty", notes)
    if rows.names and not like and (rare := (slots.rows <= 2) & (slots.rows.max() > 20)).any():
        rarest = listed(rows.names[i] for i in np.flatnonzero(rare))
        notes.append(f"Hardly any rows have the {'/'.join(columns.id)} {rarest}.")

    form = replace(rows.form, labels=labels, grids=placed.grids)
    owner = np.arange(len(slots.rows)).repeat(len(names))
    covariates: dict[str, Any] = {}
    for role in ("known", "past"):
        given = [rows.frame[rows.named[name]] for name in getattr(columns, role)]
        coding = getattr(like, f"{role}_columns") if like else None
        data, coding = read_covariates(given, len(rows.frame), coding, table.spelling, notes)
        tracks = slots.spread(data[placed.order])
        own = len(names) > 1 and not tracks.shared
        covariates |= {role: tracks.select(owner) if own else tracks, f"{role}_columns": coding}
    if rows.names:
        columns = replace(columns, value=columns.value or tuple(names))
        each = np.tile(np.arange(len(names)), len(rows.names))
        form = replace(replace(form, labels=None).select(owner), labels=labels.take(each))
        several = len(columns.value) > 1
        names = [f"{id_}/{name}" for id_ in rows.names for name in names] if several else rows.names
        check_distinct(names, len(set(names)), "series")
    elif like and form.kind == "array":
        names = _in_order(names, like)
        form = replace(form, labels=like.form.labels if like.form.ids is None else None)
    return Panel(
        _by_column(slots.spread(values, ABSENT)),
        tuple(names),
        placed.clock,
        **covariates,
        columns=columns,
        form=_for_answers(form, table.file, placed.clock is not None),
        notes=tuple(notes),
        missing=table.spelling.missing,
        given=placed.given,
    )


def _read_values(
    table: Table, rows: Rows, like: Panel | None, notes: list[str]
) -> tuple[np.ndarray, pd.Index]:
    columns, frame = rows.columns, rows.frame
    covariates = {*columns.known, *columns.past}
    names = [name for name in columns.value or rows.named if name in rows.named]
    names = [name for name in names if name not in covariates]
    if columns.value and (extra := rows.named.keys() - covariates - set(names)):
        extra_names = listed(name for name in rows.named if name in extra)
        notes.append(f"Left out columns that are neither values nor covariates: {extra_names}.")
    chosen = [rows.named[name] for name in names]
    if len(columns.value) == len(names) == 1:
        labels = frame.columns[[frame.columns.tolist().index(chosen[0])]]
        return read_column(frame[chosen[0]], table.spelling, notes), labels
    if len(names) < frame.shape[1] or columns.value:
        frame = frame.iloc[:, frame.columns.get_indexer(chosen)]
    wanted = {*columns.value, *columns.targets, *(like.channels if like and not rows.names else ())}
    values, labels = read_channels(frame, wanted, table.spelling, notes, bool(columns.value))
    return without_fillers(values, labels, wanted, notes) if table.file else (values, labels)


def _by_column(tracks: Ragged) -> Ragged:
    """A track of width 1 for each column of each of `tracks`."""
    width, cells = tracks.width, len(tracks.data)
    data, lengths = tracks.data.T.reshape(-1, 1), tracks.lengths.repeat(width)
    if width > 1 and not tracks.shared:
        data = data[runs((tracks.offsets[:-1, None] + cells * np.arange(width)).ravel(), lengths)]
    return Ragged.of(data, tracks.first.repeat(width), lengths)


def _in_order(names: list[str], like: Panel) -> list[str]:
    """An array's columns have no names, so they take the model's."""
    if len(names) != len(like.channels):
        raise CarnetError(
            f"The array has {counted(len(names), 'column')}, but the model was fitted on "
            f"{len(like.channels):,}: {listed(like.channels)}. Give one column for each, in order."
        )
    return list(like.channels)


def _for_answers(form: Form, file: bool, timed: bool) -> Form:
    """`form` with only what answers need. A file's have real dates, as their first column."""
    name = None if file and re.fullmatch(r"Unnamed: \d+", str(form.time_name)) else form.time_name
    if name is None and (file or form.ids is not None or form.library != "pandas"):
        name = "time" if timed else "step"
    if file:
        kind: Any = "wide" if form.ids is None else "long"
        form = replace(form, kind=kind, time_in_index=True, time_dtype=None, time_style=None)
    typed = [*(() if form.ids is None else form.ids), *[name] * (form.time_style == "date")]
    schema = form.schema and pa.schema(field for field in form.schema if field.name in typed)
    return replace(form, time_name=name, schema=schema)


def finished(panel: Panel) -> Panel:
    """End each series where its forecast starts, and read absent rows as zero or as missing.

    Series whose rows stop at one time end together, after the last value that a target among them
    has. In a wide table, and where absent rows are zeros, all series do.
    """
    values, columns = panel.values, panel.columns
    seen = values.observed_ends
    decides = seen > values.first
    if not decides.any():
        raise CarnetError(f"The data has no value of {listed(panel.channels)}. Give some numbers.")
    if (
        columns.targets
        and (chosen := decides & pd.Index(panel.channels).isin(columns.targets)).any()
    ):
        decides = chosen
    ends = np.full_like(seen, seen[decides].max())
    if panel.form.ids is not None and columns.absent != "zero" and not panel.aligned:
        group, stops = pd.factorize(values.ends)
        group_ends = np.minimum(stops, ends[0])
        group_ends[group[decides]] = seen.min()
        np.maximum.at(group_ends, group[decides], seen[decides])
        ends = group_ends[group]
    check_memory(int((ends - values.first).sum()))
    values = values.until(ends, ABSENT)
    if (absent := values.data == ABSENT).any():
        fill = 0.0 if columns.absent == "zero" else np.nan
        values = replace(values, data=np.where(absent, fill, values.data))
    known = borrowed(panel.known, ends) if columns.absent == "zero" else panel.known
    past = panel.past.cut(None, ends)
    return with_holidays(replace(panel, values=values, known=known, past=past))
