"""A panel as JSON values and arrays, for the model file, and back. Nothing is pickled."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.panel import Columns, Covariate, Form, Panel
from carnet.data.ragged import Ragged
from carnet.data.time.clock import Clock

Arrays = dict[str, np.ndarray]
_TRACKS = ("values", "known", "past")
_PLAIN_FORM = ("kind", "flat", "library", "time_in_index", "time_style")


def pack(panel: Panel) -> tuple[dict[str, Any], Arrays]:
    """A small header, and arrays. Names are JSON in an array, since there may be very many."""
    form = panel.form
    arrays = {
        f"{name}.{part}": np.ascontiguousarray(getattr(getattr(panel, name), part))
        for name in _TRACKS
        for part in ("data", "offsets", "first")
    }
    if form.grids is not None:
        arrays["grids"] = form.grids
    if form.schema is not None:
        arrays["schema"] = _bytes(form.schema.serialize())
    labels, ids, dtype = form.labels, form.ids, form.time_dtype
    if isinstance(dtype, pd.DatetimeTZDtype):  # the clock has the zone, under a sure name
        dtype = pd.DatetimeTZDtype(dtype.unit, "UTC")
    names = {
        "channels": panel.channels,
        "columns": vars(panel.columns),
        "known": [asdict(each) for each in panel.known_columns],
        "past": [asdict(each) for each in panel.past_columns],
        "labels": labels is not None
        and [_pack_index(labels.get_level_values(i), arrays) for i in range(labels.nlevels)],
        "ids": ids is not None
        and [
            _pack_index(pd.Index(cells, cells.dtype, tupleize_cols=False), arrays)
            for _, cells in ids.items()
        ],
        "time": _pack_index(pd.Index([], dtype, name=form.time_name), arrays),
    }
    arrays["names"] = _bytes(json.dumps(names, default=_plain).encode())
    header = {
        "clock": panel.clock and panel.clock.to_dict(),
        "form": {name: getattr(form, name) for name in _PLAIN_FORM},
        "missing": list(panel.missing),
    }
    return header, arrays


def unpack(header: dict[str, Any], arrays: Arrays) -> Panel:
    """What `pack` was given. Other input raises ValueError, TypeError or LookupError."""
    names = _tuples(json.loads(arrays["names"].tobytes()))
    try:
        time = _unpack_index(names["time"], arrays)
        levels = [_unpack_index(each, arrays) for each in names["labels"] or ()]
        ids = [pd.Series(_unpack_index(each, arrays)) for each in names["ids"] or ()]
        schema = pa.ipc.read_schema(pa.py_buffer(arrays["schema"])) if "schema" in arrays else None
    except (pa.ArrowException, OSError) as error:
        raise ValueError("The series' labels cannot be read.") from error
    form = Form(
        **header["form"],
        labels=pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else next(iter(levels), None),
        time_name=time.name,
        time_dtype=time.dtype,
        ids=pd.DataFrame({each.name: each for each in ids}) if ids else None,
        schema=schema,
        grids=arrays.get("grids"),
    )
    values, known, past = (
        Ragged(arrays[f"{name}.data"], arrays[f"{name}.offsets"], arrays[f"{name}.first"])
        for name in _TRACKS
    )
    panel = Panel(
        values,
        names["channels"],
        header["clock"] and Clock.from_dict(header["clock"]),
        known,
        past,
        tuple(Covariate(**each) for each in names["known"]),
        tuple(Covariate(**each) for each in names["past"]),
        Columns(**names["columns"]),
        form,
        missing=tuple(header["missing"]),
    )
    return _checked(panel)


def unpack_v1(header: dict[str, Any], arrays: Arrays) -> Panel:
    """The latest rows that a version-1 model file holds, from its whole header and arrays."""
    names = _tuples(json.loads(arrays["names"].tobytes()))
    values = np.where(arrays["recent.observed"], arrays["recent.filled"], np.nan)
    rows, count = values.shape
    form, labels, columns = Form(**_tuples(header["form"])), None, Columns()
    if form.time_dtype is not None:
        form = replace(form, time_dtype=_dtype_v1(form.time_dtype))
    if saved := names["labels"]:
        several = len(saved["names"]) > 1
        labels = pd.Index(list(saved["data"]), _dtype_v1(saved["dtype"]), tupleize_cols=several)
        labels = labels.set_names(list(saved["names"]))
    if form.kind == "long":
        ids = pd.DataFrame({"unique_id": pd.Index(names["channels"]) if labels is None else labels})
        form, labels = replace(form, ids=ids), pd.Index(["y"] * count)
        columns = Columns(id=("unique_id",), value=("y",))
    panel = Panel(
        Ragged.of(values.T.reshape(-1, 1), np.full(count, header["first"]), np.full(count, rows)),
        names["channels"],
        header["clock"] and Clock.from_dict(header["clock"]),
        columns=replace(columns, absent="missing"),
        form=replace(form, labels=labels),
        missing=tuple(header["missing"]),
    )
    return _checked(panel)


def _dtype_v1(name: str) -> Any:
    """Version 1 wrote types by name, and pandas cannot read every name that it writes."""
    try:
        return pd.api.types.pandas_dtype(name)
    except (TypeError, NotImplementedError):
        return None


def _checked(panel: Panel) -> Panel:
    form, count = panel.form, len(panel.channels)
    widths = 1, len(panel.known_columns), len(panel.past_columns)
    sound = len(panel.first) == count > 0 and all(isinstance(name, str) for name in panel.channels)
    for name, width in zip(_TRACKS, widths, strict=True):
        tracks = getattr(panel, name)
        sound = sound and (
            (tracks.data.dtype, tracks.offsets.dtype, tracks.first.dtype) == ("f8", "i8", "i8")
            and tracks.first.shape in ((1,), (count,))
            and tracks.offsets.shape == (len(tracks.first) + 1,)
            and tracks.offsets[0] == 0 <= tracks.lengths.min()
            and tracks.data.shape == (tracks.offsets[-1], width)
        )
    each_series = (form.labels, form.ids, form.grids)
    if not sound or any(each is not None and len(each) != count for each in each_series):
        raise ValueError("The series' arrays do not fit together.")
    return panel


def _pack_index(index: pd.Index, arrays: Arrays) -> dict[str, Any]:
    """Labels with their type and name. Those that JSON cannot hold go into `arrays`, as Arrow."""
    dtype, packed = index.dtype, {"name": index.name, "dtype": str(index.dtype)}
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _pack_index(dtype.categories, arrays)
        return packed | {"cells": index.codes.tolist(), "of": categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.ArrowDtype):
        packed["dtype"] = "arrow"
    elif dtype == "string" and dtype.na_value is pd.NA:
        packed["dtype"] = f"string[{dtype.storage}]"
    if packed["dtype"] != "arrow" and dtype.kind != "M":
        cells = index.tolist()
        if all(isinstance(cell, str | int | float | tuple | np.number) for cell in cells):
            return packed | {"cells": cells}
    try:
        table = pa.table({"cells": pa.array(index.array)})
    except (pa.ArrowException, TypeError):  # objects of several kinds give way to their names
        return packed | {"cells": list(map(str, index)), "dtype": "object"}
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    arrays[key := f"labels.{len(arrays)}"] = _bytes(sink.getvalue())
    return packed | {"array": key}


def _unpack_index(packed: dict[str, Any], arrays: Arrays) -> pd.Index:
    name, dtype = packed["name"], packed["dtype"]
    if "of" in packed:
        categories = _unpack_index(packed["of"], arrays)
        cells = pd.Categorical.from_codes(list(packed["cells"]), categories, packed["ordered"])
        return pd.Index(cells, name=name)
    if "cells" in packed:
        return pd.Index(list(packed["cells"]), dtype, name=name, tupleize_cols=False)
    own = None if dtype == "arrow" else pd.api.types.pandas_dtype(dtype)
    pa.array(pd.array([], own))  # pandas tells Arrow of its periods and intervals on first use
    cells = pa.ipc.open_stream(pa.py_buffer(arrays[packed["array"]])).read_all()[0]
    cells.validate(full=True)
    if own is None:
        return pd.Index(pd.arrays.ArrowExtensionArray(cells), name=name)
    return pd.Index(cells.to_pylist() if own == "object" else cells.to_pandas(), own).rename(name)


def _bytes(buffer: Any) -> np.ndarray:
    return np.frombuffer(buffer, np.uint8).copy()


def _tuples(value: Any) -> Any:
    """JSON turns a tuple into a list."""
    if isinstance(value, dict):
        return {key: _tuples(each) for key, each in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)
