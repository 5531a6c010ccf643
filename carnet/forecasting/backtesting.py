"""Fit once on the rows before the first cutoff, then forecast from each cutoff in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from carnet.data import Panel, backtest_frame
from carnet.data.steps import find_clock
from carnet.errors import CarnetError
from carnet.forecasting.fitting import contents, masked
from carnet.forecasting.intervals import Calibration
from carnet.forecasting.memory import check_windows
from carnet.forecasting.naive import Comparison
from carnet.forecasting.predicting import Bands, gap_notes, make_bands
from carnet.forecasting.replay import History
from carnet.forecasting.settings import Settings, check_count
from carnet.forecasting.state import State
from carnet.training import ranks

TESTED_SHARE = 0.2


@dataclass(frozen=True)
class Backtest:
    panel: Panel
    targets: np.ndarray
    origins: np.ndarray  # the row of each window's first forecast step
    values: np.ndarray  # [windows, horizon, targets]
    truth: np.ndarray
    bands: Bands
    scores: Comparison  # beside the seasonal-naive that validation preferred
    unscored: tuple[str, ...]  # targets that were constant in the fit, or have nothing to compare
    notes: tuple[str, ...]

    def frame(self) -> Any:
        """Forecasts, truth and cutoffs in the form that the data came in."""
        return backtest_frame(
            self.panel,
            self.origins,
            self.values,
            self.truth,
            bands=self.bands,
            targets=self.targets.tolist(),
        )

    def coverage(self) -> dict[float, float | None]:
        """The share of observed values that each band holds, or None if no value has a band."""
        shares = {}
        for level, (low, high) in self.bands.items():
            scored = int((~np.isnan(self.truth - low)).sum())
            held = int(((low <= self.truth) & (self.truth <= high)).sum())
            shares[level] = held / scored if scored else None
        return shares


def split(
    settings: Settings, panel: Panel, n_windows: int | None, step_size: int | None
) -> tuple[Panel, np.ndarray]:
    """The rows to fit on, and the windows' origins. The last window ends with the data."""
    settings.check()
    rows, horizon = len(panel), settings.horizon
    step_size = horizon if step_size is None else step_size
    check_count("step_size", step_size)
    if n_windows is None:
        n_windows = max(round((TESTED_SHARE * rows - horizon) / step_size), 0) + 1
    check_count("n_windows", n_windows)
    first = rows - horizon - (n_windows - 1) * step_size
    if first < 1:
        raise CarnetError(
            f"The backtest's windows cover {rows - first:,} rows, and the data has {rows:,}. "
            "Use a smaller n_windows, step_size or horizon."
        )
    _check_clock(panel, first)
    check_windows(n_windows, horizon, len(settings.target_names() or panel.channels))
    origins = first + step_size * np.arange(n_windows)
    if settings.parallel != "off":
        ranks.agree(data=contents(panel), windows=origins)
    return replace(panel, values=panel.values[:first]), origins


def _check_clock(panel: Panel, rows: int) -> None:
    """Refuse a step that the stamps of the first `rows` would not have given by themselves."""
    if (clock := panel.clock) is None or panel.given is None:
        return
    cutoff = clock.instants(np.array([panel.first + rows - 1]))[0]
    known = np.unique(panel.given[panel.given <= cutoff + clock.slack])
    if len(known) > 1:
        past = find_clock(known, clock.timezone, calendar=clock.unit != "count")
        if (past.step, past.weekdays) != (clock.step, clock.weekdays):
            change = "weekdays" if past.step == clock.step else f"step ({past.step}, {clock.step})"
            raise CarnetError(
                f"The rows up to the first cutoff, {panel.stamps(np.array([rows - 1]))[0]}, and "
                f"the data as a whole differ in their {change}. Resample the data to one grid."
            )


def backtest(state: State, panel: Panel, origins: np.ndarray, levels: Sequence[float]) -> Backtest:
    """Forecast `panel` at `origins` with a `state` that was fitted on the rows before them."""
    model = state.model
    panel = masked(panel, model.markers)
    model.parallel.agree(levels=levels)
    history = History.of(
        panel, model.scaler, model.targets, model.horizon, model.device, model.parallel
    )
    own = history.forecast(model, origins)
    values = history.whole(own)
    bands: Bands = {}
    if levels:
        floors, moved = (
            history.whole(each(model, origins)[:, history.targets].astype(float))
            for each in (history.floors, history.moved)
        )
        widths = _rolling_widths(state, history, origins, levels)
        bands = make_bands(model, values, widths, floors, moved > 0)
    truth = history.whole(history.truth(model, origins))
    constant = model.scaler.deviation[model.targets] == 0
    unscored = model.targets[constant | np.isnan(values - truth).all((0, 1))]
    return Backtest(
        panel=panel,
        targets=model.targets,
        origins=origins,
        values=values,
        truth=truth,
        bands=bands,
        scores=history.compare(model, origins, own, state.validation.naive_period),
        unscored=tuple(panel.channels[each] for each in unscored),
        notes=(*panel.notes, *gap_notes(model, panel.channels, values, bands)),
    )


def _rolling_widths(
    state: State, history: History, origins: np.ndarray, levels: Sequence[float]
) -> dict[float, np.ndarray]:
    """Half-widths [windows, horizon, targets] from the latest errors complete at each cutoff."""
    model, sampling = state.model, state.sampling
    training_rows = origins[0] - (state.recent.first + len(state.recent) - state.held_out)
    # The fit's own sample, carried on at the same stride up to the last cutoff.
    first = sampling.origins(training_rows, origins[0] - model.horizon)[0]
    sample = np.arange(first, origins[-1] - model.horizon + 1, sampling.stride)
    ends = np.searchsorted(sample, origins - model.horizon, "right")

    shape = (model.horizon, len(history.targets))
    widths = {level: np.empty((len(origins), *shape)) for level in levels}
    errors, done = np.empty((0, *shape), np.float32), 0
    for end in np.unique(ends):
        fresh = sample[done:end][-sampling.size :]
        latest = history.errors(model, fresh, history.forecast(model, fresh))
        errors, done = np.concatenate([errors, latest], dtype=np.float32)[-sampling.size :], end
        calibration = Calibration.of(errors)
        for level in levels:
            widths[level][ends == end] = calibration.width(level)
    return {level: history.whole(width) for level, width in widths.items()}
