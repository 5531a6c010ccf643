"""Learn from rows that no weights were fitted to: renew the calibration, and compare."""

import math
from dataclasses import replace

import numpy as np

from carnet.data import Panel
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.members.quantiles import pinball
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.predicting import in_units
from carnet.forecasting.scoring import baseline
from carnet.forecasting.scoring.baseline import Baseline, Comparison
from carnet.forecasting.scoring.windows import Windows, run
from carnet.forecasting.state import Roster, State
from carnet.training.parallel import Parallel

CELLS = 100_000  # that are scored, as far as whole windows allow
_MOST_WINDOWS = 500
_DECILES = np.arange(1, 10) / 10


def spaced(nearest: int, furthest: int, series: int, layout: Layout) -> tuple[np.ndarray, int]:
    """A bounded number of distances from the end to score from, and their stride."""
    most = min(max(CELLS // (series * layout.horizon), 1), _MOST_WINDOWS)
    stride = -(-(furthest - nearest + 1) // most)
    while math.gcd(stride, layout.shortest_season * layout.cycle) > 1:  # or some hours never count
        stride += 1
    return np.arange(furthest, nearest - 1, -stride), stride


def recalibrate(state: State, panel: Panel) -> State:
    """`state` with the errors of the windows that the new rows of `panel` complete."""
    there = panel.index_in(state.recent.channels)
    renewed, own = _renewed(state, panel), state.roster
    calibration, scored = own.calibration.take(np.arange(len(own.scored))), own.scored.copy()
    known, places = there >= 0, there[there >= 0]
    scored[places] = renewed.scored[known]
    calibration.own[places] = renewed.calibration.own[known]
    calibration.horizons[places] = renewed.calibration.horizons[known]
    calibration = replace(calibration, pooled=renewed.calibration.pooled)
    return replace(state, roster=replace(own, scored=scored, calibration=calibration))


def update(state: State, panel: Panel) -> State:
    """`state` with `panel`, its own rows and newer ones, as its latest rows."""
    return replace(state, recent=recent_rows(panel, state.layout), roster=_renewed(state, panel))


def recent_rows(panel: Panel, layout: Layout) -> Panel:
    return replace(panel.tail(layout.kept_rows), notes=())


def _renewed(state: State, panel: Panel) -> Roster:
    roster, layout = state.roster_of(panel), state.layout
    state.check_ranks(panel)
    fresh = min(int((panel.ends - roster.scored).max()), len(panel) - layout.horizon - 1)
    if fresh < 1:
        return roster
    # Errors older than this would have faded by the end.
    fresh = min(fresh, round(2 * roster.calibration.memory * layout.horizon))
    back, stride = spaced(layout.horizon, layout.horizon + fresh - 1, len(panel.channels), layout)
    clean, origins = roster.scaler.clean(panel), panel.ends - back[:, None]
    windows = run(state.pipeline, clean, roster, origins, state.parallel)
    truth = windows.truth(clean, roster, roster.trained)
    enough = layout.lookback if state.pipeline.plain else min(layout.window // 4, layout.horizon)
    truth[:, (origins + layout.horizon <= roster.scored) | (origins < panel.first + enough)] = (
        np.nan
    )
    worth = min(stride / layout.horizon, 1)
    calibration = windows.renew(roster.calibration, state.pipeline, truth, worth)
    return replace(roster, scored=np.maximum(roster.scored, panel.ends), calibration=calibration)


def held_out(
    pipeline: Pipeline, panel: Panel, roster: Roster, rows: int, parallel: Parallel
) -> tuple[Windows, float]:
    """Forecasts within the last `rows` of the clean `panel`, and each one's worth in horizons."""
    horizon = pipeline.layout.horizon
    back, stride = spaced((min(horizon, rows) + 1) // 2, rows, len(panel.channels), pipeline.layout)
    windows = run(pipeline, panel, roster, panel.ends - back[:, None], parallel)
    return windows, min(stride / horizon, 1)


def compare(
    pipeline: Pipeline, panel: Panel, roster: Roster, windows: Windows
) -> tuple[Baseline, Comparison]:
    """Choose the baseline on `windows` of the clean `panel`, and score the model beside it."""
    scaler, deciles = roster.scaler, _DECILES.tolist()
    mean, found = in_units(pipeline, windows, scaler, roster.calibration.stretch, deciles)
    mean = mean.transpose(2, 0, 1)
    truth = windows.observed(panel, roster, roster.trained) + 0 * mean
    filled = replace(panel, values=panel.values.filled())
    naive, point = baseline.choose(filled, pipeline.layout, windows.origins, truth, scaler.unit)
    counted = ~np.isnan(truth + point)
    if not counted.any():
        return naive, Comparison(math.nan, math.nan, math.nan, math.nan, naive.period, naive.name)
    errors = []
    for each in (mean, point):
        sizes = (np.abs(each - truth) / np.where(scaler.deviation > 0, scaler.deviation, 1))[
            counted
        ]
        errors += [float(np.square(sizes).mean()), float(sizes.mean())]
    losses = np.zeros(2)
    for decile, offset in zip(deciles, naive.offsets(deciles), strict=True):
        band = np.maximum(
            point + offset[:, None, None] * scaler.unit, np.minimum(scaler.floor, point)
        )
        for index, each in enumerate((found[decile].transpose(2, 0, 1), band)):
            losses[index] += pinball((truth - each) / scaler.unit, decile)[counted].mean()
    mse, mae, naive_mse, naive_mae = errors
    loss, naive_loss = (losses / len(deciles)).tolist()
    return naive, Comparison(
        mse, mae, naive_mse, naive_mae, naive.period, naive.name, loss, naive_loss
    )
