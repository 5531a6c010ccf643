"""The regular table that every input becomes."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from carnet.data.clock import Clock


@dataclass(frozen=True)
class Form:
    """How the caller's data was laid out, so that answers can be laid out alike."""

    kind: Literal["wide", "long", "array"] = "wide"
    flat: bool = False  # a Series or a 1-D array
    library: str = "pandas"  # or another that narwhals knows, such as "polars" or "pyarrow"
    labels: pd.Index | None = None  # the channels' own labels, which need not be strings
    time_name: Any = None
    time_in_index: bool = True
    time_dtype: Any = None  # of the stamps as they were given
    time_style: str | None = None  # "date", a strftime format of digits, or an epoch's unit


@dataclass(frozen=True)
class Panel:
    """Channels on a regular grid. Row `i` lies at tick `first + i` of `clock`.

    Data with no timestamps has no clock, and its ticks and positions are row positions.
    """

    values: np.ndarray  # [rows, channels] float64, NaN where missing; never the caller's memory
    channels: tuple[str, ...]
    clock: Clock | None = None
    first: int = 0
    form: Form = field(default_factory=Form)
    notes: tuple[str, ...] = ()  # what was repaired, left out or assumed
    missing: tuple[str, ...] = ()  # the user's own words and numbers that were read as missing
    given: np.ndarray | None = None  # the instants that `clock` was found from, if it was found

    def __len__(self) -> int:
        return len(self.values)

    def positions(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The int64 wall-clock positions of `rows` (default all), which may lie past the end."""
        ticks = self._ticks(rows)
        return self.clock.positions(ticks) if self.clock else ticks

    def stamps(self, rows: np.ndarray | None = None) -> pd.Index:
        """The timestamps of `rows` (default all), which may lie past the end."""
        ticks = self._ticks(rows)
        return self.clock.stamps(ticks) if self.clock else pd.Index(ticks)

    def to_wide(self) -> pd.DataFrame:
        """A wide pandas frame on a regular index, whatever form the data came in."""
        index = self.stamps() if self.clock else pd.RangeIndex(self.first, self.first + len(self))
        index = index.rename(self.form.time_name)
        return pd.DataFrame(self.values, index, list(self.channels), copy=False)

    def _ticks(self, rows: np.ndarray | None) -> np.ndarray:
        return self.first + np.asarray(np.arange(len(self)) if rows is None else rows, np.int64)
