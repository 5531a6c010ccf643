"""Code `known` and `past` columns as numbers, and make the columns of public holidays."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.columns import read_column
from carnet.data.keys import factorized
from carnet.data.missing import MARKERS, markers_of
from carnet.data.notes import counted, listed
from carnet.data.panel import Covariate, Panel, by_tick
from carnet.data.ragged import Ragged
from carnet.data.text.numerals import BLANKS, NUMBER, Spelling
from carnet.data.time.clock import DAY, to_months
from carnet.errors import CarnetError

HOLIDAYS = tuple(map(Covariate, ("public holiday", "before a holiday", "after a holiday")))
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANK_CATEGORY = 0.2  # from this share on, as in a column of events, an empty cell means "none"


def read_covariates(
    columns: Sequence[pd.Series],
    rows: int,
    coding: Sequence[Covariate] | None,
    spelling: Spelling,
    notes: list[str],
) -> tuple[np.ndarray, tuple[Covariate, ...]]:
    """The `columns` as float64 [rows, columns], by a fitted `coding` or else by a new one."""
    data, found = np.empty((rows, len(columns))), []
    for i, column in enumerate(columns):
        covariate = coding[i] if coding else Covariate(str(column.name), _categories(column))
        if covariate.categories is not None:
            data[:, i] = _codes(column, covariate.categories, notes)
        else:
            numbers, boolean = _numbers(column, spelling, notes)
            data[:, i] = numbers
            if not coding:
                applies = markers_of(numbers, np.zeros(rows, np.int64), 1)[0]
                markers = tuple(np.array(MARKERS)[applies].tolist())
                covariate = replace(covariate, boolean=boolean, markers=markers)
            if (marked := np.isin(numbers, covariate.markers)).any():
                data[marked, i] = np.nan
                notes.append(
                    f"Read {numbers[marked][0]:g} as missing in {counted(marked.sum(), 'cell')} "
                    f"of {covariate.name!r}."
                )
        found.append(covariate)
    return data, tuple(found)


def _words(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the column's distinct words, of which the last is empty."""
    codes, cells = factorized(column)
    whole = (int(c) if isinstance(c, float) and c.is_integer() else c for c in cells.tolist())
    return codes, [*(str(cell).strip() for cell in whole), ""]


def _categories(column: pd.Series) -> tuple[str, ...] | None:
    """The column's categories, or None if it holds numbers or booleans."""
    if column.dtype.kind in "fiub":
        return None
    if column.dtype.kind in "Mmc":
        raise CarnetError(
            f"{str(column.name)!r} is of type {column.dtype}. "
            "A known or past column holds numbers, booleans or categories."
        )
    codes, words = _words(column)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        real = [word for word in words[:1000] if word.lower() not in BLANKS]
        numbers = sum(bool(re.match(NUMBER, word)) for word in real)
        if numbers >= 0.8 * len(real) or {word.lower() for word in real} <= _TRUTH.keys():
            return None
    blank = np.array([not word for word in words])[codes].mean() >= _BLANK_CATEGORY
    return tuple(sorted(word for word in set(words) if word or blank))


def _codes(column: pd.Series, categories: tuple[str, ...], notes: list[str]) -> np.ndarray:
    codes, words = _words(column)
    number = {"": np.nan} | {word: i for i, word in enumerate(categories)}
    if unseen := [word for word in words if word not in number]:
        notes.append(f"{str(column.name)!r} holds {listed(unseen)}, which the fit did not see.")
    return np.array([number.get(word, len(categories)) for word in words], np.float64)[codes]


def _numbers(column: pd.Series, spelling: Spelling, notes: list[str]) -> tuple[np.ndarray, bool]:
    """The column as numbers, and whether they were booleans."""
    if column.dtype.kind not in "fiub":
        codes, words = _words(column)
        if {word.lower() for word in words} - BLANKS <= _TRUTH.keys():
            return np.array([_TRUTH.get(word.lower(), np.nan) for word in words])[codes], True
    return read_column(column, spelling, notes)[:, 0], column.dtype.kind == "b"


def borrowed(known: Ragged, ends: np.ndarray) -> Ragged:
    """`known` up to at least `ends`, with the gaps of a column that all series share filled in.

    A product has no row on a day with no sale, but the other products' rows have its weather.
    """
    if known.shared:
        return known
    known = known.until(np.maximum(known.ends, ends))
    ticks, data = known.ticks, known.data.copy()
    ticks -= known.first.min()
    for column in data.T:
        given, common = ~np.isnan(column), np.full(ticks.max() + 1, np.nan)
        common[ticks[given]] = column[given]
        overlap = given.sum() > np.isfinite(common).sum()
        if overlap and (common[ticks] == column)[given].all():
            column[:] = common[ticks]
    return replace(known, data=data)


def with_holidays(panel: Panel, until: np.ndarray | None = None) -> Panel:
    """`panel` with its holiday columns made anew, and `known` reaching at least to `until`."""
    place, known = panel.columns.holidays, panel.known
    if place is None:
        return panel
    if panel.wall(panel.first[:1]) is None:
        raise CarnetError("holidays needs dates, and the data has none. Leave it out.")
    own = len(panel.columns.known)
    ends = panel.ends if until is None else until
    if own:
        ends = ends.max(keepdims=True) if known.shared else ends
        known = known.until(np.maximum(known.ends, ends))
    elif ends.max() - panel.first.min() <= (ends - panel.first).sum():
        known = Ragged.blank(panel.first.min(keepdims=True), ends.max(keepdims=True), 0)
    else:
        known = Ragged.blank(panel.first, ends, 0)
    flags = by_tick(lambda ticks: _count_holidays(panel, place, ticks), known.ticks)
    return replace(
        panel,
        known=replace(known, data=np.hstack([known.data[:, :own], flags])),
        known_columns=panel.known_columns[:own] + HOLIDAYS,
    )


def _count_holidays(panel: Panel, place: str, ticks: np.ndarray) -> np.ndarray:
    """The holidays [ticks, 3] in each tick's day or longer period, in the next and in the last."""
    clock: Any = panel.clock
    wall: Any = panel.wall(ticks)
    around = np.arange(-1, 3)[:, None]
    if clock.unit == "month":
        months = (to_months(wall) // clock.size + around) * clock.size
        edges = months.view("M8[M]").astype("M8[D]")
    else:
        days = max(1, clock.size // DAY) if clock.unit == "microsecond" else 1
        edges = (wall // DAY + around * days).view("M8[D]")
    years = pd.unique(edges.astype("M8[Y]").view(np.int64).ravel()) + 1970
    dates = [date for year in sorted(years.tolist()) for date in _holidays(place, year)]
    last, this, following = np.diff(np.searchsorted(np.array(dates, "M8[D]"), edges), axis=0)
    return np.stack([this, following, last], axis=1).astype(np.float64)


@lru_cache(maxsize=1024)
def _holidays(place: str, year: int) -> list[Any]:
    import holidays

    country, _, part = re.sub("[_/]", "-", str(place)).partition("-")
    country = country.upper() if len(country) <= 3 else country
    try:
        return sorted(holidays.country_holidays(country, part.upper() or None, years=year))
    except NotImplementedError:
        parts = holidays.list_supported_countries().get(country)
        hint = f"The subdivisions of {country} are {', '.join(parts)}." if parts else ""
        raise CarnetError(
            f"holidays={place!r} is not a known place. "
            + (hint or "Give a country's code such as 'DE', or a subdivision's such as 'DE-BY'.")
        ) from None
