"""Find the columns that tell a long table's series apart, and name the series by them."""

import calendar
import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from carnet.data.clock import to_instants
from carnet.data.text.numerals import NUMBER
from carnet.errors import CarnetError

_THING = (
    r"entity|sensor|device|meter|store|shop|branch|outlet|site|station|location|plant|machine"
    r"|product|item|sku|article|series|ticker|symbol|customer|account|region|country|city|unique"
)
_KEY_NAME = re.compile(rf"({_THING})[ _.]?(?P<id>id|code|no|nr|number)?(.?name)?|id|name|key", re.I)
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


def find_keys(frame: pd.DataFrame, labels: Sequence[Any], times: pd.Index | None) -> list[Any]:
    """Those of the columns `labels` without which several series would be read as one."""
    stamps = None
    if times is not None and not times.is_unique:
        stamps, distinct = pd.factorize(to_instants(times))
        if len(times) - len(distinct) < max(
            min(_FEWEST_REPEATS, len(times) // 2), len(times) / 100
        ):
            stamps = None
    kinds = dict(zip(frame.columns.tolist(), (each.kind for each in frame.dtypes), strict=True))
    codes, worded = {}, set()
    for label in labels:
        named = _KEY_NAME.fullmatch(str(label))
        numbered = stamps is not None or bool(named and named["id"])
        if not (numbered or kinds[label] in "OU") or _PART_OF_TIME.fullmatch(str(label)):
            continue
        sample = frame[label].iloc[:: max(1, len(frame) // 16)].dropna().astype(str).tolist()
        if 2 * sum(not re.match(NUMBER, cell.strip()) for cell in sample) > len(sample):
            worded.add(label)
        elif not numbered or not all(re.fullmatch(r"\s*\d+(\.0)?\s*", cell) for cell in sample):
            continue
        code, distinct = frame[label].factorize()
        words = {str(word).lower() for word in distinct[:20]}
        if 1 < len(distinct) <= len(frame) / 2 and code.min() >= 0 and words - _CALENDAR_WORDS:
            codes[label] = code
    if stamps is not None:
        return _separating(codes, worded, stamps)
    return [
        label
        for label, code in codes.items()
        if _KEY_NAME.fullmatch(str(label))
        or (times is not None and _overlapping(code, to_instants(times)))
    ]


def _separating(codes: dict[Any, np.ndarray], worded: set[Any], stamps: np.ndarray) -> list[Any]:
    """The fewest columns under which hardly a stamp repeats, the likeliest keys first."""
    allowed = (len(stamps) - stamps.max() - 1) // 10

    def separate(labels: Sequence[Any]) -> bool:
        return len(stamps) - _joined([stamps, *map(codes.get, labels)]).max() - 1 <= allowed

    def doubt(label: Any) -> tuple[bool, int]:
        return label not in worded and not _KEY_NAME.fullmatch(str(label)), codes[label].max()

    # A column of counts also parts rows, but into far more series than any stamp has rows.
    most = 2 * np.bincount(stamps).max()
    likely = sorted(
        (label for label in codes if not doubt(label)[0] or doubt(label)[1] < most), key=doubt
    )
    keys = likely[:8]
    if not keys or not separate(keys):
        return []
    for label in keys[::-1]:
        if separate(rest := [other for other in keys if other != label]):
            keys = rest
    if any(doubt(label)[0] for label in keys) and _joined([codes[k] for k in keys]).max() >= most:
        return []
    return [label for label in codes if label in keys]


def _overlapping(code: np.ndarray, instants: np.ndarray) -> bool:
    """Whether each label spans the same period, in a block of its own or in strict turns."""
    count = code.max() + 1
    in_time = code[np.argsort(instants, kind="stable")]
    if np.count_nonzero(np.diff(in_time)) < len(code) / 4:
        return False
    blocks = np.count_nonzero(np.diff(code)) == count - 1
    return bool(blocks or np.mean(in_time[count:] == in_time[:-count]) > 0.95)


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
        code, level = frame[label].factorize()
        if code.min() < 0:
            raise CarnetError(f"Some rows have no {label}. Name their series, or remove them.")
        if tidy:
            again, level = _tidied(level).factorize()
            code = again[code]
        codes.append(code)
        levels.append(level if tidy else level.astype(frame[label].dtype))
    series = _joined(codes)
    if len(labels) > 1:
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(series), prepend=-1))
        levels = [level.take(code[firsts]) for level, code in zip(levels, codes, strict=True)]
    columns = {label: pd.Series(level) for label, level in zip(labels, levels, strict=True)}
    return series, pd.DataFrame(columns, copy=False)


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
