"""Judge what a column holds from a few of its cells."""

import re
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.text.dates import LONGEST


def column_cells(frame: pd.DataFrame, label: Any) -> pd.Index:
    column = frame[label]
    return pd.Index(column.infer_objects() if column.dtype == object else column, copy=False)


def sample(cells: pd.Index | pd.Series) -> list[str]:
    """Some cells from all along the column, as text."""
    some = pd.Index(cells.array[:: max(1, len(cells) // 16)]).dropna()
    return [text for cell in some.tolist() if (text := str(cell).strip()[:LONGEST])]


def mostly(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return 2 * sum(bool(pattern.match(cell)) for cell in cells) > len(cells)


def as_numbers(cells: pd.Index) -> pd.Index:
    """`cells` as int64 if they all are, and else as floats with NaN for what no time could be."""
    cells = cells if cells.dtype.kind in "iuf" else cells.astype(object)
    numbers = pd.Index(pd.to_numeric(cells, errors="coerce"))
    if numbers.dtype.kind in "iu" and not numbers.hasnans:
        return numbers.astype(np.int64)
    floats = numbers.to_numpy(float, na_value=np.nan)
    return pd.Index(np.where(np.abs(floats) < 2.0**63, floats, np.nan), name=cells.name)
