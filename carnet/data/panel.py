"""The regular series that every input becomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from carnet.data.ragged import Ragged
from carnet.data.time.clock import Clock, to_wall
from carnet.errors import CarnetError


@dataclass(frozen=True)
class Columns:
    """The roles that the user gave to columns, by name. What is empty is worked out."""

    id: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    value: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    past: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # the series whose last value ends the data; default all
    holidays: str | None = None
    absent: Literal["zero", "missing"] | None = None

    @classmethod
    def of(
        cls,
        id_column: Any = None,
        time_column: Any = None,
        value_column: Any = None,
        known: Any = None,
        past: Any = None,
        targets: Any = None,
        holidays: str | None = None,
        absent: Literal["zero", "missing"] | None = None,
    ) -> "Columns":
        """From the public options, each of which is None, a name or a list of names."""
        if absent not in (None, "zero", "missing"):
            raise CarnetError(f"absent must be 'zero' or 'missing', not {absent!r}.")
        options = {"id_column": id_column, "time_column": time_column, "value_column": value_column}
        options |= {"known": known, "past": past}
        roles = {role: _names(given) for role, given in options.items()}
        taken: dict[str, str] = {}
        for role, names in roles.items():
            for name in names:
                if taken.setdefault(name, role) != role:
                    raise CarnetError(
                        f"{name!r} is given in both {taken[name]} and {role}. Give it one role."
                    )
        ids, time, value, known, past = roles.values()
        return cls(ids, time, value, known, past, _names(targets), holidays, absent)

    def over(self, other: "Columns") -> "Columns":
        """`other`, but for what is set here."""
        return replace(other, **{role: given for role, given in vars(self).items() if given})


def _names(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    return tuple(dict.fromkeys(map(str, given if pd.api.types.is_list_like(given) else [given])))


@dataclass(frozen=True)
class Covariate:
    """How a `known` or `past` column is coded as numbers."""

    name: str
    categories: tuple[str, ...] | None = None  # coded 0, 1, ...; any other gets the next number
    boolean: bool = False
    markers: tuple[float, ...] = ()  # the numbers that mean "missing" in it


@dataclass(frozen=True, eq=False)
class Form:
    """How the caller's data was laid out, so that answers can be laid out alike."""

    kind: Literal["wide", "long", "array"] = "wide"
    flat: bool = False  # a Series or a 1-D array
    library: str = "pandas"  # or another that narwhals knows, such as "polars" or "pyarrow"
    labels: pd.Index | None = None  # each series' column, under its own label
    time_name: Any = None
    time_in_index: bool = True
    time_dtype: Any = None  # of the stamps as they were given
    time_style: str | None = None  # "date", a strftime format of digits, or an epoch's unit
    ids: pd.DataFrame | None = None  # in a long frame, each series' id columns
    schema: pa.Schema | None = None  # the columns' types in a library other than pandas
    grids: np.ndarray | None = None  # [series, 3]: see `alignment.own_clocks`

    def select(self, series: np.ndarray) -> "Form":
        return replace(
            self,
            labels=None if self.labels is None else self.labels.take(series),
            ids=None if self.ids is None else self.ids.take(series).reset_index(drop=True),
            grids=None if self.grids is None else self.grids[series],
        )


@dataclass(frozen=True, eq=False)
class Panel:
    """Series and their covariates, each a run of ticks of `clock`.

    Data with no timestamps has no clock, and its ticks and positions are row numbers.
    """

    values: Ragged  # a float64 track of width 1 for each series; never the caller's memory
    channels: tuple[str, ...]  # the series' names
    clock: Clock | None = None
    known: Ragged = field(default_factory=Ragged.none)  # it may run on past the series' ends
    past: Ragged = field(default_factory=Ragged.none)
    known_columns: tuple[Covariate, ...] = ()  # those of `columns.holidays` come last
    past_columns: tuple[Covariate, ...] = ()
    columns: Columns = field(default_factory=Columns)
    form: Form = field(default_factory=Form)
    notes: tuple[str, ...] = ()  # what was repaired, left out or assumed
    missing: tuple[str, ...] = ()  # the user's own words and numbers that were read as missing
    given: np.ndarray | None = None  # the instants that `clock` was found from, if it was found

    def __len__(self) -> int:
        return int(self.lengths.max())

    def __bool__(self) -> bool:
        return True  # even with no rows

    @property
    def first(self) -> np.ndarray:
        return self.values.first

    @property
    def ends(self) -> np.ndarray:
        """The tick of each series' first forecast step."""
        return self.values.ends

    @property
    def lengths(self) -> np.ndarray:
        return self.values.lengths

    @property
    def observed_ends(self) -> np.ndarray:
        """The tick after each series' last value, or its first tick if it has none."""
        return self.values.observed_ends

    @property
    def aligned(self) -> bool:
        return bool((self.ends == self.ends[0]).all())

    def at(self, series: ArrayLike, ticks: ArrayLike) -> np.ndarray:
        """The values of `series` at `ticks`, broadcast, with NaN outside a series."""
        return self.values.at(series, ticks)[..., 0]

    def positions(self, ticks: ArrayLike) -> np.ndarray:
        """The int64 wall-clock positions of `ticks`, which a model takes modulo its cycle."""
        ticks = np.asarray(ticks, np.int64)
        return by_tick(self.clock.positions, ticks) if self.clock else ticks

    def wall(self, ticks: ArrayLike) -> np.ndarray | None:
        """Microseconds since 1970 on the local wall clock, or None if there is no calendar."""
        if (clock := self.clock) is None or clock.unit == "count":
            return None
        return by_tick(lambda each: to_wall(clock.instants(each), clock.timezone), ticks)

    def stamps(self, ticks: ArrayLike) -> pd.Index:
        """The timestamps of the 1-D `ticks`."""
        ticks = np.asarray(ticks, np.int64)
        return self.clock.stamps(ticks) if self.clock else pd.Index(ticks)

    def index_in(self, channels: Sequence[str]) -> np.ndarray:
        """Each series' position among `channels`, or -1."""
        if self.channels == channels:
            return np.arange(len(channels))
        where = {name: i for i, name in enumerate(channels)}
        return np.array([where.get(name, -1) for name in self.channels])

    def select(self, series: ArrayLike) -> "Panel":
        """The series at these positions, in this order."""
        series = np.asarray(series, np.int64)
        if np.array_equal(series, np.arange(len(self.channels))):
            return self
        return replace(
            self,
            values=self.values.select(series),
            channels=tuple(self.channels[each] for each in series.tolist()),
            known=self.known if self.known.shared else self.known.select(series),
            past=self.past if self.past.shared else self.past.select(series),
            form=self.form.select(series),
        )

    def before(self, ends: np.ndarray | int) -> "Panel":
        """What could be seen just before the ticks `ends`: all of `known`, and the rest's past."""
        return replace(self, values=self.values.cut(None, ends), past=self.past.cut(None, ends))

    def tail(self, rows: int) -> "Panel":
        """Each series' `rows` rows up to its last value, and what follows them."""
        seen = self.observed_ends
        starts = np.where(seen > self.first, seen, self.ends) - rows
        values, known, past = (
            each.cut(starts, None) for each in (self.values, self.known, self.past)
        )
        return replace(self, values=values, known=known, past=past, given=None)

    def shifted(self, steps: int) -> "Panel":
        """The same rows, `steps` ticks later."""
        values, known, past = (
            replace(each, first=each.first + steps) for each in (self.values, self.known, self.past)
        )
        return replace(self, values=values, known=known, past=past)

    def dense(self, start: int | None = None, end: int | None = None) -> np.ndarray:
        """The values [rows, series] from tick `start` to before `end`, by default all of them."""
        start = int(self.first.min()) if start is None else start
        end = int(self.ends.max()) if end is None else end
        if (self.first == start).all() and (self.ends == end).all():
            return self.values.data.reshape(len(self.channels), -1).T.copy("K")
        return self.at(np.arange(len(self.channels))[:, None], np.arange(start, end)).T

    def to_wide(self) -> pd.DataFrame:
        """The values as a wide pandas frame on a regular index, whatever form they came in."""
        ticks = pd.RangeIndex(self.first.min(), self.ends.max())
        index = (self.stamps(ticks) if self.clock else ticks).rename(self.form.time_name)
        return pd.DataFrame(self.dense(), index, list(self.channels), copy=False)

    def noting(self, notes: Sequence[str]) -> "Panel":
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))


def by_tick(function: Callable[[np.ndarray], np.ndarray], ticks: ArrayLike) -> np.ndarray:
    """A `function` of 1-D ticks on `ticks` of any shape. Where they repeat, it sees each once."""
    ticks = np.asarray(ticks, np.int64)
    if ticks.size and (span := int(ticks.max()) - (low := int(ticks.min()))) < ticks.size:
        return function(np.arange(low, low + span + 1))[ticks - low]
    found = function(ticks.ravel())
    return found.reshape(ticks.shape + found.shape[1:])
