"""Decide which columns of a frame are its time and which are its channels."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.notes import counted, listed
from carnet.data.panel import Form
from carnet.errors import CarnetError

LONG = ("unique_id", "ds", "y")


def is_long(columns: Iterable[Any]) -> bool:
    return set(LONG) <= set(columns)


def split_time(
    frame: pd.DataFrame, form: Form, name: Any, dayfirst: bool | None, notes: list[str]
) -> tuple[pd.Index | None, list[Any], Form]:
    if name is None and isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        times, used, name = frame.index, [], frame.index.name
    else:
        if name is None:
            name = next((n for n, d in frame.dtypes.items() if d.kind in "MO"), None)
        if name is None:
            return None, [], form
        times, used = pd.Index(frame[name]), [name]
    form = replace(form, time_name=name, time_in_index=not used, time_dtype=times.dtype)
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    return (pd.to_datetime(times) if times.dtype.kind == "O" else times), used, form


def channel_values(
    frame: pd.DataFrame, used: Collection[Any], wanted: Collection[str], notes: list[str]
) -> tuple[np.ndarray, pd.Index]:
    numbers = frame.drop(columns=used).select_dtypes("number") if used else frame
    if not numbers.shape[1]:
        raise CarnetError(f"No column holds numbers: {listed(frame.columns)}.")
    values = numbers.to_numpy(np.float64, copy=True)
    if (infinite := np.isinf(values)).any():
        values[infinite] = np.nan
        notes.append(f"Read {counted(infinite.sum(), 'infinite value')} as missing.")
    return values, numbers.columns
