"""Read numbers that were written as text: 1.234,5 and $1,234.50 and 12 kW."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carnet.data.notes import counted
from carnet.errors import CarnetError

BLANKS = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "none"}
    | {"<na>", "#n/a", "#na", "missing", "..", "...", "…", ":"}
)
MAX_MISWRITTEN = 0.1  # share of a channel's cells that may hold digits and yet be no number

_SPACE = " \u00a0\u202f\u2009"
# The syntax is common to Python and Arrow.
NUMBER = (
    rf"^(?P<sign>[-+−–(]?)(?:[$€£¥₹]|R\$|USD|EUR|GBP|CHF)?[{_SPACE}]?(?P<inner_sign>[-−(]?)"
    rf"(?P<digits>(?:\d{{1,3}}(?:[{_SPACE}'’]\d{{3}})+(?:[.,]\d+)?|\d+[.,]?\d*|[.,]\d+"
    r"|\d{1,3}(?:,\d\d\d?)*,\d{3}(?:\.\d*)?|\d{1,3}(?:\.\d{3})+(?:,\d*)?)(?:[eE][-+]?\d+)?)"
    rf"(?P<minus>-?)[{_SPACE}]?[$€£¥₹]?(?P<unit>(?:[%‰°µa-zA-Z][a-zA-Z°µ²³/]{{0,6}})?)\)?$"
)
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_FLAGGED = r"\d [bdefpu]{1,3}$"  # as statistics offices mark provisional or estimated values
_MARKED = {
    ".": r"^[^.]*\.[^.,]*$|^[^.]*,[^.]*,[^.]*$",  # a last and only point, or several commas
    ",": r"^[^,]*,[^.,]*$|^[^,]*\.[^,]*\.[^,]*$",
}


@dataclass(frozen=True)
class Spelling:
    """What is known of how a table writes its numbers."""

    decimal: str | None = None
    point_likely: bool = True  # false where the separator leaves the comma free
    missing: tuple[str, ...] = ()


def parse_columns(
    columns: Mapping[Any, pa.Array], spelling: Spelling, notes: list[str]
) -> dict[Any, np.ndarray]:
    """The float64 values of those of the text `columns` that mostly hold numbers."""
    parsed = {label: _Column(str(label), text, spelling) for label, text in columns.items()}
    parsed = {label: column for label, column in parsed.items() if column.is_numeric()}
    marks = set().union(*(column.marks for column in parsed.values()))
    return {label: column.values(marks, notes) for label, column in parsed.items()}


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _cast(text: pa.Array) -> np.ndarray | None:
    with suppress(pa.ArrowInvalid):
        text[:20].cast(pa.float64())  # a failing cast reads on to the end
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


class _Column:
    """A column's cells, taken apart only if they are not plain numbers."""

    def __init__(self, name: str, text: pa.Array, spelling: Spelling) -> None:
        self.name, self.spelling = name, spelling
        self.plain = None if spelling.missing else _cast(text)
        if self.plain is None:
            if (full_width := _matches(text, "[－-９]")).any():
                text = pc.if_else(full_width, pc.utf8_normalize(text, "NFKC"), text)
            text = pc.utf8_trim_whitespace(text)
            blanks = pa.array([*BLANKS, *(word.lower() for word in spelling.missing)])
            text = pc.if_else(pc.is_in(pc.utf8_lower(text), blanks), None, text)
            self.plain = _cast(text)
        self.text = self.digits = text
        if self.plain is None:
            self._take_apart()
        self.marks = self._marks(self.digits[:100])
        if self.plain is None or not (self.marks or spelling.point_likely):
            self.marks = self._marks(self.digits)

    def _take_apart(self) -> None:
        parts = pc.extract_regex(self.text, NUMBER)
        sign, inner_sign, digits, minus, units = parts.flatten()
        self.flagged = _matches(self.text, _FLAGGED)
        units = pc.if_else(self.flagged, "", units)
        self.unit = max(
            pc.value_counts(units.drop_null()).to_pylist(),
            key=lambda entry: entry["counts"],
            default={"values": ""},
        )["values"]
        self.digits = pc.if_else(pc.equal(units, self.unit), digits, None)
        self.negative = np.any([_matches(s, "[-−–(]") for s in (sign, inner_sign, minus)], axis=0)

    @staticmethod
    def _marks(digits: pa.Array) -> set[str]:
        """The decimal marks that some cell cannot be read without."""
        telling = ~_matches(digits, _EITHER)
        return {mark for mark, form in _MARKED.items() if (_matches(digits, form) & telling).any()}

    def is_numeric(self) -> bool:
        numbers = len(self.digits) - self.digits.null_count
        return 2 * numbers >= len(self.text) - self.text.null_count

    def values(self, table_marks: set[str], notes: list[str]) -> np.ndarray:
        decimal = self._decimal(table_marks)
        if self.plain is not None:
            if decimal == ".":
                return self.plain
            self._take_apart()
        digits = pc.replace_substring_regex(self.digits, f"[{_SPACE}'’]", "")
        point = pc.replace_substring(digits, ",", "")
        comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
        other_mark = "," if decimal == "." else "."
        other = _matches(digits, _MARKED[other_mark]) & ~_matches(digits, _EITHER)
        if self.spelling.decimal and other.any():
            raise CarnetError(
                f"{self.name!r} holds {self._first(other)!r}, but decimal is {decimal!r}. "
                "Correct the value or the setting."
            )
        text = pc.if_else(other ^ (decimal == "."), point, comma)
        values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if self.unit:
            notes.append(f"Read {self.name!r} as numbers in {self.unit}.")
        elif self.flagged.any():
            first = self._first(self.flagged)
            notes.append(f"Read {self.name!r} without the flags on values such as {first!r}.")
        self._report_strays(notes)
        return np.where(self.negative, -values, values)

    def _decimal(self, table_marks: set[str]) -> str:
        if self.spelling.decimal:
            return self.spelling.decimal
        if len(marks := self.marks or table_marks) == 1:
            return next(iter(marks))
        likely = self.spelling.point_likely and not marks
        if (likely and self.plain is not None) or not (
            either := _matches(self.digits, _EITHER)
        ).any():
            return "."
        # Beside 987, the comma of 1,234 groups thousands.
        if likely and ("." in self._first(either) or _matches(self.digits, r"^[1-9]\d?\d?$").any()):
            return "."
        raise CarnetError(
            f"Nothing settles whether {self._first(either)!r} in {self.name!r} has a decimal mark "
            "or a thousands separator. Set decimal (--decimal) to '.' or ','."
        )

    def _report_strays(self, notes: list[str]) -> None:
        stray = pc.and_(self.text.is_valid(), self.digits.is_null()).to_numpy(zero_copy_only=False)
        miswritten = stray & _matches(self.text, r"\d")
        if miswritten.sum() > max(2, MAX_MISWRITTEN * len(stray)):
            raise CarnetError(
                f"{self.name!r} mixes numbers with {miswritten.sum():,} cells such as "
                f"{self._first(miswritten)!r}. Write them all as plain numbers in one unit."
            )
        if stray.any():
            notes.append(
                f"Read {counted(stray.sum(), 'cell')} of text in {self.name!r} as missing, "
                f"first {self._first(stray)!r}."
            )

    def _first(self, mask: np.ndarray) -> str:
        return self.text[int(mask.argmax())].as_py()
