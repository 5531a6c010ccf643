"""What is measured on each task. Each study gives one row for each model that it tries."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from bench.suite.tasks import DECILES, Task
from carnet import Forecaster
from carnet.forecasting.members.networks import Seasonal
from carnet.forecasting.scoring.calibration import Calibration

Row = dict[str, Any]
_MANY = 20  # series, from which some are held out of the fit


def fitted(task: Task, rows: pd.DataFrame, seed: int, **options: Any) -> tuple[Forecaster, float]:
    """A forecaster with no setting but the horizon and the covariates, and its CPU seconds."""
    forecaster = Forecaster(
        task.horizon, known=task.known or None, past=task.past or None, seed=seed
    )
    started = time.process_time()
    return forecaster.fit(rows, **options), time.process_time() - started


def scored(model: str, task: Task, forecaster: Forecaster, fit_seconds: float = np.nan) -> Row:
    """Forecast from each cutoff, given all rows before it."""
    forecasts, seconds = [], []
    for cutoff in task.cutoffs:
        history = task.before(cutoff)
        future = task.after(cutoff)[["unique_id", "ds", *task.known]] if task.known else None
        started = time.process_time()
        answer = forecaster.predict(history, future=future, quantiles=DECILES)
        seconds.append(time.process_time() - started)
        answer = answer.sort_values(["unique_id", "ds"])
        forecasts.append(answer[[f"CARNet-q{decile}" for decile in DECILES]].to_numpy())
    scores = task.score(np.stack(forecasts))._asdict()
    times = {"fit_cpu_s": fit_seconds, "predict_cpu_s": statistics.median(seconds)}
    return {"task": task.name, "model": model, **scores, **times}


def ablations(task: Task, forecaster: Forecaster) -> Iterator[Row]:
    """The same fit with each member alone, with no training, and with no calibration."""
    state = forecaster.state_
    pipeline, roster = state.pipeline, state.roster
    members = {f"only {member.kind}": [member] for member in pipeline.members}
    members["equal weights"] = list(pipeline.members)
    with torch.random.fork_rng():
        members["untrained"] = [Seasonal(pipeline.members[0].sizes)]
    for name, chosen in members.items():
        other = pipeline.copy()
        other.adopt(chosen, [1 / len(chosen)] * len(chosen))
        yield scored(name, task, forecaster.adopt(replace(state, pipeline=other)))
    empty = Calibration.empty(len(pipeline.knots), len(roster.columns), roster.calibration.memory)
    uncalibrated = replace(state, roster=replace(roster, calibration=empty))
    yield scored("uncalibrated", task, forecaster.adopt(uncalibrated))
    forecaster.adopt(state)


def new_series(task: Task, forecaster: Forecaster, seed: int) -> Iterator[Row]:
    """Every fourth series, forecast by `forecaster` and by a model that never saw them."""
    if len(task.series) >= _MANY:
        new = task.only(task.series[::4])
        others = task.only(task.series.difference(new.series))
        yield scored("quarter, fitted", new, forecaster)
        yield scored("quarter, new", new, fitted(task, others.before(task.cutoffs[0]), seed)[0])


def warm_start(task: Task, seed: int) -> Iterator[Row]:
    """A fit that goes on from one which lacked the last tenth of the rows."""
    rows = task.before(task.cutoffs[0])
    lengths = rows.groupby("unique_id").y.transform("size")
    earlier, _ = fitted(task, rows[rows.groupby("unique_id").cumcount() < lengths / 1.1], seed)
    yield scored("warm start", task, *fitted(task, rows, seed, start_from=earlier))
