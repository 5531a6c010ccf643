"""Find the table among a file's lines: its separator, its header and its first row of data."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from carnet.data.text.dates import LONGEST, STAMP, TIME_OF_DAY
from carnet.data.text.labels import time_header
from carnet.data.text.numerals import BLANKS, NUMBER
from carnet.errors import CarnetError

SAMPLE_ROWS = 200
_SAMPLE_COLUMNS = 40
_SEPARATORS = ("\t", ";", "|", ",", " ")
_ONE_COLUMN = "\x1f"  # a separator that does not occur
_FULL_WIDTH = dict(zip(range(ord("－"), ord("９") + 1), "-./0123456789", strict=True))
_NUMBER = re.compile(NUMBER)
_PLAIN = re.compile(r"-?(0|[1-9]\d*)(\.\d*)?(e[-+]?\d+)?|nan|", re.IGNORECASE)
_POINTED = re.compile(r"-?\d+\.(\d\d?|\d{4,})")
_UNIT = re.compile(r"[\[(].*[\])]|.*[°%/].*|[kMGm]?(W|Wh|V|A|Pa|g|m|s)|hPa|deg.*|units?|UTC")


@lru_cache(maxsize=4096)
def kind_of(cell: str) -> str:
    """One of "blank", "date", "number" and "text". A time of day counts as a number."""
    cell = cell.strip()[:LONGEST].translate(_FULL_WIDTH)
    if cell.lower() in BLANKS:
        return "blank"
    if STAMP.match(cell):
        return "date"
    return "number" if _NUMBER.match(cell) or TIME_OF_DAY.match(cell) else "text"


def split(lines: Any, separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    """The cells of each line. A space as separator stands for any run of spaces."""
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_separator(lines: Sequence[str]) -> str:
    """The separator under which the most text reads as numbers and dates."""
    lines = [line[:500] for line in lines if line.strip()][:60]
    data = next((i for i, line in enumerate(lines) if re.match(r'\s*"?-?\d', line)), 0)
    header = "".join(lines[max(0, data - 1) :][:1])
    used = [
        s for s in _SEPARATORS if 2 * sum(s in line for line in lines[data:]) > len(lines[data:])
    ]
    if not any(separator in header for separator in used if separator != " "):
        used.insert(0, _ONE_COLUMN)  # lines such as 1,5 are two columns only if the header is
    elif " " in used:
        used.remove(" ")

    def merit(separator: str) -> float:
        cells = (cell for line in lines for cell in next(split([line], separator)))
        read = sum(len(cell.strip()) + 1 for cell in cells if kind_of(cell) in ("date", "number"))
        return 0.9 * read if separator == " " else read  # a space may lie within a stamp

    return max(used, key=merit)


def plain_columns(rows: Sequence[Sequence[str]], separator: str) -> list[int]:
    """The columns of `rows` with plain numbers alone, provided that no point groups thousands."""
    cells = [cell for row in rows for cell in row]
    if "," in "".join(cells):
        return []
    if separator != "," and not any(map(_POINTED.fullmatch, cells)):
        return []
    columns = zip(*(row for row in rows if len(row) == len(rows[0])), strict=True)
    return [
        i for i, column in enumerate(columns) if all(map(_PLAIN.fullmatch, column)) and any(column)
    ]


def find_header(rows: Sequence[Sequence[str]]) -> tuple[int | None, int]:
    """The positions in `rows` of the header, if there is one, and of the first row of data."""
    kinds = [[kind_of(cell) for cell in row[:_SAMPLE_COLUMNS]] for row in rows]
    valued = [row for row in kinds if "number" in row or "date" in row]
    body = valued[len(valued) // 2 :]
    tally: dict[int, Counter[str]] = {}
    for row in body:
        for column, kind in enumerate(row):
            if kind != "blank":
                tally.setdefault(column, Counter())[kind] += 1
    profile = {column: counts.most_common(1)[0][0] for column, counts in sorted(tally.items())}
    dates = [i for i, kind in profile.items() if kind == "date" and 2 * tally[i][kind] > len(body)]
    numbers = [column for column, kind in profile.items() if kind == "number"]

    def is_data(row: list[str]) -> bool:
        found = Counter(row[column] for column in numbers if column < len(row))
        if dates:
            worded = not numbers and len(row) > max(profile) > 0  # such as future promotions
            return row[dates[0] : dates[0] + 1] == ["date"] and (
                found["number"] > 0 or (len(row) > 1 and "text" not in row) or worded
            )
        return found["number"] > found["text"] and 2 * len(row) > max(profile)

    start = next((i for i, row in enumerate(kinds) if is_data(row)), None)
    if start is None:
        *titles, last = (row for row in rows if any(row))
        lone = all(sum(map(bool, title)) < sum(map(bool, last)) for title in titles)
        if lone and len(rows) < SAMPLE_ROWS:  # a header with no rows below it
            return rows.index(last), len(rows)
        raise CarnetError(
            f"Found no table: no row of numbers is among the first {SAMPLE_ROWS} lines. "
            "Check that it has data, or set separator, header or encoding."
        )
    if not dates and time_header(rows[start]) and start + 1 < len(rows):
        below = next((i for i in range(start + 1, len(rows)) if any(rows[i])), start)
        if not time_header(rows[below]):  # years and times of day look like data
            return start, below
    header = _best_header(rows, kinds, start, list(profile))
    if header is None and not dates and _is_numbered_header(rows[start:], numbers):
        return start, start + 1
    # With no stamps, rows that lack values still keep their place. Units and rules do not.
    while header is not None and not dates and start - 1 > header:
        above = kinds[start - 1]
        if "number" not in above and ("text" in above or "-" in rows[start - 1]):
            break
        start -= 1
    return header, start


def _best_header(
    rows: Sequence[Sequence[str]], kinds: list[list[str]], start: int, columns: list[int]
) -> int | None:
    """Of the lines just above the data, the one that names most columns and is not their units."""
    ranked: list[tuple[int, bool, int, int]] = []
    for at in reversed(range(start)):
        cells = [rows[at][i].strip() for i in columns if i < len(rows[at])]
        names = [cell for cell in cells if cell.lower() not in BLANKS]
        if ranked and not names:
            break
        if 2 * len(names) > len(columns) or (names and not cells[0] and len(cells) == len(columns)):
            units = 2 * sum(bool(_UNIT.fullmatch(name)) for name in names) >= len(names)
            ranked.append((len(names), not units, kinds[at][: len(columns)].count("text"), at))
    return max(ranked)[-1] if ranked else None


def _is_numbered_header(rows: Sequence[Sequence[str]], columns: list[int]) -> bool:
    """Whether a first row of numbers names the columns, as 0,1,2 or sensors' numbers do."""
    first = [rows[0][i].strip() for i in columns if i < len(rows[0])]
    if any(kind_of(cell) == "text" for cell in first):
        return True
    names = first[1:] if first[:1] == [""] else first
    if len(set(names)) < len(names) or not all(name.isdecimal() for name in names):
        return False
    below = [row[i].strip() for row in rows[1:] for i in columns[-len(names) :] if i < len(row)]
    counting = [int(name) - int(names[0]) for name in names] == list(range(len(names)))
    if counting and (names[0] == "0" or (names[0] == "1" and len(names) > 2)):
        return len(names) > 1 or not any(cell.isdecimal() for cell in below)
    if not below and "text" not in map(kind_of, rows[0]):  # a lone row of whole numbers
        return False
    longest = max((len(re.split("[.,]", cell)[0]) for cell in below), default=0)
    return len(names) > 1 and min(map(len, names)) > longest
