"""Read a suite's tasks, and score forecasts of them. docs/accuracy.md has the folder's format."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

DECILES = [tenths / 10 for tenths in range(1, 10)]


class Scores(NamedTuple):
    mase: float  # of the median
    sql: float  # the scaled quantile loss
    held_80: float


@dataclass(frozen=True)
class Task:
    name: str
    horizon: int
    season: int  # the lag of the changes that errors are scaled by
    known: list[str]
    past: list[str]
    cutoffs: range  # in rows before each series' end, the earliest first
    rows: pd.DataFrame  # sorted by unique_id and ds

    @cached_property
    def _left(self) -> np.ndarray:
        """How many rows of its series follow each row."""
        return self.rows.groupby("unique_id").cumcount(ascending=False).to_numpy()

    @cached_property
    def series(self) -> pd.Index:
        return pd.Index(self.rows.unique_id.unique())

    def before(self, cutoff: int) -> pd.DataFrame:
        return self.rows[self._left >= cutoff]

    def after(self, cutoff: int) -> pd.DataFrame:
        return self.rows[(cutoff - self.horizon <= self._left) & (self._left < cutoff)]

    def only(self, series: pd.Index) -> "Task":
        return replace(self, rows=self.rows[self.rows.unique_id.isin(series)])

    def score(self, deciles: np.ndarray) -> Scores:
        """Of forecasts [cutoffs, series x horizon, deciles] for the rows `after` each cutoff."""
        fitted = self.before(self.cutoffs[0])
        changes = fitted.y.astype(float).groupby(fitted.unique_id).diff(self.season).abs()
        scale = changes.groupby(fitted.unique_id).mean().reindex(self.series)
        scale = scale.where(scale > 0).to_numpy().repeat(self.horizon)
        truth = np.stack([self.after(cutoff).y.to_numpy(float) for cutoff in self.cutoffs])
        errors = ((truth[..., None] - deciles) / scale[:, None])[~np.isnan(truth * scale)]
        losses = (np.abs(errors) + (2 * np.array(DECILES) - 1) * errors).mean(0)
        held = (errors[:, 0] >= 0) & (errors[:, -1] <= 0)
        return Scores(float(losses[4]), float(losses.mean()), float(held.mean()))


def read_tasks(folder: Path, names: list[str] | None = None) -> Iterator[Task]:
    """The tasks called `names`, or all, one at a time."""
    table = pd.read_csv(folder / "tasks.csv", keep_default_na=False, index_col="name")
    for name, task in table.loc[names or table.index].iterrows():
        rows = pd.read_parquet(folder / f"{name}.parquet").astype({"unique_id": str})
        known, past = ([*filter(None, str(task[role]).split("|"))] for role in ("known", "past"))
        last, step = int(task.horizon), int(task.step)
        cutoffs = range(last + step * (task.windows - 1), last - 1, -step)
        rows = rows.sort_values(["unique_id", "ds"], ignore_index=True)
        yield Task(str(name), last, int(task.season), known, past, cutoffs, rows)
