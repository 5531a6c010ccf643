"""Add to a panel: new rows of its series, and the future of its known columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.alignment import own_grid
from carnet.data.covariates import read_covariates, with_holidays
from carnet.data.frames import assemble, finished, read_table_rows
from carnet.data.grid import ABSENT, check_memory
from carnet.data.keys import id_names
from carnet.data.notes import counted, listed
from carnet.data.panel import Form, Panel
from carnet.data.ragged import Ragged
from carnet.data.results import own_stamps
from carnet.data.roles import LONG
from carnet.data.rows import place_rows
from carnet.data.table import as_table
from carnet.errors import CarnetError

_LONGEST_PAUSE = 100  # steps with no row that may always lie before new ones


def with_future(
    panel: Panel, horizon: int, future: Any = None, *, timezone: str | None = None
) -> Panel:
    """`panel` with its known columns filled for `horizon` steps after each series' end.

    The values come from `future`, a frame with the time and the known columns, or else from the
    rows that followed the data's last value.
    """
    names = panel.columns.known
    if future is not None:
        if not names:
            raise CarnetError(
                "future holds the coming values of known columns, and the model has none. "
                "Leave it out, or fit with known set to those columns."
            )
        panel = _laid_on(panel, horizon, future, timezone)
    if names:
        ticks = panel.ends[:, None] + np.arange(horizon)
        ticks = ticks[:1] if panel.known.shared and panel.aligned else ticks
        lacking = np.isnan(panel.known.at(np.arange(len(ticks))[:, None], ticks)[..., : len(names)])
        if lacking.any():
            series, step, column = np.unravel_index(lacking.argmax(), lacking.shape)
            stamp = own_stamps(panel, np.array([series]), ticks[series, step : step + 1])[0]
            whose = "" if panel.known.shared else f" of {panel.channels[series]!r}"
            raise CarnetError(
                f"The known column {names[column]!r}{whose} has no value for {stamp}. Give its "
                f"next {counted(horizon, 'step')} in future (--future), or as last rows of the "
                "data whose targets are empty."
            )
    return with_holidays(panel, panel.ends + horizon)


def _laid_on(panel: Panel, horizon: int, future: Any, timezone: str | None) -> Panel:
    table, columns = as_table(future, "the future frame"), panel.columns
    present = {*map(str, table.frame.columns), *map(str, table.frame.index.names)}
    if lacking := [name for name in columns.known if name not in present]:
        stamp = panel.stamps(panel.ends[:1])[0]
        raise CarnetError(
            f"The future frame has no column {listed(lacking)}. Give its values from {stamp} on."
        )
    like = replace(panel, columns=replace(columns, value=(), past=()))
    table, rows = read_table_rows(table, None, like)
    notes = list(table.notes)
    placed = place_rows(rows, timezone, like, notes)
    given = [rows.frame[rows.named[name]] for name in columns.known]
    data = read_covariates(given, len(rows.frame), panel.known_columns, table.spelling, notes)[0]
    data = data[placed.order]
    if columns.id and not rows.names and len(panel.channels) > 1:
        _check_shared(data, placed.slots.steps, columns.id)
    placed.slots.report(data, None, notes)
    top, known = placed.slots.spread(data), _without_holidays(panel)
    series = source = np.arange(len(panel.channels))
    if rows.names:
        ids = panel.channels if panel.form.ids is None else id_names(panel.form.ids)
        source = pd.Index(rows.names).get_indexer(ids)
        series, source = series[source >= 0], source[source >= 0]
    elif known.shared and panel.aligned:
        series = source = series[:1]
    top, ends = top.select(source), panel.ends[series]
    if panel.clock is None:
        top = replace(top, first=ends)
    elif not len(series):
        raise CarnetError(
            f"The future frame has the series {listed(rows.names or ())}, but the data has "
            f"{listed(panel.channels)}. Name them alike."
        )
    if known.shared and (rows.names or len(series) > 1):
        known = known.select(np.arange(len(panel.channels)))
    # Only the horizon is taken, so that a far-off row costs nothing and history stays as it was.
    steps = top.at(np.arange(len(series))[:, None], ends[:, None] + np.arange(horizon))
    top = Ragged.of(steps.reshape(-1, top.width), ends, np.full(len(series), horizon))
    return replace(panel, known=known.overlaid(top, series)).noting(notes)


def _check_shared(data: np.ndarray, steps: np.ndarray, ids: tuple[str, ...]) -> None:
    """Rows with no ids serve every series, so those for one time must agree."""
    again = np.flatnonzero(steps == 0)
    if not np.array_equal(data[again], data[again - 1], equal_nan=True):
        raise CarnetError(
            f"The future frame has no column {listed(ids)}, and its rows for one time differ. "
            "Add the series' ids, or give one row for each time to serve all series."
        )


def _without_holidays(panel: Panel) -> Ragged:
    own = len(panel.columns.known)
    return replace(panel.known, data=panel.known.data[:, :own]) if own else Ragged.none()


def is_bare_header(rows: Any, panel: Panel) -> bool:
    """Whether `rows` has columns and no row. Stray text looks so too, so they must be `panel`'s."""
    if isinstance(rows, Panel):
        return False
    table = as_table(rows)
    names = [*map(str, table.frame.columns)]
    if len(table.frame) or not names:
        return False
    wanted = panel.columns.value or panel.channels
    if table.form.kind != "array" and {*wanted, *panel.channels, LONG[2]}.isdisjoint(names):
        raise CarnetError(
            f"The data has no rows, and its header has {listed(names)} where the model expects "
            f"{listed(wanted)}. Check that it is the right data."
        )
    return True


def append(panel: Panel, rows: Any, *, timezone: str | None = None) -> Panel:
    """`panel` with further `rows`, whose values replace those that it has for the same time.

    New series come last, and the notes are those of the new rows. Rows with no timestamps follow
    the panel's last one, unless they are a Panel, which has its own place.
    """
    if isinstance(rows, Panel) and rows.clock is None:
        new = replace(rows, known=_without_holidays(rows))
    else:
        new = assemble(*read_table_rows(rows, None, panel), timezone, panel, appending=True)
        new = new if new.clock else new.shifted(int(panel.ends.max()))
    where, count = new.index_in(panel.channels), len(panel.channels)
    added = np.flatnonzero(where < 0)
    where[added] = count + np.arange(len(added))
    new = new.noting(_check_reach(panel, new, where))

    def joined(old: Ragged, top: Ragged) -> Ragged:
        if not old.width:
            return old
        if panel.form.ids is None and new.form.ids is None and old.shared:
            return old.overlaid(top, np.zeros(1, np.int64))
        return old.select(np.arange(count)).overlaid(top.select(np.arange(len(where))), where)

    both = replace(
        panel,
        values=panel.values.overlaid(new.values, where, ABSENT),
        channels=panel.channels + tuple(new.channels[each] for each in added.tolist()),
        known=joined(_without_holidays(panel), new.known),
        past=joined(panel.past, new.past),
        form=_joined_form(panel, new, added),
        notes=new.notes,
        given=None,
    )
    if panel.form.ids is None:  # a column that the rows lack is missing, whatever absent rows are
        both = replace(both, values=both.values.until(np.full(len(both.first), both.ends.max())))
    return finished(both)


def _check_reach(panel: Panel, new: Panel, where: np.ndarray) -> list[str]:
    """Refuse rows so far from the panel that their date must be wrong, and note a smaller gap.

    A gap longer than the panel would push all of its rows out of a model.
    """
    start, end = int(panel.first.min()), int(panel.ends.max())
    # A new series of a long table may have dates of its own, unless all are to end together.
    own_dates = panel.form.ids is not None and panel.columns.absent != "zero"
    bound = (where < len(panel.channels)) | (not own_dates)
    given = new.values.ticks[(new.values.data[:, 0] != ABSENT) & bound[new.values.owner]]
    ticks = np.sort(pd.unique(np.append(given[given >= end], end - 1)))
    gaps = np.diff(ticks, append=ticks[-1] + 1) - 1
    at = int(gaps.argmax())
    gap = int(gaps[at])
    before, after = panel.stamps([ticks[at], ticks[at] + gap + 1])
    if gap > max(len(panel), len(ticks) - at, _LONGEST_PAUSE):
        raise CarnetError(
            f"The timestamps jump from {before} to {after}. Correct them, or give the rows between."
        )
    check_memory((gap + max(start - int(new.first.min()), 0)) * len(where))
    fate = "zero" if panel.columns.absent == "zero" else "missing"
    note = f"Read {counted(gap, 'step')} with no row between {before} and {after} as {fate}."
    return [note] * bool(gap)


def _joined_form(panel: Panel, new: Panel, added: np.ndarray) -> Form:
    form, extra = panel.form, new.form.select(added)
    if not len(added):
        return form
    labels = None
    if form.labels is not None and extra.labels is not None:
        labels = form.labels.append(extra.labels)
    if form.grids is not None or extra.grids is not None:
        main = own_grid(panel.clock) if panel.clock else 0
        grids = [
            np.tile(main, (count, 1)) if each is None else each
            for each, count in ((form.grids, len(panel.channels)), (extra.grids, len(added)))
        ]
        form = replace(form, grids=np.vstack(grids))
    if form.ids is None:
        return replace(form, labels=labels if extra.ids is None else None)
    if extra.ids is None or extra.ids.shape[1] != form.ids.shape[1]:
        raise CarnetError(
            f"The new series {listed(new.channels[each] for each in added)} need their ids. "
            f"Give the rows as a long table with {listed(form.ids.columns)}."
        )
    ids = {
        label: _joined_ids(form.ids[label], extra.ids.iloc[:, i])
        for i, label in enumerate(form.ids)
    }
    # A type that lists its values, as an Enum does, must list the new ones.
    schema = form.schema
    if schema and any(ids[label].dtype != form.ids[label].dtype for label in ids):
        alike = all(ids[label].dtype == extra.ids.dtypes.get(label) for label in ids)
        schema = extra.schema if alike else None
    return replace(form, labels=labels, ids=pd.DataFrame(ids), schema=schema)


def _joined_ids(old: pd.Series, new: pd.Series) -> pd.Series:
    """Both columns of ids, in the type of the `old` where that can hold the `new`."""
    if isinstance(old.dtype, pd.CategoricalDtype):
        plain = _joined_ids(pd.Series(old.cat.categories), pd.Series(new.tolist()))
        covers = isinstance(new.dtype, pd.CategoricalDtype) and plain.isin(new.cat.categories).all()
        dtype = new.dtype if covers else pd.CategoricalDtype(plain.unique(), old.cat.ordered)
        return pd.concat([plain.take(old.cat.codes), plain[-len(new) :]], ignore_index=True).astype(
            dtype
        )
    try:
        cast = new.astype(old.dtype)
        same = list(map(str, cast.tolist())) == list(map(str, new.tolist()))
    except (ValueError, TypeError, OverflowError, NotImplementedError):
        same = False
    if not same and old.dtype.kind != new.dtype.kind:
        old, new = old.astype(str), new.astype(str)
    return pd.concat([old, cast if same else new], ignore_index=True)
