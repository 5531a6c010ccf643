"""Recognise a header that holds times, as where each year or each hour has a column."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from carnet.data.text.dates import MONTH_NAME, MONTHS, STAMP, TIME_OF_DAY, WEEKDAY

NUMBERED_STEP = re.compile(r"(?:d|day|w(?:ee)?k|month|period|step)[ _]?(\d{1,9})", re.IGNORECASE)
_PATTERNS = {
    "years": r"(?:[xy]|fy ?|y(?:ea)?r[ _]?)?((?:1[789]|2[01])\d\d(?:\d\d){0,2})(?:\.0| \[.*\])?",
    "dates": rf"x?({STAMP.pattern[1:]})",
    "times of day": rf"({TIME_OF_DAY.pattern})",
    "clock times": r"(?:[a-z]+[ _]?)?(\d\d?:\d\d|[0-2]\d[0-5][05])(?: \D+)?",
    "hours": r"(?=.*h)(?:h|he|hr|hour)?[ _]?(\d{1,9}) ?h?",
    "periods": r"(?:hh|sp|period|interval|slot)[ _]?(\d{1,9})",
    "numbered steps": NUMBERED_STEP.pattern,
    "months": rf"({MONTH_NAME})\.?",
    "quarters": r"(?:q|qtr|quarter) ?(\d{1,9})",
    "weekdays": rf"({WEEKDAY})\.?",
}
READINGS_A_DAY: tuple[int, ...] = (24, 48, 96, 144, 288)
_MONTH_INITIALS = re.compile("[jeg]fmam[jg][jl]asond")  # in the languages of western Europe
_LAST = {"hours": 25, "quarters": 4}
_FEWEST = {"hours": 23, "numbered steps": 8, "months": 6, "weekdays": 5}


class TimeHeader(NamedTuple):
    kind: str  # a key of _PATTERNS
    times: dict[int, str]  # the time in each column that has one, by the column's position


def time_header(labels: Sequence[Any]) -> TimeHeader | None:
    """The times among `labels`, if a third or more are times of one kind."""
    words = [str(label).strip(" .").lower() for label in labels[:36]]
    initials = "".join(word[0] if word.isalpha() else " " for word in words)
    if len(months := [*_MONTH_INITIALS.finditer(initials)]) == 1 and len(labels) <= 36:
        return TimeHeader("months", dict(enumerate(MONTHS, months[0].start())))
    probes = [str(label).strip() for label in (*labels[len(labels) // 2 :][:2], *labels[-1:])]
    for kind, pattern in _PATTERNS.items():
        match = re.compile(pattern, re.IGNORECASE).fullmatch
        if not any(map(match, probes)):
            continue
        times = {
            i: time[1] for i, label in enumerate(labels) if (time := match(str(label).strip()))
        }
        if len(times) < max(_FEWEST.get(kind, 3), len(labels) / 3):
            continue
        if kind in _LAST and max(map(int, times.values())) > _LAST[kind]:
            continue  # as in H1 to H60, which name series
        whole_day = len(times) in READINGS_A_DAY and len(set(times.values())) == len(times)
        if kind in ("clock times", "periods") and not whole_day:
            continue
        if kind == "years":
            gaps = np.diff(list(map(int, times.values())))
            if (gaps * gaps[0] <= 0).any() or np.mean(gaps == np.median(gaps)) < 0.6:
                continue
        return TimeHeader(kind, times)
    return None
