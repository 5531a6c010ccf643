"""The default recipe. One rule serves all data:

1. Train each member on all but the held-out rows, until it stops improving on them.
2. Weigh the members, calibrate their quantiles and choose the baseline, on those rows.
3. Train on, briefly and at a falling rate, on all rows, and most on the latest.
4. If there were very few values, take back part of what was learned.

A warm start keeps an earlier fit's weights of members, renews its calibration and does only step 3.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from carnet.data import Panel
from carnet.forecasting import updating
from carnet.forecasting.cycle import begins_to_repeat
from carnet.forecasting.inputs.covariates import Coding, find_leads
from carnet.forecasting.inputs.layout import Layout, choose_layout
from carnet.forecasting.inputs.scaling import Scaler
from carnet.forecasting.inputs.wallclock import follows_wall_clock
from carnet.forecasting.members.networks import CURVES, Networked, Seasonal, Sizes, horizon_basis
from carnet.forecasting.memory import check_training
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.recipes import sizing
from carnet.forecasting.recipes.job import Job, Outcome
from carnet.forecasting.recipes.learning import CheckedEpoch, Progress, best_epoch, train
from carnet.forecasting.recipes.lessons import Lessons, Schedule, Validation
from carnet.forecasting.recipes.sampling import FEW, Sampler
from carnet.forecasting.settings import Settings
from carnet.training.parallel import Parallel
from carnet.training.recipes import Candidate
from carnet.training.trainer import seeded

_WIDTH = 32  # of the CARNet
_ENOUGH = 10_000  # cutoffs to train on, from which the CARNet may have half of the weight
_INFORMING = 0.3  # the most weight that series which only inform get, together, beside the targets


def layout_for(settings: Settings, panel: Panel, cycle: int) -> Layout:
    asked = settings.cycle is not None
    given = panel.clock, panel.lengths, settings.horizon, cycle, asked, settings.lookback
    layout = choose_layout(*given)
    unproven = sizing.unproven_share(layout, panel.lengths)
    if unproven and not asked and not begins_to_repeat(panel, layout.near[-1].steps):
        return choose_layout(*given, without=layout.near[-1])
    return replace(layout, unproven=unproven)


def build(settings: Settings, panel: Panel, cycle: int, held: int) -> Pipeline:
    """A pipeline for `panel` with untrained members."""
    layout, count = layout_for(settings, panel, cycle), len(panel.channels)
    layout = replace(layout, wall_clock=follows_wall_clock(panel, layout))
    fitted = panel.known.cut(None, panel.ends)  # the future rows must not shape the model
    known = Coding.measure(fitted, panel.known_columns, bend=True)
    past = Coding.measure(panel.past, panel.past_columns)
    if past.width:
        layout = replace(layout, leads=find_leads(panel.before(panel.ends - held), past, layout))
    pipeline = Pipeline(layout, known, past)
    sizes = Sizes.of(pipeline.examiner, known.width, past.width)
    config = sizing.choose_config(
        settings,
        _WIDTH,
        channels=count + 1 if count <= FEW else 1,
        lookback=sizing.trunk_rows(settings, layout, len(panel)),
        horizon=CURVES * horizon_basis(layout).shape[1],
        cycle=layout.near[-1].steps if layout.near and panel.aligned else 1,
    )
    samples = settings.batch_size or 1
    check_training(replace(config, channels=min(count, FEW)), samples, 0, torch.device("cpu"))
    members = seeded(
        lambda: nn.ModuleList(
            [Seasonal(sizes), Networked(sizes, config, layout, settings.backend)]
        ),
        settings.seed,
    )
    pipeline.adopt(list(members), [1.0, 0.0])
    return pipeline


def measure(panel: Panel, layout: Layout, held: int) -> Scaler:
    return Scaler.measure(panel, layout.shortest_season)


def share(
    settings: Settings, panel: Panel, pipeline: Pipeline, held: int, device: torch.device
) -> Parallel:
    """A step holds a few hundred windows however wide the data, so either mode splits those."""
    return Parallel.choose(settings.parallel, len(panel.channels), 2**31, settings.backend, device)


class _Course:
    """A job's data on its device, as lessons from some or all of its rows."""

    def __init__(self, job: Job, checkpoint: Path | None, progress: Progress | None) -> None:
        self.job, self.folder, self.progress = job, checkpoint, progress
        panel, roster = job.panel, job.roster
        columns = roster.columns if len(roster.columns) <= FEW else np.full_like(roster.columns, -1)
        self.tracks = job.pipeline.tracks(panel, roster.scaler, columns)
        moves = roster.scaler.deviation > 0
        self.scored = moves & roster.targeted
        self.values = int(np.isfinite(panel.values.data[self.scored.repeat(panel.lengths)]).sum())
        others = (moves & ~roster.targeted) * _INFORMING * self.scored.sum()
        self.weights = self.scored + np.minimum(
            others / max(np.count_nonzero(others), 1), _INFORMING
        )
        # A window needs some rows to read.
        least = np.minimum(job.layout.window // 4, panel.lengths // 5).clip(1)
        self.furthest = panel.lengths - least

    def lessons(self, held: int, recency: float) -> Lessons:
        """From cutoffs whose steps stop `held` rows before the end."""
        job = self.job
        sampler = Sampler(job.panel, job.layout, self.scored, held + 1, self.furthest, recency)
        return Lessons(job.pipeline, self.tracks, sampler, self._send(self.weights), held)

    def held_out(self) -> Lessons:
        job, held = self.job, self.job.held_rows
        reach = (min(job.layout.horizon, held) + 1) // 2, np.minimum(self.furthest, held)
        sampler = Sampler(job.panel, job.layout, self.scored, *reach, rehearse=False)
        return Lessons(job.pipeline, self.tracks, sampler, self._send(self.scored))

    def _send(self, weights: np.ndarray) -> Tensor:
        return torch.tensor(weights, dtype=torch.float32, device=self.job.device)

    def train(
        self, epochs: list[int], lessons: Lessons, schedule: Schedule, validation: Validation | None
    ) -> list[list[CheckedEpoch]]:
        members, parallel = self.job.pipeline.members, self.job.parallel
        if not lessons.sampler.choices.any():
            return [[] for _ in members]
        path = self.folder and self.folder / f"{'members' if validation else 'latest'}.safetensors"
        return train(members, epochs, lessons, schedule, parallel, validation, path, self.progress)


def fit(job: Job, checkpoint: Path | None, progress: Progress | None) -> Outcome:
    course, warm = _Course(job, checkpoint, progress), job.start is not None
    lessons = course.lessons(0, sizing.LAST_RECENCY)
    cutoffs, group = int(lessons.sampler.choices.sum()), lessons.sampler.group
    schedule = sizing.choose_schedule(job.settings, job.layout, cutoffs, group)
    outcome = _carry_on(course) if warm else _select(course, schedule)
    one_pass = cutoffs / (schedule.count * schedule.samples * group)
    bests = [best_epoch(each.history) for each in outcome.candidates]
    epochs = [sizing.last_epochs(best, one_pass, warm) for best in bests]
    course.train(epochs, lessons, replace(schedule, rate=schedule.rate * sizing.LAST_RATE), None)
    if not warm:
        for member in job.pipeline.members:
            member.shrink(sizing.learned_share(course.values))
    return outcome._replace(roster=replace(outcome.roster, trained=job.panel.ends))


def _select(course: _Course, schedule: Schedule) -> Outcome:
    job, pipeline, held_out = course.job, course.job.pipeline, course.held_out()
    members, weights = list(pipeline.members), list(pipeline.weights)
    histories: list[list[CheckedEpoch]] = [[] for _ in members]
    if held_out.sampler.choices.any():
        validation = Validation(held_out, schedule)
        lessons = course.lessons(job.held_rows, sizing.RECENCY)
        histories = course.train([schedule.epochs] * len(members), lessons, schedule, validation)
        share = _share([validation.forecast(each) for each in members], validation)
        # It has many more weights. On little data it may win here by luck, and then fail badly.
        cutoffs = lessons.sampler.choices.sum()
        share = round(float(min(share, cutoffs / (cutoffs + _ENOUGH))), 2)
        weights = [round(1 - share, 2), share]
    pipeline.adopt(members, weights)
    candidates = [
        Candidate(
            member.kind,
            [*history],
            min((e.val_mse for e in history), default=0.0),
            weight > 0,
            weight,
        )
        for member, history, weight in zip(members, histories, weights, strict=True)
    ]
    roster = job.roster
    windows, worth = updating.held_out(pipeline, job.panel, roster, job.held_rows, job.parallel)
    truth = windows.truth(job.panel, roster, roster.trained)
    calibration = replace(roster.calibration, prior=sizing.prior_stretch(course.values))
    roster = replace(roster, calibration=windows.renew(calibration, pipeline, truth, worth))
    return Outcome(roster, *updating.compare(pipeline, job.panel, roster, windows), candidates)


def _share(forecasts: list[Tensor], validation: Validation) -> float:
    """The second member's share: the mean of all shares, each trusted by its mixture's loss.

    Losses within a per cent or so say little about which will do better later.
    """
    shares = np.linspace(0, 1, 11)
    losses = np.array(
        [validation.scores(forecasts[0].lerp(forecasts[1], each))[2] for each in shares]
    )
    trust = np.exp(-(losses / (losses.min() + 1e-30) - 1).clip(0) / 0.008)
    return float(shares @ trust / trust.sum())


def _carry_on(course: _Course) -> Outcome:
    """What the earlier fit found, with its calibration renewed on the rows that are new to it."""
    job = course.job
    assert job.start is not None
    start = replace(job.start, pipeline=job.pipeline, parallel=job.parallel)
    calibration = updating.update(start, job.panel).roster.calibration
    prior = min(calibration.prior, sizing.prior_stretch(course.values))
    roster = replace(job.roster, calibration=replace(calibration, prior=prior))
    return Outcome(roster, start.baseline, start.validation, start.candidates)
