"""Any frame, array or file as a pandas frame whose columns have no roles yet."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.panel import Form
from carnet.data.text.numerals import Spelling
from carnet.errors import CarnetError

_DATA = "the data"


@dataclass(frozen=True, eq=False)
class Table:
    frame: pd.DataFrame  # it may share the caller's memory
    form: Form = field(default_factory=Form)
    time: list[Any] | None = None  # the time's columns if they are known; [] says there are none
    dayfirst: bool | None = None
    spelling: Spelling = field(default_factory=Spelling)
    notes: tuple[str, ...] = ()
    file: bool = False  # a file's names are tidied, and its results are written with real dates
    subject: str = _DATA  # what errors call it


def as_table(data: Any, subject: str | None = None) -> Table:
    table = _convert(data, subject or _DATA)
    return replace(table, subject=subject) if subject else table


def _convert(data: Any, subject: str) -> Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, pd.DataFrame):
        return Table(data)
    if isinstance(data, pd.Series):
        return Table(data.to_frame(), Form(flat=True))
    if isinstance(data, np.ndarray):
        if data.ndim not in (1, 2):
            raise CarnetError(f"The array has shape {data.shape}. Give [rows, channels].")
        return Table(pd.DataFrame(data, copy=False), Form("array", flat=data.ndim == 1))
    import narwhals as nw

    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise CarnetError(
            f"{subject.capitalize()} is of type {type(data).__name__}. Give a DataFrame or a 2-D "
            "NumPy array; carnet.read_series(path) reads a file."
        )
    table = frame.to_arrow().replace_schema_metadata()
    return Table(
        table.to_pandas(date_as_object=False, split_blocks=True, use_threads=False),
        Form(library=frame.implementation.value, schema=table.schema),
    )
