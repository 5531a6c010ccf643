"""From a panel to a fitted state: first decide and refuse, which is quick, and then train."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from carnet.data import Panel, find_markers, mask_markers
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting import sizing
from carnet.forecasting.cycle import find_cycle
from carnet.forecasting.intervals import Sampling, check_support
from carnet.forecasting.memory import check_training, check_windows
from carnet.forecasting.naive import naive_periods
from carnet.forecasting.replay import History
from carnet.forecasting.scaling import Scaler
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import Model, State
from carnet.model.config import CARNetConfig
from carnet.training import recipes
from carnet.training.devices import check_unshared, pick_device
from carnet.training.parallel import Parallel
from carnet.training.plan import Plan


@dataclass(frozen=True)
class Job:
    """A fit that is decided in full and not yet trained."""

    settings: Settings
    panel: Panel  # with its markers masked
    markers: np.ndarray
    scaler: Scaler
    targets: np.ndarray
    training_rows: int  # the rest are held out for validation and calibration
    lookbacks: list[int]
    config: CARNetConfig
    plan: Plan
    sampling: Sampling
    device: torch.device
    parallel: Parallel

    def calibration_origins(self) -> np.ndarray:
        return self.sampling.origins(self.training_rows, len(self.panel) - self.config.horizon)


def prepare(
    settings: Settings, panel: Panel, val_size: float | None = None, levels: Iterable[float] = ()
) -> Job:
    """Decide how to fit `panel`, and refuse now what would fail later, such as `levels`."""
    settings.check()
    device = pick_device(settings.device)
    rows, channels = panel.values.shape
    targets = _find_targets(settings, panel)
    held = sizing.validation_rows(settings, rows, val_size)
    training_rows = rows - held

    markers = find_markers(panel.values[:training_rows])
    panel = masked(panel, markers)
    calendar = panel.clock.cycles() if panel.clock else []
    cycle = settings.cycle or find_cycle(panel.values[:training_rows], calendar)
    lookbacks = sizing.choose_lookbacks(settings, training_rows, cycle)
    windows = training_rows - lookbacks[0] - settings.horizon + 1
    config = sizing.choose_config(settings, channels, lookbacks[0], cycle, windows)
    plan = sizing.choose_plan(settings, config, windows)
    parallel = Parallel.choose(
        settings.parallel, channels, plan.batch_size, settings.backend, device
    )
    if parallel.count > 1:
        given = settings.as_dict() | {"device": device.type, "targets": targets}
        parallel.agree(data=contents(panel), **given, val_size=held, sizes=(config, plan))
        check_unshared(device)
    samples = range(plan.batch_size)[parallel.samples(plan.batch_size)]
    check_training(parallel.narrow(config), len(samples), rows, device)

    own = Scaler.fit(panel.values[:, parallel.columns], training_rows)
    scaler = Scaler(*map(parallel.whole_array, vars(own).values()))
    sampling = Sampling.plan(held - config.horizon + 1, config.horizon, len(targets), config.cycle)
    job = Job(
        settings,
        panel,
        markers,
        scaler,
        targets,
        training_rows,
        lookbacks,
        config,
        plan,
        sampling,
        device,
        parallel,
    )
    sampled = len(job.calibration_origins())
    check_windows(sampled, config.horizon, min(len(targets), parallel.widest(channels)))
    check_support(levels, min(sampled, sampling.size))
    return job


def fit(job: Job, checkpoint: Path | None = None) -> State:
    """Train `job`, then score and calibrate it on the held-out rows."""
    panel, settings, parallel = job.panel, job.settings, job.parallel
    parallel.agree(use_of_a_checkpoint=checkpoint is None)
    history = History.of(panel, job.scaler, job.targets, job.config.horizon, job.device, parallel)
    training = history.scorable(job.lookbacks[0], job.training_rows)
    validation = history.scorable(job.training_rows, len(panel))
    if not len(training) or not len(validation):
        part = "held out for validation" if len(training) else "left for training"
        raise CarnetError(
            f"The channels to forecast have no values in the rows {part}. "
            "Remove empty rows from the start and end of the data, or change val_size."
        )
    fitted = recipes.fit(
        job.config,
        history.at(training),
        history.at(validation),
        job.plan,
        recipe=settings.recipe,
        backend=settings.backend,
        full_effort=settings.full_effort,
        lookbacks=job.lookbacks[1:],
        vary_norm=settings.instance_norm is None,
        checkpoint=checkpoint,
    )
    members = [parallel.unshard(member) for member in fitted.members]
    model = Model(members, job.scaler, job.markers, job.targets, parallel)

    origins = job.calibration_origins()
    forecast = history.forecast(model, origins)
    periods = naive_periods(model.cycle, job.training_rows)
    comparisons = [history.compare(model, origins, forecast, period) for period in periods]
    errors = history.errors(model, origins, forecast)
    skipped = len(panel) - model.lookbacks[-1]
    return State(
        model=model,
        recent=replace(
            panel,
            values=panel.values[skipped:].copy(),
            first=panel.first + skipped,
            notes=(),
            given=None,
        ),
        filled=parallel.whole_array(history.filled[skipped:].copy()),
        held_out=panel.first + job.training_rows,
        sampling=job.sampling,
        calibration=history.calibration(errors[-job.sampling.size :]),
        validation=min(comparisons, key=lambda comparison: comparison.naive_mse),
        candidates=fitted.candidates,
    )


def contents(panel: Panel) -> tuple[object, ...]:
    """What must be the same on every rank."""
    return panel.values, panel.channels, panel.positions()


def masked(panel: Panel, markers: np.ndarray) -> Panel:
    """`panel` with NaN for its `markers`, and a note on each that occurs."""
    values, notes = mask_markers(panel.values, markers, panel.channels)
    return replace(panel, values=values, notes=(*panel.notes, *notes))


def _find_targets(settings: Settings, panel: Panel) -> np.ndarray:
    names = settings.target_names()
    if names is None:
        return np.arange(len(panel.channels))
    where = {name: position for position, name in enumerate(panel.channels)}
    if (unknown := [name for name in names if name not in where]) or not names:
        fault = f"The data has no channel {listed(unknown)}" if names else "targets is empty"
        raise CarnetError(f"{fault}. Choose targets among {listed(panel.channels)}.")
    return np.array([where[name] for name in names])
