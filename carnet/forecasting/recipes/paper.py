"""`recipe="paper"`: one CARNet, trained as its authors do, with bands from its held-out errors."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from carnet.data import Panel, forward_fill
from carnet.errors import CarnetError
from carnet.forecasting import updating
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.inputs.scaling import Scaler, standardise
from carnet.forecasting.members.plain import LEVELS, Plain
from carnet.forecasting.memory import check_training
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.recipes import sizing
from carnet.forecasting.recipes.job import Job, Outcome
from carnet.forecasting.recipes.learning import Progress
from carnet.forecasting.scoring.calibration import error_widths
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import check_plain
from carnet.model.module import CARNet
from carnet.training.parallel import Parallel
from carnet.training.plan import Plan
from carnet.training.recipes import Candidate
from carnet.training.trainer import seeded, train
from carnet.training.windows import Windows


def plain_pipeline(networks: list[CARNet]) -> Pipeline:
    config, lookback = networks[0].config, max(each.config.lookback for each in networks)
    # The rows before the look-back fill a gap at its start.
    layout = Layout(config.horizon, lookback, 2 * lookback, config.cycle)
    pipeline = Pipeline(layout, Coding.none(), Coding.none(), plain=True)
    pipeline.adopt([Plain(networks)], [1.0])
    return pipeline


def build(settings: Settings, panel: Panel, cycle: int, held: int) -> Pipeline:
    check_plain(panel, np.zeros(0, bool))
    if panel.known_columns or panel.past_columns:
        raise CarnetError(
            'recipe="paper" takes no known, past or holidays. Leave them out, or use "auto".'
        )
    rows, channels = len(panel) - held, len(panel.channels)
    lookback = sizing.paper_lookback(settings, rows, cycle)
    width = sizing.paper_width(channels, rows - lookback - settings.horizon + 1)
    shape = {
        "channels": channels,
        "lookback": lookback,
        "horizon": settings.horizon,
        "cycle": cycle,
    }
    config = sizing.choose_config(settings, width, **shape)
    check_training(config, 0, 0, torch.device("cpu"))  # before its weights are made
    return plain_pipeline([seeded(partial(CARNet, config, settings.backend), settings.seed)])


def measure(panel: Panel, layout: Layout, held: int) -> Scaler:
    """In deviations of the training rows, or of all rows for a series that was idle in those."""
    whole, early = Scaler.measure(panel), Scaler.measure(panel.before(panel.ends - held))
    moved = early.deviation > 0
    mean, deviation = (
        np.where(moved, getattr(early, n), getattr(whole, n)) for n in ("mean", "deviation")
    )
    unit = np.where(deviation > 0, deviation, 1)
    return replace(
        whole,
        mean=mean,
        deviation=deviation,
        unit=unit,
        steady=deviation == 0,
        markers=early.markers,
    )


def _plan(settings: Settings, panel: Panel, pipeline: Pipeline, held: int) -> Plan:
    windows = len(panel) - held - pipeline.layout.lookback - settings.horizon + 1
    return sizing.paper_plan(settings, pipeline.members[0].configs[0], max(windows, 1))


def share(
    settings: Settings, panel: Panel, pipeline: Pipeline, held: int, device: torch.device
) -> Parallel:
    config, size = pipeline.members[0].configs[0], _plan(settings, panel, pipeline, held).batch_size
    parallel = Parallel.choose(settings.parallel, config.channels, size, settings.backend, device)
    check_training(
        parallel.narrow(config), len(range(size)[parallel.samples(size)]), len(panel), device
    )
    return parallel


def fit(job: Job, checkpoint: Path | None, progress: Progress | None) -> Outcome:
    """The trainer draws its own progress."""
    pipeline, parallel, roster = job.pipeline, job.parallel, job.roster
    member, plan = pipeline.members[0], _plan(job.settings, job.panel, pipeline, job.held_rows)
    name = f"mse-{job.layout.lookback}"
    training, validation = _windows(job)
    candidates = []
    for index, whole in enumerate(member.networks):
        own = parallel.shard(whole)
        path = checkpoint and checkpoint / f"{name}{f'-{index}' * bool(index)}.safetensors"
        history = train(own, training, validation, plan, checkpoint=path)
        whole.load_state_dict(parallel.unshard(own).state_dict())
        error = min(epoch.val_mse for epoch in history)
        candidates.append(Candidate(name, history, error, True, 1 / len(member.networks)))

    member.widths.zero_()
    windows, worth = updating.held_out(pipeline, job.panel, roster, job.held_rows, parallel)
    truth, bands = windows.truth(job.panel, roster, roster.trained), len(LEVELS)
    point = windows.quantiles[bands]
    widths = torch.from_numpy(error_widths((truth - point.maximum(windows.floor)).numpy(), LEVELS))
    member.widths.copy_(widths)
    offsets = torch.cat([-widths.flip(0), 0 * widths[:1], widths]).nan_to_num(0.0)
    windows = windows._replace(quantiles=point + offsets[:, :, None])
    roster = replace(roster, calibration=windows.renew(roster.calibration, pipeline, truth, worth))
    return Outcome(roster, *updating.compare(pipeline, job.panel, roster, windows), candidates)


def _windows(job: Job) -> tuple[Windows, Windows]:
    """This rank's series, with the windows that hold some truth: to train, and to validate."""
    panel, scaler, horizon = job.panel, job.roster.scaler, job.layout.horizon
    values = standardise(panel.dense(), scaler.mean, scaler.unit).astype(np.float32, order="C")
    truth = np.where(job.roster.targeted, values, np.nan)
    seen = np.r_[0, np.isfinite(truth).any(1).cumsum()]

    def send(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(job.device)

    columns = job.parallel.columns
    inputs = send(np.nan_to_num(forward_fill(values[:, columns])))
    own = send(truth[:, columns]) if np.isnan(truth).any() else inputs
    phase = send(panel.positions(np.arange(panel.first.min(), panel.ends[0])))
    cut, parts = len(panel) - job.held_rows, []
    spans = {
        "left for training": (job.layout.lookback, cut),
        "held out for validation": (cut, len(panel)),
    }
    for part, (first, end) in spans.items():
        origins = np.arange(first, end - horizon + 1)
        if not len(origins := origins[seen[origins + horizon] > seen[origins]]):
            raise CarnetError(
                f"The channels to forecast have no values in the rows {part}. "
                "Remove empty rows from the start and end of the data, or change val_size."
            )
        parts.append(Windows(inputs, own, phase, send(origins), horizon, job.parallel))
    return parts[0], parts[1]
