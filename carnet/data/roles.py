"""Match the names that the user gave with a table's columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from carnet.data.notes import listed
from carnet.data.panel import Columns, Panel
from carnet.data.table import Table
from carnet.data.time.finding import find_time
from carnet.errors import CarnetError

LONG = ("unique_id", "ds", "y")


def flattened(table: Table, columns: Columns) -> pd.DataFrame:
    """The table's frame with the levels of its index as columns, unless the index is the time."""
    frame = table.frame
    if 0 in frame.shape:
        raise CarnetError(
            f"{table.subject.capitalize()} is empty: it has shape {frame.shape}. "
            "Give rows of numbers."
        )
    index = frame.index
    if index.nlevels > 1 or str(index.name) in (*columns.id, LONG[0]):
        frame = frame.reset_index([i for i, name in enumerate(index.names) if name not in frame])
    if table.file and not (columns.id or columns.value):
        plain = {re.sub(r"[\W_]", "", str(label)).lower(): label for label in frame.columns}
        labels = [plain.get(name.replace("_", "")) for name in LONG]
        if None not in labels and not set(LONG) <= set(frame.columns):
            frame = frame.rename(columns=dict(zip(labels, LONG, strict=True)))
    return frame


def labels_by_name(labels: pd.Index) -> dict[str, Any]:
    named = {str(label): label for label in labels.tolist()}
    check_distinct(labels, len(named), "column")
    return named


def check_distinct(labels: Sequence[Any] | pd.Index, distinct: int, what: str) -> None:
    if distinct < len(labels):
        names = pd.Index([str(label) for label in labels])
        twice = names[names.duplicated()].unique()
        raise CarnetError(f"More than one {what} is named {listed(twice)}. Give each its own name.")


def settled(
    table: Table, columns: Columns, frame: pd.DataFrame, named: dict[str, Any], like: Panel | None
) -> Columns:
    """`columns` as they apply to a frame with the columns `named`, which is checked to have them.

    A model that was fitted on a long frame also reads a wide one, and the other way round.
    """
    widened = like or frame.columns.name == "/".join(columns.id)  # as `read_series` leaves it
    if columns.id and widened and not named.keys() & {*columns.id, *columns.value}:
        columns = replace(columns, id=(), value=())
    if not columns.id and LONG[0] in named and (LONG[1] in named or frame.index.name == LONG[1]):
        value = LONG[2:] if like and LONG[2] in named else columns.value
        columns = replace(columns, id=LONG[:1], value=value)
    if (
        columns.id
        and not columns.value
        and LONG[2] in named.keys() - {*columns.known, *columns.past}
    ):
        columns = replace(columns, value=LONG[2:])
    some = like and not named.keys().isdisjoint(columns.value)
    required = {"id_column": columns.id, "value_column": () if some else columns.value}
    for role, names in (required | {"known": columns.known, "past": columns.past}).items():
        if lacking := [name for name in names if name not in named]:
            source = f"the model's {role}" if like else role
            raise _no_column(table, lacking, source, named)
    return columns


def _no_column(table: Table, names: Sequence[str], role: str, named: dict[str, Any]) -> CarnetError:
    return CarnetError(
        f"{table.subject.capitalize()} has no column {listed(names)}, which {role} names. "
        f"Its columns are {listed(named)}."
    )


def time_labels(
    table: Table, frame: pd.DataFrame, named: dict[str, Any], columns: Columns, like: Panel | None
) -> list[Any] | None:
    """The labels of the time's columns: none if the index is the time, and None if nothing is."""
    names = columns.time
    if names == ("none",) and "none" not in named:
        return None
    # `read_series` moves the time into the index, from wherever the same options found it.
    indexed = isinstance(frame.index, pd.DatetimeIndex) or str(frame.index.name) in names
    if names and indexed and named.keys().isdisjoint(names):
        return []
    labels = [named.get(name, _numbered(frame, name)) for name in names]
    if names and None not in labels:
        return labels
    if names and not (like and names == like.columns.time):
        raise _no_column(table, names, "time_column", named)
    if columns.id and LONG[1] in named:
        return [named[LONG[1]]]
    if columns.id and frame.index.name == LONG[1]:
        return []
    if table.time is not None:
        return table.time or None
    taken = {*columns.id, *columns.value, *columns.known, *columns.past}
    return find_time(frame, taken.union(like.channels) if like and not columns.id else taken)


def _numbered(frame: pd.DataFrame, name: str) -> Any:
    fits = name.isdecimal() and 1 <= int(name) <= frame.shape[1]
    return frame.columns[int(name) - 1] if fits else None
