"""Lay forecasts out as the caller's data was laid out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.alignment import own_clocks
from carnet.data.grid import MAX_SPARSITY
from carnet.data.keys import id_names
from carnet.data.missing import find_markers, mask_markers
from carnet.data.notes import listed
from carnet.data.panel import Form, Panel, by_tick
from carnet.data.ragged import runs
from carnet.data.time.clock import from_instants
from carnet.errors import CarnetError

MODEL = "CARNet"
Bands = Mapping[float, tuple[np.ndarray, np.ndarray]]  # level -> (low, high)
Quantiles = Mapping[float, np.ndarray]


def forecast_frame(
    panel: Panel,
    forecast: np.ndarray,
    *,
    bands: Bands | None = None,
    quantiles: Quantiles | None = None,
) -> Any:
    """`forecast` [series, horizon] for the steps after each series' end, in `panel`'s form."""
    form = panel.form
    if form.kind == "array" and not (bands or quantiles):
        return forecast[0] if form.flat else np.ascontiguousarray(forecast.T)
    parts = {suffix: part[None] for suffix, part in _parts(forecast, bands, quantiles).items()}
    frame = _lay_out(panel, panel.ends[None], parts, cutoffs=False)
    return frame.iloc[:, 0] if form.flat and form.kind == "wide" and frame.shape[1] == 1 else frame


def backtest_frame(
    panel: Panel,
    origins: np.ndarray,
    forecast: np.ndarray,
    *,
    bands: Bands | None = None,
    quantiles: Quantiles | None = None,
) -> Any:
    """`forecast` [windows, series, horizon] beside `panel`'s own values, in its form.

    `origins` [windows, series] holds the tick of each first forecast step, and the `cutoff` column
    the stamp before it. A long frame leaves out the windows before a series starts.
    """
    ticks = origins[..., None] + np.arange(forecast.shape[-1])
    truth = panel.at(np.arange(len(panel.channels))[:, None], ticks)
    parts = {**_parts(forecast, bands, quantiles), "-truth": truth}
    return _lay_out(panel, origins, parts, cutoffs=True)


def series_frame(panel: Panel) -> pd.DataFrame:
    """A row for each series, with the columns that name it."""
    form = panel.form
    if form.ids is None:
        return pd.DataFrame({"series": _labels(panel).to_flat_index()})
    return (
        form.ids.assign(value=_labels(panel)) if len(panel.columns.value) > 1 else form.ids.copy()
    )


def to_series(panel: Panel) -> pd.DataFrame:
    """What `read_series` gives: `to_frame` without the markers, and with the notes."""
    panel = mask_markers(panel, find_markers(panel))
    frame = to_frame(panel)
    frame.attrs["notes"] = panel.notes
    return frame


def to_frame(panel: Panel) -> pd.DataFrame:
    """A panel's values, covariates and future rows as a pandas frame.

    It is wide, unless each series has covariates of its own or the series lie apart in time.
    """
    form, count = panel.form, len(panel.channels)
    given = [(panel.known, panel.known_columns[: len(panel.columns.known)])]
    given = [each for each in (*given, (panel.past, panel.past_columns)) if each[1]]
    ends = np.maximum(panel.ends, panel.known.ends) if panel.columns.known else panel.ends
    if form.ids is not None and (given or _lie_apart(panel)):
        heads, members = _groups(panel)
        lengths = (ends - panel.first)[heads]
        group, ticks = np.arange(len(heads)).repeat(lengths), runs(panel.first[heads], lengths)
        series = heads[group]
        frame = form.ids.take(series).reset_index(drop=True)
        frame[form.time_name] = own_stamps(panel, series, ticks)
        for label, member in members.items():
            frame[label] = np.where(member[group] < 0, np.nan, panel.at(member[group], ticks))
    else:
        series, ticks = np.zeros(1, np.int64), np.arange(panel.first.min(), ends.max())
        frame = replace(
            panel, values=panel.values.until(np.full(count, ends.max())) if given else panel.values
        ).to_wide()
        if panel.columns.id not in ((), ("unique_id",)):
            frame.columns.name = "/".join(panel.columns.id)
        elif form.labels is not None and form.ids is None:
            frame.columns.name = form.labels.name
    for tracks, covariates in given:
        for covariate, data in zip(covariates, tracks.at(series, ticks).T, strict=False):
            plain = not covariate.boolean or not np.isin(data[~np.isnan(data)], (0, 1)).all()
            frame[covariate.name] = data if plain else pd.array(data, "boolean")
            if (categories := covariate.categories) is not None:
                codes = np.where(data < len(categories), data, -1).astype(np.int64)
                frame[covariate.name] = pd.Categorical.from_codes(codes, categories)
    return frame


def _lie_apart(panel: Panel) -> bool:
    """Whether some series share no date with the rest, or a grid of all would be nearly empty."""
    order = np.argsort(panel.first)
    if (panel.first[order][1:] >= np.maximum.accumulate(panel.ends[order])[:-1]).any():
        return True
    grid = len(order) * int(panel.ends.max() - panel.first.min())
    return grid > MAX_SPARSITY * len(panel.values.data) + 10**6


def own_stamps(panel: Panel, series: np.ndarray, ticks: np.ndarray) -> pd.Index:
    """The stamps of `series` at `ticks`, both 1-D, each on its series' own grid."""
    clock, grids = panel.clock, panel.form.grids
    if clock is None or clock.unit == "count":
        return panel.stamps(ticks)
    instants = by_tick(clock.instants, ticks)
    for own, rows in () if grids is None else own_clocks(clock, grids, series):
        instants[rows] = by_tick(own.instants, ticks[rows])
    return from_instants(instants, clock.timezone)


def _parts(
    forecast: np.ndarray, bands: Bands | None, quantiles: Quantiles | None
) -> dict[str, np.ndarray]:
    """Each array by the suffix of its columns, with the bands nested as in neuralforecast."""
    levels = sorted((bands or {}).items())
    return {
        "": forecast,
        **{f"-lo-{level:g}": low for level, (low, _) in reversed(levels)},
        **{f"-hi-{level:g}": high for level, (_, high) in levels},
        **{f"-q{share:.12g}": part for share, part in sorted((quantiles or {}).items())},
    }


def _labels(panel: Panel) -> pd.Index:
    return pd.Index(panel.channels) if panel.form.labels is None else panel.form.labels


def _groups(panel: Panel) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
    """The first series of each id in a long frame, and by value column each id's series or -1."""
    series, labels = np.arange(len(panel.channels)), _labels(panel)
    if len(panel.columns.value) == 1:
        return series, {labels[0]: series}
    group = pd.Index(id_names(panel.form.ids)).factorize()[0]
    column, distinct = labels.factorize()
    members = np.full((len(distinct), group.max() + 1), -1)
    members[column, group] = series
    return np.unique(group, return_index=True)[1], dict(zip(distinct, members, strict=True))


def _lay_out(panel: Panel, origins: np.ndarray, parts: dict[str, np.ndarray], cutoffs: bool) -> Any:
    """`parts` [windows, series, horizon] as a frame of the caller's library."""
    form = panel.form
    frame = (_wide if form.ids is None else _long)(panel, origins, parts, cutoffs)
    if form.library == "pandas":
        return frame
    import narwhals as nw

    frame = frame.reset_index() if form.ids is None and form.time_in_index and cutoffs else frame
    table = pa.table({str(name): pa.array(column.array) for name, column in frame.items()})
    for field in form.schema or ():
        place = table.column_names.index(field.name)
        table = table.set_column(place, field, table[place].cast(field.type))
    backend: Any = form.library
    return nw.from_arrow(table, backend=backend).to_native()


def _long(
    panel: Panel, origins: np.ndarray, parts: dict[str, np.ndarray], cutoffs: bool
) -> pd.DataFrame:
    form, horizon = panel.form, parts[""].shape[-1]
    heads, members = _groups(panel)
    group, window = np.nonzero((origins[:, heads] > panel.first[heads] - (not cutoffs)).T)
    series, starts = heads[group], origins[window, heads[group]]
    series = series.repeat(horizon)
    ids: Any = form.ids
    columns: list[tuple[Any, Any]] = [*ids.take(series).reset_index(drop=True).items()]
    times = [(form.time_name, (starts[:, None] + np.arange(horizon)).ravel())]
    for name, ticks in times + [("cutoff", (starts - 1).repeat(horizon))] * cutoffs:
        columns.append((name, pd.Series(_as_given(own_stamps(panel, series, ticks), form))))
    for label, member in members.items():
        own = member[group]
        plain = label == "y" and len(members) == 1  # named as in neuralforecast
        names = {"": MODEL, "-truth": label} if plain else {"": label}
        for suffix, part in parts.items():
            cells = part[window, own]
            cells[own < 0] = np.nan
            columns.append((names.get(suffix, f"{names['']}{suffix}"), cells.ravel()))
    _check_names([name for name, _ in columns])
    return pd.DataFrame(dict(columns), copy=False)


def _wide(
    panel: Panel, origins: np.ndarray, parts: dict[str, np.ndarray], cutoffs: bool
) -> pd.DataFrame:
    form, labels, horizon = panel.form, _labels(panel), parts[""].shape[-1]
    ticks = (origins[:, :1] + np.arange(horizon)).ravel()
    index = _as_given(panel.stamps(ticks), form).rename(form.time_name)
    if len(parts) > 1:
        names = [f"{name}{end}" if end else name for name in labels.tolist() for end in parts]
        _check_names(names + ["cutoff"] * cutoffs)
        labels = pd.Index(names, tupleize_cols=False)
    values = np.stack([part.swapaxes(1, 2) for part in parts.values()], axis=-1)
    values = values.reshape(len(index), -1)
    frame = pd.DataFrame(values, index if form.time_in_index else None, labels, copy=False)
    if cutoffs:
        stamps = _as_given(panel.stamps(origins[:, 0].repeat(horizon) - 1), form)
        frame.insert(0, "cutoff", stamps.array)
    if not form.time_in_index:
        frame.insert(0, form.time_name, index.array)
    return frame


def _check_names(names: Sequence[Any]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise CarnetError(
            f"The result would have two columns named {listed(twice)}. Rename that column."
        )


def _as_given(stamps: pd.Index, form: Form) -> pd.Index:
    """`stamps` as periods, dates, numbers or in another unit, if the caller's were."""
    dtype, style = form.time_dtype, form.time_style
    arrow = isinstance(dtype, pd.ArrowDtype)
    if not isinstance(stamps, pd.DatetimeIndex):
        return _as_integers(stamps, dtype)
    if isinstance(dtype, pd.PeriodDtype):
        return stamps.tz_localize(None).to_period(dtype.freq)
    if arrow and pa.types.is_timestamp(dtype.pyarrow_dtype):
        stamps = stamps.as_unit(dtype.pyarrow_dtype.unit)
        return pd.Index(pd.arrays.ArrowExtensionArray(pa.array(stamps)))
    if arrow and pa.types.is_date(dtype.pyarrow_dtype):
        return pd.Index(stamps.date, dtype)
    if style == "date":
        return pd.Index(stamps.date)
    if style and style.startswith("%"):
        return _as_integers(stamps.strftime(style).astype(np.int64), dtype)
    if style:
        since = stamps - pd.Timestamp(0, tz=stamps.tz and "UTC")
        if dtype.kind == "f":
            return since / pd.Timedelta(1, style)
        return _as_integers(since.as_unit(style).astype(np.int64), dtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return stamps.as_unit(dtype.unit)
    if isinstance(dtype, np.dtype) and dtype.kind == "M":
        return stamps.as_unit(np.datetime_data(dtype)[0])
    return stamps


def _as_integers(numbers: pd.Index, dtype: Any) -> pd.Index:
    """`numbers` in the caller's type of integer, if it holds them."""
    if dtype is None or dtype.kind not in "iu":
        return numbers
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return (
        numbers.astype(dtype)
        if limits.min <= numbers.min() <= numbers.max() <= limits.max
        else numbers
    )
