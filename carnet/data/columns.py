"""Decide which columns of a frame are channels, and read them as float64."""

import re
from collections.abc import Collection
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from carnet.data.notes import counted, listed
from carnet.data.text.numerals import Spelling, parse_columns
from carnet.errors import CarnetError

_ROW_NAME = re.compile(
    r"|unnamed: \d+|index|idx|level_0|__index_level_0__|#|n[or]\.?|row[ _]?(id|no|num|number)?"
    r"|time.*|t|seconds|elapsed.*",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(.*[ _.])?(id|ID|Id)|.*[a-z](ID|Id)")
_COUNTER = re.compile(r"0|n|i|num(ber)?|sample|obs(ervation)?|record|line|seq|s\.? ?no\.?", re.I)
_NUMBER_TYPES = (int, float, Decimal, np.number)


def read_channels(
    frame: pd.DataFrame,
    wanted: Collection[str],
    spelling: Spelling,
    notes: list[str],
    required: bool = False,
) -> tuple[np.ndarray, pd.Index]:
    """The values [rows, channels] and labels of the columns that are channels.

    Those named in `wanted` are never taken for row numbers. If `required`, each must hold numbers.
    """
    if all(dtype.kind in "fiub" for dtype in frame.dtypes.tolist()):
        values, labels = frame.to_numpy(np.float64, copy=True, na_value=np.nan), frame.columns
    else:
        values, labels = _read_mixed(frame, spelling, notes)
    if required and len(labels) < frame.shape[1]:
        label = frame.columns.difference(labels, sort=False)[0]
        cells = listed(dict.fromkeys(map(str, frame[label].dropna()[:100])))
        raise CarnetError(f"{str(label)!r} should hold numbers, but holds {cells}.")
    values = _blanked(values, spelling, notes)
    names = [str(label) for label in labels.tolist()]
    ids = [i for i, name in enumerate(names) if name not in wanted and _is_id(name, values[:, i])]
    if 0 < len(ids) < len(names):
        notes.append(f"Left out row numbers and identifiers: {listed(labels[ids])}.")
        values, labels = np.delete(values, ids, axis=1), labels.delete(ids)
    if not len(labels):
        found = f"among {listed(frame.columns)}" if frame.shape[1] else "besides the time"
        raise CarnetError(f"There is no column of numbers {found}. Give at least one to forecast.")
    return values, labels


def read_column(column: pd.Series, spelling: Spelling, notes: list[str]) -> np.ndarray:
    """The values [rows, 1] of a column that must hold numbers."""
    if column.dtype.kind in "fiub":
        values = column.to_numpy(np.float64, copy=True, na_value=np.nan)
        return _blanked(values[:, None], spelling, notes)
    return read_channels(column.to_frame(), {str(column.name)}, spelling, notes, required=True)[0]


def without_fillers(
    values: np.ndarray, labels: pd.Index, wanted: Collection[str], notes: list[str]
) -> tuple[np.ndarray, pd.Index]:
    """Drop a file's empty columns, and a first one that numbers the rows."""
    spare = np.array([str(label) not in wanted for label in labels.tolist()])
    empty = np.isnan(values).all(axis=0)
    if (drop := empty & spare).all():
        raise CarnetError(f"The columns {listed(labels)} are empty. Give a file with numbers.")
    if drop.any():
        notes.append(f"Left out empty columns: {listed(labels[drop])}.")
    counter = len(values) > 10 and values[0, 0] in (0, 1) and (np.diff(values[:, 0]) == 1).all()
    if counter and spare[0] and (~empty).sum() > 1 and _COUNTER.fullmatch(str(labels[0])):
        notes.append(f"Left out {str(labels[0])!r}, which numbers the rows.")
        drop[0] = True
    return (values[:, ~drop], labels[~drop]) if drop.any() else (values, labels)


def ends_in_a_total(values: np.ndarray) -> bool:
    """Whether the last row of `values` is the sum of the others."""
    sums = np.isclose(values[-1], np.nansum(values[:-1], axis=0), rtol=1e-4, atol=0)
    return bool(2 * (sums & (np.count_nonzero(values, axis=0) > 10)).sum() > values.shape[1])


def _blanked(values: np.ndarray, spelling: Spelling, notes: list[str]) -> np.ndarray:
    """Put NaN for infinities and the user's markers, in place."""
    if (infinite := np.isinf(values)).any():
        values[infinite] = np.nan
        notes.append(f"Read {counted(infinite.sum(), 'infinite value')} as missing.")
    for marker in spelling.missing:
        values[values == pd.to_numeric(marker, errors="coerce")] = np.nan
    return values


def _is_id(name: str, values: np.ndarray) -> bool:
    if _ROW_NAME.fullmatch(name) and len(values) > 2:
        gaps = np.diff(values)
        if name.lower().startswith(("unnamed", "index")):  # the index of a frame, in any order
            return not (values % 1).any() and len(np.unique(values)) == len(values)
        return bool(gaps[0] > 0 and np.mean(np.isclose(gaps, gaps[0])) > 0.9)
    return bool(_ID_NAME.fullmatch(name)) and not (values % 1 > 0).any()


def _read_mixed(
    frame: pd.DataFrame, spelling: Spelling, notes: list[str]
) -> tuple[np.ndarray, pd.Index]:
    numbers, texts = {}, {}
    for label, column in frame.items():
        if column.dtype.kind in "fiub":
            numbers[label] = column.to_numpy(np.float64, na_value=np.nan)
        elif column.dtype.kind in "OU":
            texts[label], numbers[label] = _split_cells(column)
    parsed = parse_columns(texts, spelling, notes)
    for label, text in texts.items():
        stored = numbers.pop(label)
        if label in parsed:
            numbers[label] = parsed[label] if stored is None else np.fmax(stored, parsed[label])
        elif stored is not None and np.isfinite(stored).sum() >= len(text) - text.null_count:
            numbers[label] = stored
            words = text.drop_null().to_pylist()
            notes.append(
                f"Read {counted(len(words), 'cell')} of text in {str(label)!r} as missing, "
                f"first {words[0]!r}."
            )
    kept = frame.columns.isin(list(numbers))
    if not kept.all():
        notes.append(f"Left out columns that do not hold numbers: {listed(frame.columns[~kept])}.")
    values = np.array([numbers[label] for label in frame.columns[kept]], np.float64)
    return values.reshape(-1, len(frame)).T, frame.columns[kept]


def _split_cells(column: pd.Series) -> tuple[pa.Array, np.ndarray | None]:
    """A column's text, and the cells that already are numbers, as in a spreadsheet."""
    if column.dtype != object and pd.api.types.is_string_dtype(column.dtype):
        text = pa.array(column.array)
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text, None
    cells = column.astype(object).where(column.notna(), np.nan).tolist()
    text = [None if isinstance(cell, _NUMBER_TYPES) else str(cell) for cell in cells]
    stored = [cell if isinstance(cell, _NUMBER_TYPES) else np.nan for cell in cells]
    return pa.array(text, pa.string()), np.array(stored, np.float64)
