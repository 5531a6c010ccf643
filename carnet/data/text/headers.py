"""Name a table's columns from the lines above its data."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from carnet.data.notes import counted, listed
from carnet.data.text.layout import find_header, kind_of
from carnet.errors import CarnetError


def pick(names: Sequence[str], choice: str | int, what: str) -> str:
    """The one of `names` that `choice` names, or numbers from 1."""
    if str(choice) in names:
        return str(choice)
    if str(choice).isdecimal() and 1 <= int(choice) <= len(names):
        return names[int(choice) - 1]
    raise CarnetError(f"There is no {what} {choice!r}. Choose among {listed(names)}.")


def read_header(rows: list[list[str]], line: int | None, notes: list[str]) -> tuple[list[str], int]:
    """The names in the header, and the position of the first row of data, if any is there."""
    if not any(map(any, rows)):
        raise CarnetError("The file is empty. Give one with rows of numbers.")
    if line is None:
        at, start = find_header(rows)
    else:
        at = line - 1 if line else None
        start = next((i for i in range(line, len(rows)) if any(rows[i])), len(rows))
        if not any(map(any, rows[max(line - 1, 0) :])):
            raise CarnetError(f"The file has no rows below line {line}. Set header to less.")
    names, used = ([], []) if at is None else ([cell.strip() for cell in rows[at]], [at])
    if line is None and at is not None and rows[start:] and len({*names[1:], ""}) < len(names):
        names, used = _stacked(rows[: start + 1], at) or (names, used)
    if skipped := [row for i, row in enumerate(rows[:start]) if i not in used and any(row)]:
        first = " ".join(skipped[0]).strip()[:40]
        notes.append(f"Skipped {counted(len(skipped), 'line')} above the data, first {first!r}.")
    if at is None:
        notes.append("The file has no header, so its columns are numbered from 0.")
    elif not any(re.search(r"[^\d\s.]", name) for name in names):
        notes.append(f"Took the numbers on line {at + 1} as the names of the columns.")
    return names, start


def _stacked(rows: list[list[str]], at: int) -> tuple[list[str], list[int]] | None:
    """Names from several lines, and those lines, if line `at` alone does not tell columns apart.

    The last of `rows` is data. A cell that spans several columns has its text in the first.
    """
    *lines, data = ([cell.strip() for cell in row] + [""] * len(rows[-1]) for row in rows)
    kinds = list(map(kind_of, data[: len(rows[-1])]))
    values = [i for i, kind in enumerate(kinds) if kind == "number" or (i and kind == "blank")]
    near = [i for i in range(max(0, at - 2), len(lines))[:5] if any(lines[i][j] for j in values)]
    values = [j for j in values if any(lines[i][j] for i in near)]
    used: list[int] = []
    for line in sorted(near, key=lambda i: (abs(i - at), i)):
        used = sorted([*used, line])
        levels = [pd.Series([lines[i][j] or None for j in values], dtype="string") for i in used]
        levels = [*(level.ffill().fillna("") for level in levels[:-1]), levels[-1].fillna("")]
        joined = [" ".join(filter(None, parts)) for parts in zip(*levels, strict=True)]
        if len(set(joined)) == len(joined):
            break
    else:
        return None
    if len(used) == 1:
        return None
    # Other columns, such as the time, take the lowest name above them.
    above = lines[used[0] :][::-1]
    names = [next((line[i] for line in above if line[i]), "") for i in range(len(kinds))]
    for i, name in zip(values, joined, strict=True):
        names[i] = name
    return names, list(range(used[0], len(lines)))


def name_columns(cells: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """`cells` under `names`, without empty rows, or columns with neither a name nor a value."""
    width = max(len(names), cells.shape[1])
    if width > cells.shape[1]:
        cells = cells.reindex(columns=range(width))
    given = names + [""] * (width - len(names))
    keep, used = [], cells.notna().any().to_numpy() if "" in given[1:] else np.ones(width, bool)
    for i, name in enumerate(given):
        if re.search(r"[^\s,;]", name):
            keep.append(i)
            continue
        if not used[i]:
            continue
        text = cells[i].dropna().astype("string").str.strip(" \t,;")
        if names and i >= len(names) and (beyond := text.str.fullmatch(r"-?[\d.,]+")).any():
            line = cells.loc[beyond.idxmax()].dropna().tolist()
            raise CarnetError(
                f"The row {listed(line)} has more cells than the header's {len(names)}. "
                "Quote the values that contain the separator, or set separator and header."
            )
        if count := (text != "").sum():
            if names and 10 * count < len(cells):
                notes.append(
                    f"Left out {counted(count, 'cell')} in column {i + 1}, which has no name."
                )
            else:
                keep.append(i)
    labels = [(given[i] or f"Unnamed: {i}") if names else str(n) for n, i in enumerate(keep)]
    cells = cells.iloc[:, keep] if len(keep) < width else cells
    cells.columns = _distinct(labels, notes)
    if keep and cells.iloc[:, 0].hasnans:
        filled = cells.notna().any(axis=1).to_numpy()
        inner = int((~np.trim_zeros(filled)).sum())
        if len(keep) == 1:  # an empty line is the only way to leave this column's cell empty
            filled = np.logical_or.accumulate(filled[::-1])[::-1]
        elif inner:
            notes.append(f"Skipped {counted(inner, 'empty row')}.")
        cells = cells[filled]
    cells.index = pd.RangeIndex(len(cells))
    return cells


def _distinct(labels: list[str], notes: list[str]) -> list[str]:
    taken, seen, distinct = set(labels), set(), []
    for label in labels:
        name, copy = label, 0
        while name in seen or (copy and name in taken):
            copy += 1
            name = f"{label}.{copy}"
        if copy:
            notes.append(f"Named a further column {label!r} {name!r}.")
        seen.add(name)
        distinct.append(name)
    return distinct
