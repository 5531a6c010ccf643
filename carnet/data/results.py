"""Lay forecasts out as the caller's data was laid out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.notes import listed
from carnet.data.panel import Form, Panel
from carnet.errors import CarnetError

MODEL = "CARNet"
Bands = Mapping[float, tuple[np.ndarray, np.ndarray]]  # level -> (low, high)


def forecast_frame(
    panel: Panel,
    forecast: np.ndarray,
    *,
    bands: Bands | None = None,
    targets: Sequence[int] | None = None,
) -> Any:
    """`forecast` [horizon, targets] for the steps after `panel`'s last row, in `panel`'s form.

    `targets` are the positions in `panel.channels` of the forecast's columns (default all).
    """
    form = panel.form
    if form.kind == "array" and not bands:
        return forecast[:, 0] if form.flat else forecast
    rows = len(panel) + np.arange(len(forecast))
    frame = _lay_out(panel, rows, None, _parts(forecast, bands), targets)
    return frame.iloc[:, 0] if form.flat and form.kind == "wide" and frame.shape[1] == 1 else frame


def backtest_frame(
    panel: Panel,
    origins: np.ndarray,
    forecast: np.ndarray,
    truth: np.ndarray,
    *,
    bands: Bands | None = None,
    targets: Sequence[int] | None = None,
) -> Any:
    """`forecast` and `truth` [windows, horizon, targets] as a frame in `panel`'s form.

    `origins` [windows] holds the row of each window's first forecast step, and the `cutoff` column
    the stamp of the row before. Truth is `y` in a long frame and `<channel>-truth` in a wide one.
    """
    origins, horizon = np.asarray(origins), forecast.shape[1]
    rows = (origins[:, None] + np.arange(horizon)).ravel()
    parts = {**_parts(forecast, bands), "-truth": truth}
    parts = {suffix: part.reshape(len(rows), -1) for suffix, part in parts.items()}
    return _lay_out(panel, rows, np.repeat(origins - 1, horizon), parts, targets)


def _parts(forecast: np.ndarray, bands: Bands | None) -> dict[str, np.ndarray]:
    """Each array by the suffix of its columns, with the bands nested as in neuralforecast."""
    levels = sorted((bands or {}).items())
    lows = {f"-lo-{level:g}": low for level, (low, _) in reversed(levels)}
    return {"": forecast, **lows, **{f"-hi-{level:g}": high for level, (_, high) in levels}}


def _lay_out(
    panel: Panel,
    rows: np.ndarray,
    cutoffs: np.ndarray | None,
    parts: dict[str, np.ndarray],
    targets: Sequence[int] | None,
) -> Any:
    form = panel.form
    labels = pd.Index(panel.channels) if form.labels is None else form.labels
    labels = labels if targets is None else labels.take(targets)
    times = {form.time_name: _as_given(panel.stamps(rows), form)}
    if cutoffs is not None:
        times["cutoff"] = _as_given(panel.stamps(cutoffs), form)
    frame = (
        _long(labels, times, parts) if form.kind == "long" else _wide(labels, times, parts, form)
    )
    if form.library == "pandas":
        return frame
    import narwhals as nw

    table = pa.table({str(name): pa.array(column.array) for name, column in frame.items()})
    backend: Any = form.library
    return nw.from_arrow(table, backend=backend).to_native()


def _long(
    labels: pd.Index, times: dict[Any, pd.Index], parts: dict[str, np.ndarray]
) -> pd.DataFrame:
    rows = len(parts[""])
    each_series = np.tile(np.arange(rows), len(labels))
    columns = {"unique_id": labels.repeat(rows)}
    columns |= {name: stamps.take(each_series) for name, stamps in times.items()}
    for suffix, part in parts.items():
        columns["y" if suffix == "-truth" else MODEL + suffix] = part.T.flatten()
    return pd.DataFrame(columns, copy=False)


def _wide(
    labels: pd.Index, times: dict[Any, pd.Index], parts: dict[str, np.ndarray], form: Form
) -> pd.DataFrame:
    index = times.pop(form.time_name).rename(form.time_name)
    if len(parts) > 1:
        names = [f"{name}{end}" if end else name for name in labels.tolist() for end in parts]
        if twice := [name for name, count in Counter([*names, *times]).items() if count > 1]:
            raise CarnetError(
                f"The result would have two columns named {listed(twice)}. Rename that channel."
            )
        labels = pd.Index(names, tupleize_cols=False)
    values = np.stack(list(parts.values()), axis=-1).reshape(len(index), -1)
    frame = pd.DataFrame(values, index if form.time_in_index else None, labels, copy=False)
    if times:
        frame.insert(0, "cutoff", times["cutoff"].array)
    if not form.time_in_index:
        frame.insert(0, form.time_name, index.array)
    return frame


def _as_given(stamps: pd.Index, form: Form) -> pd.Index:
    """`stamps` as periods, dates, numbers or in another unit, if the caller's were."""
    if not isinstance(stamps, pd.DatetimeIndex):
        return stamps
    dtype, style = form.time_dtype, form.time_style
    if isinstance(dtype, pd.PeriodDtype):
        return stamps.tz_localize(None).to_period(dtype.freq)
    if style == "date":
        return pd.Index(stamps.date)
    if style and style.startswith("%"):
        return stamps.strftime(style).astype(np.int64)
    if style:
        since = stamps - pd.Timestamp(0, tz=stamps.tz and "UTC")
        return (
            since / pd.Timedelta(1, style)
            if dtype.kind == "f"
            else since.as_unit(style).astype(int)
        )
    if isinstance(dtype, pd.DatetimeTZDtype):
        return stamps.as_unit(dtype.unit)
    if isinstance(dtype, np.dtype) and dtype.kind == "M":
        return stamps.as_unit(np.datetime_data(dtype)[0])
    return stamps
