"""Forecast the steps after the end of some data, or after each of many earlier cutoffs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from carnet.data import Panel, mask_markers
from carnet.data.notes import counted, listed
from carnet.errors import CarnetError
from carnet.forecasting.inputs.scaling import Scaler, spike_notes
from carnet.forecasting.members.quantiles import interpolation
from carnet.forecasting.memory import check_windows
from carnet.forecasting.pipeline import Pipeline, restore
from carnet.forecasting.scoring.calibration import stretched
from carnet.forecasting.scoring.windows import Windows, run
from carnet.forecasting.state import Roster, State
from carnet.training.parallel import Parallel

Quantiles = dict[float, np.ndarray]


@dataclass(frozen=True)
class Forecast:
    panel: Panel  # the series that were forecast
    mean: np.ndarray  # [S, H]
    quantiles: Quantiles
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Rolling:
    panel: Panel  # the series that were forecast, with their truth
    origins: np.ndarray  # [W, S], the tick of each window's first step
    mean: np.ndarray  # [W, S, H]
    quantiles: Quantiles
    baseline: np.ndarray
    baseline_quantiles: Quantiles
    unit: np.ndarray  # [S], the deviation in the fit
    notes: tuple[str, ...]


def forecast(state: State, panel: Panel | None = None, quantiles: Sequence[float] = ()) -> Forecast:
    """What follows `panel`, which holds any set of series, or else the model's own last rows."""
    panel = panel or state.recent
    pipeline, roster = state.pipeline, state.roster_of(panel)
    if pipeline.plain and len(panel) < state.layout.lookback:
        raise CarnetError(
            f"The data has {len(panel):,} rows, but the model looks back "
            f"{state.layout.lookback:,}. Give more history, or fit with a shorter lookback."
        )
    parallel = state.parallel if state.parallel.by_channel else Parallel()
    if parallel.count > 1:
        state.check_ranks(panel)
    targets, clean = _targets(state, panel, roster), roster.scaler.clean(panel)
    windows = run(pipeline, clean, roster, panel.ends[None], parallel)
    stretch = roster.calibration.stretch if quantiles else None
    mean, found = in_units(pipeline, windows, roster.scaler, stretch, quantiles)
    mean, found = mean[0, targets], {q: each[0, targets] for q, each in found.items()}
    shown = clean.select(targets)
    notes = (*clean.notes, *_series_notes(state, panel), *_gap_notes(state, shown, mean, found))
    notes += () if pipeline.plain else (*spike_notes(clean, state.layout.window),)
    return Forecast(shown, mean, found, (*notes, *_silence_notes(state, shown, mean)))


def rolling(
    state: State, panel: Panel, origins: np.ndarray, quantiles: Sequence[float] = ()
) -> Rolling:
    """Forecast `panel` from `origins` [W, S], in rising order, as if each were the present.

    At each the calibration has the errors of the earlier windows that are complete by then.
    """
    pipeline, horizon = state.pipeline, state.layout.horizon
    check_windows(len(origins), horizon, len(panel.channels), len(quantiles))
    first = state.roster_of(panel, panel.before(origins[0]))
    targets, calibration = _targets(state, panel, first), first.calibration
    # A series that first moves during the backtest is measured when it has.
    moves = _first_moves(panel, np.flatnonzero(first.scaler.deviation == 0))
    moved = (origins[:, first.scaler.deviation == 0] > moves).sum(1) * (not pipeline.plain)
    pending: list[tuple[int, Windows, Tensor]] = []
    results = []
    for group in np.split(np.arange(len(origins)), np.flatnonzero(np.diff(moved)) + 1):
        roster = state.roster_of(panel, panel.before(origins[group[0]])) if group[0] else first
        clean = roster.scaler.clean(panel)
        windows = run(pipeline, clean, roster, origins[group], state.parallel)
        truth = windows.truth(clean, roster, roster.trained)
        for at, index in enumerate(group):
            while pending and (origins[pending[0][0]] + horizon <= origins[index]).all():
                earlier, window, seen = pending.pop(0)
                worth = min(np.max(origins[earlier + 1] - origins[earlier]) / horizon, 1)
                calibration = window.renew(calibration, pipeline, seen, worth)
            window = windows.part(at)
            pending += [(index, window, truth[:, at : at + 1])] if quantiles else []
            stretch = calibration.stretch if quantiles else None
            results.append(in_units(pipeline, window, roster.scaler, stretch, quantiles))

    mean = np.concatenate([each[:, targets] for each, _ in results])
    found = {q: np.concatenate([each[q][:, targets] for _, each in results]) for q in quantiles}
    shown, scaler = clean.select(targets), roster.scaler.take(targets)
    filled = replace(shown, values=shown.values.filled())
    baseline = state.baseline.point(filled, origins[:, targets]).transpose(1, 2, 0)
    floor = np.where(baseline < 0, -np.inf, first.scaler.floor[targets, None])
    offsets = state.baseline.offsets(quantiles)[:, None] * first.scaler.unit[targets, None]
    started = (origins[:, targets] > shown.first)[..., None]
    return Rolling(
        panel=mask_markers(panel.select(targets), scaler.markers),
        origins=origins[:, targets],
        mean=mean,
        quantiles=found,
        baseline=baseline,
        baseline_quantiles={
            q: np.maximum(baseline + each, floor)
            for q, each in zip(quantiles, offsets, strict=True)
        },
        unit=first.scaler.deviation[targets],
        notes=(*clean.notes, *_gap_notes(state, shown, np.where(started, mean, 0), {})),
    )


def in_units(
    pipeline: Pipeline,
    windows: Windows,
    scaler: Scaler,
    stretch: np.ndarray | None,
    quantiles: Sequence[float],
) -> tuple[np.ndarray, Quantiles]:
    """The mean and `quantiles`, each [W, S, H], in the data's units. The mean is not stretched."""
    scaling = windows.floor, torch.from_numpy(scaler.mean), torch.from_numpy(scaler.unit)
    mean = pipeline.point(restore(windows.quantiles, *scaling)).permute(1, 2, 0).numpy()
    if stretch is None:
        return mean, {}
    knots = stretched(windows.quantiles, torch.from_numpy(stretch)).double()
    found = torch.tensordot(torch.from_numpy(interpolation(pipeline.knots, quantiles)), knots, 1)
    return mean, dict(
        zip(quantiles, restore(found, *scaling).permute(0, 2, 3, 1).numpy(), strict=True)
    )


def _targets(state: State, panel: Panel, roster: Roster) -> np.ndarray:
    if not roster.targeted.any():
        raise CarnetError(
            f"The model forecasts {listed(state.targets)}, and the data has only "
            f"{listed(panel.channels)}. Give data with one of its targets."
        )
    return np.flatnonzero(roster.targeted)


def _first_moves(panel: Panel, series: np.ndarray) -> np.ndarray:
    """The first tick at which each of `series` differs from its earlier values."""
    track = panel.values.select(series).filled()
    values, moves = track.data[:, 0], np.full(len(series), np.iinfo(np.int64).max)
    changed = np.flatnonzero((np.abs(np.diff(values)) > 0) & (np.diff(track.owner) == 0)) + 1
    np.minimum.at(moves, track.owner[changed], track.ticks[changed])
    return moves


def _series_notes(state: State, panel: Panel) -> list[str]:
    if panel.channels == state.recent.channels:
        return []
    known, given = set(state.recent.channels), set(panel.channels)
    new = [name for name in panel.channels if name not in known]
    absent = [name for name in state.recent.channels if name not in given]
    use = (
        "Each is forecast from its own history"
        if state.roster.targeted.all()
        else "They only inform"
    )
    return [
        *[f"New to the model: {listed(new)}. {use}."] * bool(new),
        *[f"Absent from the data, and not forecast: {listed(absent)}."] * bool(absent),
    ]


def _gap_notes(state: State, panel: Panel, mean: np.ndarray, quantiles: Quantiles) -> list[str]:
    """Name the series whose forecasts or bands [..., S, H] were left empty, and say why."""
    empty = np.isnan(mean[..., 0])
    rows = min(state.layout.window, state.layout.lookback)
    gaps = {f"the forecast of {{}} empty: no value in the last {counted(rows, 'row')}": empty}
    for each in list(quantiles.values())[:1]:
        why = "constant or empty in the fit, so its errors are unknown"
        gaps[f"the bands of {{}} empty: {why}"] = np.isnan(each).any(-1) & ~empty
    return [
        f"Left {text.format(listed(panel.channels[each] for each in which))}."
        for text, gap in gaps.items()
        if len(which := np.flatnonzero(gap.reshape(-1, gap.shape[-1]).any(0)))
    ]


def _silence_notes(state: State, panel: Panel, mean: np.ndarray) -> list[str]:
    gaps = (panel.ends - panel.observed_ends) * ~np.isnan(mean[:, 0])
    if not len(silent := np.flatnonzero(gaps >= np.clip(state.layout.horizon // 2, 3, 12))):
        return []
    return [
        f"No value in the last {gaps[silent].min():,} rows{' or more' * (len(silent) > 1)} of "
        f"{listed(panel.channels[each] for each in silent)}. The forecast goes on from where the "
        "values stopped, with wider bands."
    ]
