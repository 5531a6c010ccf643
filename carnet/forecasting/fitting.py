"""From a panel to a fitted state: first decide and refuse, which is quick, and then train."""

from pathlib import Path

import numpy as np
import torch

from carnet.data import Panel
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting import updating
from carnet.forecasting.cycle import panel_cycle
from carnet.forecasting.inputs.covariates import without_telltales
from carnet.forecasting.inputs.scaling import Scaler, spike_notes
from carnet.forecasting.recipes import auto, paper, sizing
from carnet.forecasting.recipes.job import Job
from carnet.forecasting.recipes.learning import Progress
from carnet.forecasting.scoring.calibration import Calibration
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import Roster, State, contents
from carnet.model.precision import autocast
from carnet.training.devices import check_unshared, pick_device

__all__ = ["Job", "fit", "prepare"]


def prepare(
    settings: Settings, panel: Panel, val_size: float | None = None, start_from: State | None = None
) -> Job:
    """Decide how to fit `panel`, afresh or from an earlier fit, and refuse what would fail."""
    settings.check()
    device, recipe = pick_device(settings.device), paper if settings.recipe == "paper" else auto
    targeted, notes = _find_targets(settings, panel), []
    held = sizing.held_rows(settings, panel.lengths, val_size)
    if settings.cycle and settings.cycle > len(panel):
        raise CarnetError(
            f"A cycle of {settings.cycle:,} steps is longer than the data's {len(panel):,} rows. "
            "Use a shorter cycle, or leave it out."
        )
    if start_from is not None and (why := _unlike(settings, panel, start_from)):
        notes.append(f"Trained afresh, since the model to start from {why}.")
        start_from = None
    if start_from is None:
        scaler = Scaler.measure(panel)
        clean = scaler.clean(panel)
        cycle = settings.cycle or panel_cycle(clean.before(clean.ends - held))
        pipeline = recipe.build(settings, without_telltales(clean, notes), cycle, held)
        columns = np.arange(len(targeted))
    else:
        pipeline = start_from.pipeline.copy()
        columns = start_from.roster_of(panel).columns
    scaler = recipe.measure(panel, pipeline.layout, held)
    clean = scaler.clean(panel)
    if not (np.isfinite(clean.values.data[:, 0]) & np.repeat(targeted, clean.lengths)).any():
        raise CarnetError("The series to forecast have no values. Give data that has some.")
    notes += [] if pipeline.plain else spike_notes(clean, len(clean))
    if not panel.aligned:
        first, last = panel.stamps(np.array([panel.ends.min(), panel.ends.max()]) - 1)
        notes.append(
            f"The series end from {first} to {last}. Each is forecast from its own last row."
        )

    memory = max(held / settings.horizon, 10)
    calibration = Calibration.empty(len(pipeline.knots), len(targeted), memory)
    roster = Roster(scaler, columns, targeted, panel.ends - held, panel.ends, calibration)
    parallel = recipe.share(settings, clean, pipeline, held, device)
    if parallel.count > 1:
        given = settings.as_dict() | {"device": device.type, "val_size": held}
        parallel.agree(data=contents(panel), **given, start=start_from is None)
        check_unshared(device)
    return Job(settings, clean, tuple(notes), pipeline, roster, held, start_from, device, parallel)


def fit(job: Job, checkpoint: Path | None = None, progress: Progress | None = None) -> State:
    """Train `job`, with its progress saved to and resumed from the folder `checkpoint`."""
    job.parallel.agree(use_of_a_checkpoint=checkpoint is None)
    job.pipeline.to(job.device)
    recipe = paper if job.pipeline.plain else auto
    with autocast(torch.float32, job.device):
        roster, baseline, validation, candidates = recipe.fit(job, checkpoint, progress)
    recent = updating.recent_rows(job.panel, job.layout)
    return State(job.pipeline, recent, roster, baseline, validation, candidates, job.parallel)


def _unlike(settings: Settings, panel: Panel, start: State) -> str | None:
    """Why `start`'s weights are of no use to this fit, if they are not."""
    if start.layout.horizon != settings.horizon:
        raise CarnetError(
            f"The model to start from has a horizon of {start.layout.horizon:,}, not "
            f"{settings.horizon:,}. Use the same horizon, or fit afresh."
        )
    if start.pipeline.plain != (settings.recipe == "paper"):
        return "is of another kind" + " (the paper's CARNet)" * start.pipeline.plain
    if start.pipeline.plain and panel.channels != start.recent.channels:
        return "knows its series by position, and these are others"
    for name in ("lookback", "cycle"):
        if getattr(settings, name) not in (None, getattr(start.layout, name)):
            return f"has another {name}"
    if (panel.known_columns, panel.past_columns) != (
        start.recent.known_columns,
        start.recent.past_columns,
    ):
        return "has other inputs"
    if (
        not start.pipeline.plain
        and 2 * start.layout.window <= auto.layout_for(settings, panel, start.layout.cycle).window
    ):
        return "was sized for a much shorter history"
    return None


def _find_targets(settings: Settings, panel: Panel) -> np.ndarray:
    names = settings.target_names()
    if names is None:
        return np.ones(len(panel.channels), bool)
    there, wanted = set(panel.channels), set(names)
    if (unknown := [name for name in names if name not in there]) or not names:
        fault = f"The data has no channel {listed(unknown)}" if names else "targets is empty"
        raise CarnetError(f"{fault}. Choose targets among {listed(panel.channels)}.")
    return np.array([name in wanted for name in panel.channels])
