"""Find the columns that tell a long table's series apart, and name the series by them."""

import calendar
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from carnet.data.text.dates import STAMP, TIME_OF_DAY
from carnet.data.text.numerals import NUMBER
from carnet.data.time.clock import DAY, HOUR, WEEK, to_instants
from carnet.errors import CarnetError

THING = (
    r"entity|sensor|device|meter|store|shop|branch|outlet|site|station|location|plant|machine"
    r"|product|item|sku|article|series|ticker|symbol|customer|account|region|country|city|unique"
)
_KEY_NAME = re.compile(
    rf"(.*[ _.])?({THING})[ _.]?(?P<id>id|code|no|nr|number)?(.?name|.?label)?|id|name|key", re.I
)
_REMARK_NAME = re.compile(r"status|comment|note|remark|flag|quality|revis", re.IGNORECASE)
_WHOLE = re.compile(r"\s*\d+(\.0)?\s*")
_PART_OF_TIME = re.compile(
    r"(.*[ _])?(hour|hr|he|minute|period|slot|interval|day|weekday|dow|week|month|quarter|year"
    r"|dst|tz|timezone|am.?pm)(s|[ _](of|end|begin|start|name|no|num).*)?",
    re.IGNORECASE,
)
_CALENDAR_WORDS = {
    word[:length].lower()
    for word in (*calendar.day_name, *calendar.month_name, "am", "pm", "day", "night")
    for length in (3, None)
}
_FEWEST_REPEATS = 5  # a clock change repeats up to four quarters of an hour
_MOST_KEYS = 8


@dataclass(frozen=True, eq=False)
class _Candidate:
    label: Any
    codes: np.ndarray  # [rows], from 0
    worded: bool  # it holds words, and not whole numbers
    named: bool  # its name is that of a key, and could not be that of a count


def find_keys(frame: pd.DataFrame, labels: Sequence[Any], times: pd.Index | None) -> list[Any]:
    """Those of the columns `labels` without which several series would be read as one."""
    instants = None if times is None else to_instants(times)
    repeats = 0 if times is None or times.is_unique else len(times) - times.nunique()
    many = repeats >= max(min(_FEWEST_REPEATS, len(frame) // 2), len(frame) / 100, 1)
    candidates = list(_candidates(frame, labels, numbers=many))
    keys = _separating(candidates, pd.factorize(instants)[0]) if many else []
    for each in candidates:  # such as a shop that took another's place
        possible = not (many or _REMARK_NAME.search(str(each.label)))
        apart = each.named or (possible and _overlapping(each.codes, instants, repeats))
        if apart and _count([*keys, each]) > _count(keys):
            keys.append(each)
    for each in keys[::-1]:
        if _count(rest := [other for other in keys if other is not each]) == _count(keys):
            keys = rest
    return [each.label for each in candidates if each in keys]


def _candidates(frame: pd.DataFrame, labels: Sequence[Any], numbers: bool) -> Iterator[_Candidate]:
    """The columns with a few distinct words, or whole numbers if they are ids or `numbers`."""
    kinds = dict(zip(frame.columns.tolist(), (each.kind for each in frame.dtypes), strict=True))
    for label in labels:
        name = _KEY_NAME.fullmatch(str(label))
        ids = bool(name and name["id"])
        if not (numbers or ids or kinds[label] in "OU") or _PART_OF_TIME.fullmatch(str(label)):
            continue
        sample = frame[label].iloc[:: max(1, len(frame) // 16)].dropna().astype(str).tolist()
        if any(STAMP.match(cell) or TIME_OF_DAY.match(cell) for cell in sample[:1]):
            continue
        worded = 2 * sum(not re.match(NUMBER, cell.strip()) for cell in sample) > len(sample)
        if not (worded or ((numbers or ids) and all(map(_WHOLE.fullmatch, sample)))):
            continue
        try:
            codes, distinct = factorized(frame[label])
        except CarnetError:
            continue
        words = {str(word).lower() for word in distinct[:20]} - _CALENDAR_WORDS
        if words and 1 < len(distinct) <= len(frame) / 2 and np.mean(codes < 0) < 0.1:
            yield _Candidate(label, pd.factorize(codes)[0], worded, ids or bool(name and worded))


def _count(keys: Sequence[_Candidate], *more: np.ndarray) -> int:
    """How many combinations the columns have."""
    codes = [*more, *(each.codes for each in keys)]
    return int(_joined(codes).max()) + 1 if codes else 1


def _separating(candidates: list[_Candidate], stamps: np.ndarray) -> list[_Candidate]:
    """The fewest columns under which hardly a stamp repeats, preferring the likeliest keys."""

    def doubtful(each: _Candidate) -> bool:
        return not (each.worded or _KEY_NAME.fullmatch(str(each.label)))

    # A column of counts also parts rows, but into far more series than any stamp has rows.
    most = 2 * np.bincount(stamps).max()
    keys = [each for each in candidates if not doubtful(each) or _count([each]) <= most]
    keys = sorted(keys, key=lambda each: (doubtful(each), _count([each])))[:_MOST_KEYS]
    enough = len(stamps) - (len(stamps) - _count([], stamps)) // 10
    if (parted := _count(keys, stamps)) < enough:
        return []
    for each in keys[::-1]:
        rest = [other for other in keys if other is not each]
        left = _count(rest, stamps)
        # A column that parts a few repeats only by cutting up every series does so by chance.
        chance = parted - left < _FEWEST_REPEATS or _count(keys) > 1.5 * _count(rest)
        if left >= enough and chance:
            keys, parted = rest, left
    return [] if any(map(doubtful, keys)) and _count(keys) > most else keys


def _overlapping(codes: np.ndarray, instants: np.ndarray | None, repeats: int) -> bool:
    """Whether the labels run side by side, or one after another with some stamps in common."""
    if instants is None:
        return False
    order, count = np.argsort(instants, kind="stable"), codes.max() + 1
    in_time, gaps = codes[order], np.diff(instants[order])
    changes = np.diff(in_time) != 0
    if changes.sum() < len(codes) / 4:
        shared = instants[order][1:][changes & (gaps == 0)]
        beyond_dst = len(shared) and np.ptp(shared) + np.median(gaps) > HOUR
        return bool(beyond_dst and changes.sum() <= 2 * repeats + count)
    blocks = np.count_nonzero(np.diff(codes)) == count - 1
    slots = count > 3 and count * np.median(gaps) in (HOUR, DAY, WEEK)  # they name parts of time
    turns = np.mean(in_time[count:] == in_time[:-count]) > 0.95
    own = pd.Series(instants[order]).groupby(in_time).diff().dropna()
    steady = np.mean((own - own.median()).abs() < own.median() / 5) > 0.8  # each keeps its own step
    return bool(blocks or (not slots and (turns or steady)))


def _joined(codes: Sequence[Any]) -> np.ndarray:
    """One number for each combination of `codes`, in the order of their first rows."""
    joined = codes[0]
    for code in codes[1:]:
        joined = pd.factorize(joined * (code.max() + 1) + code)[0]
    return joined


def read_keys(
    frame: pd.DataFrame, labels: Sequence[Any], tidy: bool
) -> tuple[np.ndarray, pd.DataFrame]:
    """Each row's series, numbered in the order of their first rows, and each series' ids."""
    codes, levels = [], []
    for label in labels:
        code, level = factorized(column := frame[label])
        if code.min() < 0:
            raise CarnetError(f"Some rows have no {label}. Name their series, or remove them.")
        if tidy:
            again, level = _tidied(level).factorize()
            code = again[code]
        codes.append(code)
        levels.append(level if tidy or level.dtype == column.dtype else level.astype(column.dtype))
    series = _joined(codes)
    if len(labels) > 1:
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(series), prepend=-1))
        levels = [level.take(code[firsts]) for level, code in zip(levels, codes, strict=True)]
    columns = {label: pd.Series(level) for label, level in zip(labels, levels, strict=True)}
    return series, pd.DataFrame(columns, copy=False)


def factorized(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each cell's position among the column's distinct values, or -1, and those values."""
    try:
        return column.factorize()
    except (TypeError, NotImplementedError):
        raise CarnetError(
            f"{str(column.name)!r} holds lists or records. Give it one word or number in each row."
        ) from None


def _tidied(ids: pd.Index) -> pd.Index:
    """A file's ids without stray spaces, and its whole numbers as integers."""
    if ids.dtype.kind not in "OUf" or isinstance(ids.dtype, pd.CategoricalDtype):
        return ids
    return pd.Index([
        normalize("NFC", each.strip()) if isinstance(each, str)
        else int(each) if isinstance(each, float) and each.is_integer()
        else each
        for each in ids.tolist()
    ])  # fmt: skip


def id_names(ids: pd.DataFrame) -> list[str]:
    """Each row of `ids` as one name, such as "north/12"."""
    parts = [map(str, column.tolist()) for _, column in ids.items()]
    return list(map("/".join, zip(*parts, strict=True)))
