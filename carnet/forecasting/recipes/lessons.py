"""Windows with their truth, to train the default's members on and to validate them by."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import Batch, Cutoffs, Seen, Tracks, gather, read
from carnet.forecasting.members.evidence import Evidence
from carnet.forecasting.members.quantiles import pinball
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.recipes.sampling import Sampler, draw_steps


@dataclass(frozen=True)
class Schedule:
    epochs: int
    patience: int
    count: int  # steps in an epoch
    samples: int  # in a step, each of a group of series
    steps: int  # of the horizon, for each window
    checks: int  # batches to validate on
    rate: float
    seed: int
    precision: str


class Example(NamedTuple):
    batch: Batch
    evidence: Evidence
    truth: Tensor  # [S, N]
    weight: Tensor  # [S, N]


@dataclass(frozen=True)
class Lessons:
    """Examples from `tracks`, whose truth stops `held` rows before each series' end."""

    pipeline: Pipeline
    tracks: Tracks
    sampler: Sampler
    weights: Tensor  # [S], of each series' errors
    held: int = 0

    @torch.no_grad()
    def example(self, drawn: Tensor, steps: Tensor) -> Example:
        cutoffs = Cutoffs(*drawn[:-2])
        batch = _moved(
            gather(self.tracks, self.pipeline.layout, cutoffs, steps), *drawn[-2:].flatten(1)
        )
        series, origin = cutoffs.series.flatten(), cutoffs.origin.flatten()
        ahead = self.tracks.values.end[series] - self.held - origin
        truth, seen = read(
            self.tracks.values, series, origin, steps, torch.stack([0 * ahead, ahead])
        )
        weight = seen * (self.weights[series] * batch.window.seen.amax(0))
        return Example(batch, self.pipeline.examiner(batch), truth, weight)

    def draw(self, schedule: Schedule, count: int, *key: int) -> tuple[Tensor, Tensor]:
        """The cutoffs and steps of `count` batches, on the host, from the seed and `key` alone."""
        random = np.random.default_rng([schedule.seed, self.held, *key])
        cutoffs = self.sampler.cutoffs(random, count, schedule.samples)
        steps = draw_steps(random, count, schedule.steps, self.pipeline.layout.horizon)
        return torch.from_numpy(cutoffs), torch.from_numpy(steps)


def _moved(batch: Batch, age: Tensor, level: Tensor) -> Batch:
    """`batch` with the rows older than `age` at `level` per cent of their own.

    Most data has too few changes of level to teach a network that they last.
    """
    values, seen = batch.window
    ages = torch.arange(len(values), 0, -1, device=values.device).float()[:, None]
    change = (ages - age.float()).clamp(0, 1) * seen * (level.float() / 100 - 1)
    bottom = batch.zero.clamp(min=-20).minimum(values.amin(0))
    return batch._replace(window=Seen(values + change * (values - bottom), seen))


class Validation:
    """A fixed sample of held-out windows, whose evidence is found once."""

    def __init__(self, lessons: Lessons, schedule: Schedule) -> None:
        device, self.knots = lessons.weights.device, lessons.pipeline.probabilities
        drawn = (each.to(device) for each in lessons.draw(schedule, schedule.checks, 0, 0))
        self.examples = [lessons.example(c, s) for c, s in zip(*drawn, strict=True)]
        self.truth = torch.cat([each.truth for each in self.examples], 1)
        self.floor = torch.cat([each.batch.floor for each in self.examples])
        weight = torch.cat([each.weight for each in self.examples], 1)
        self.weight = weight / weight.sum().clamp(min=1e-9)

    @torch.no_grad()
    def forecast(self, member: nn.Module) -> Tensor:
        return torch.cat([member(each.batch, each.evidence) for each in self.examples], 2)

    def scores(self, quantiles: Tensor) -> tuple[float, float, float]:
        """The median's squared and absolute errors, and the quantile loss."""
        errors = self.truth - quantiles.maximum(self.floor)
        median, losses = errors[len(errors) // 2], pinball(errors, self.knots).mean(0)
        mse, mae, loss = (
            float((each * self.weight).sum()) for each in (median**2, median.abs(), losses)
        )
        return mse, mae, loss
