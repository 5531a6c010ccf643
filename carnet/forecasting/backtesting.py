"""Forecast the end of the data from earlier cutoffs, as if each were the present."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from carnet.data import Panel, backtest_frame, series_frame
from carnet.data.time.steps import find_clock
from carnet.errors import CarnetError
from carnet.forecasting import metrics
from carnet.forecasting.metrics import DECILES, Errors
from carnet.forecasting.predicting import Rolling, rolling
from carnet.forecasting.settings import check_count
from carnet.forecasting.state import State
from carnet.forecasting.uncertainty import Uncertainty

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TESTED_SHARE = 0.2


@dataclass(frozen=True, repr=False)
class Backtest:
    """What `Forecaster.backtest` found. docs/forecasting.md defines the metrics."""

    windows: Rolling
    asked: Uncertainty
    first_fit: State

    @cached_property
    def forecasts(self) -> Any:
        """Forecasts, truth and cutoffs, in the form that the data came in."""
        run = self.windows
        return backtest_frame(run.panel, run.origins, run.mean, **self.asked.columns(run.quantiles))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each series, the worst by MASE first, and a last row for them all."""
        each = metrics.table(*self.errors, self._scale, axis=1)
        order = np.argsort(-each["mase"].to_numpy(), kind="stable")
        together = metrics.table(*self.errors, self._scale, axis=None)
        ids = series_frame(self.windows.panel).astype(object).iloc[order]
        name = "all"
        while name in self.windows.panel.channels:
            name = f"({name})"
        ids = pd.concat([ids, pd.DataFrame(name, [0], ids.columns, dtype=object)])
        index = pd.MultiIndex.from_frame(ids) if ids.shape[1] > 1 else pd.Index(ids.iloc[:, 0])
        return pd.concat([each.iloc[order], together]).set_axis(index)

    @cached_property
    def metrics_by_step(self) -> pd.DataFrame:
        """A row for each step of the horizon, from 1, over all series."""
        table = metrics.table(*self.errors, self._scale, axis=0)
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="step"))

    @property
    def baseline(self) -> str:
        """What the baseline repeats, in words."""
        return self.first_fit.validation.naive_name

    def plot(self, series: Any = None) -> "Figure":
        """The latest windows of `series`, or of the largest, and the error at each step."""
        from carnet.forecasting.presentation import plots  # matplotlib is slow to import

        return plots.draw_backtest(self, series)

    def __repr__(self) -> str:
        windows, series, horizon = self.windows.mean.shape
        return f"Backtest(windows={windows}, series={series}, horizon={horizon})"

    @property
    def levels(self) -> tuple[float, ...]:
        """The levels of the bands that are scored and drawn."""
        return self.asked.with_a_band().levels

    @cached_property
    def errors(self) -> tuple[Errors, Errors]:
        """The model's and the baseline's, on the cells where both have a forecast."""
        run = self.windows
        ticks = run.origins[..., None] + np.arange(run.mean.shape[-1])
        truth = run.panel.at(np.arange(len(run.panel.channels))[:, None], ticks)
        unseen = (run.origins <= run.panel.first)[..., None]
        truth = np.where(unseen | np.isnan(run.mean) | np.isnan(run.baseline), np.nan, truth)
        return (
            Errors.of(truth, run.mean, run.quantiles, self.levels),
            Errors.of(truth, run.baseline, run.baseline_quantiles, self.levels),
        )

    @cached_property
    def _scale(self) -> np.ndarray:
        past = self.windows.panel.before(self.windows.origins[0])
        layout = self.first_fit.layout
        return metrics.usual_change(
            past, layout.shortest_season if layout.seasons else layout.cycle
        )


def choose_origins(
    panel: Panel, horizon: int, n_windows: int | None, step_size: int | None
) -> np.ndarray:
    """The tick of each window's first step [windows, series]. The last ends with its series."""
    step_size = horizon if step_size is None else step_size
    check_count("step_size", step_size)
    if n_windows is None:
        rows = len(panel) if panel.aligned else np.median(panel.lengths)
        n_windows = max(round((TESTED_SHARE * rows - horizon) / step_size), 0) + 1
    check_count("n_windows", n_windows)
    covered = horizon + (int(n_windows) - 1) * int(step_size)
    if covered >= len(panel):
        raise CarnetError(
            f"The backtest's windows cover {covered:,} rows, and the data has {len(panel):,}. "
            "Use a smaller n_windows, step_size or horizon."
        )
    _check_clock(panel, int(panel.ends.max()) - covered - 1)
    return panel.ends - covered + step_size * np.arange(n_windows)[:, None]


def run(
    panel: Panel,
    origins: np.ndarray,
    order: np.ndarray,
    asked: Uncertainty,
    refit: int | None,
    fit: Callable[[Panel, State | None], State],
) -> Backtest:
    """Forecast the series at `origins`, and give them in `order`.

    `fit` makes a model from the rows before an origin, and the last model if there is one.
    """
    if refit:
        check_count("refit", 1 if refit is True else refit)
    every = int(refit or len(origins))
    quantiles = sorted({*asked.with_a_band().needed, *DECILES})
    state = first = fit(panel.before(origins[0]), None)
    parts, ordered = [], panel.select(order)
    for index in range(0, len(origins), every):
        if index:
            state = fit(panel.before(origins[index]), state)
        parts.append(rolling(state, ordered, origins[index : index + every, order], quantiles))
    return Backtest(_joined(parts), asked, first)


def _joined(parts: Sequence[Rolling]) -> Rolling:
    if len(parts) == 1:
        return parts[0]
    fields: dict[str, Any] = {"notes": tuple(note for part in parts for note in part.notes)}
    for name in ("origins", "mean", "baseline"):
        fields[name] = np.concatenate([getattr(part, name) for part in parts])
    for name in ("quantiles", "baseline_quantiles"):
        each = [getattr(part, name) for part in parts]
        fields[name] = {q: np.concatenate([part[q] for part in each]) for q in each[0]}
    return replace(parts[0], **fields)


def _check_clock(panel: Panel, cutoff: int) -> None:
    """Refuse a step that the stamps up to the tick `cutoff` would not have given by themselves."""
    if (clock := panel.clock) is None or panel.given is None:
        return
    ticks = np.array([cutoff])
    known = np.unique(panel.given[panel.given <= clock.instants(ticks)[0] + clock.slack])
    if len(known) > 1:
        past = find_clock(known, clock.timezone, calendar=clock.unit != "count")
        if (past.step, past.weekdays) != (clock.step, clock.weekdays):
            change = "weekdays" if past.step == clock.step else f"step ({past.step}, {clock.step})"
            raise CarnetError(
                f"The rows up to the first cutoff, {panel.stamps(ticks)[0]}, and the data as a "
                f"whole differ in their {change}. Resample the data to one grid."
            )
