"""Train the default's members by quantile loss, side by side on the same batches.

Most of a step's cost is its evidence, which they share. Each has its own optimiser and its own end.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.forecasting.members.networks import Training
from carnet.forecasting.members.quantiles import pinball
from carnet.forecasting.recipes.lessons import Example, Lessons, Schedule, Validation
from carnet.kernels.adam import Moments, adam
from carnet.model.precision import compute_dtype
from carnet.model.replay import Replayed
from carnet.training.checkpoint import Checkpoint
from carnet.training.flat import Flat
from carnet.training.parallel import Parallel
from carnet.training.trainer import Epoch, borrowed, generator_of

Progress = Callable[[str, int, int], None]
_DECAY = 0.1
_WARM_UP = 20  # steps


@dataclass(frozen=True)
class CheckedEpoch(Epoch):
    """Errors are in each series' usual change, and `val_mse` and `val_mae` are the median's."""

    val_loss: float  # by quantiles, like `train_loss`


class _Learner:
    """A member's weights in one buffer, with Adam's state, their running mean and their best."""

    def __init__(self, member: nn.Module, epochs: int, count: int) -> None:
        self.member, self.epochs, self.flat = member, epochs, Flat(member)
        weights = self.flat.weights
        step = torch.zeros((), dtype=torch.int64, device=weights.device)
        self.moments = Moments(weights * 0, weights * 0, step, weights.new_zeros(()))
        self.average, self.best = weights.clone(), weights.clone()
        self.rates, self.total = weights.new_zeros(count), weights.new_zeros(())
        self.history: list[CheckedEpoch] = []

    def state(self) -> dict[str, Tensor]:
        first, second, step, _ = self.moments
        tensors = {"weights": self.flat.weights, "average": self.average, "best": self.best}
        tensors |= {"first": first, "second": second, "step": step}
        return {f"{self.member.kind}.{name}": tensor for name, tensor in tensors.items()}

    def stopped(self, patience: float) -> bool:
        since_best = len(self.history) - best_epoch(self.history)
        return len(self.history) >= self.epochs or since_best >= patience

    def check(self, validation: Validation) -> tuple[float, float, float]:
        """Score the running mean, and keep it if it is the best so far."""
        latest = self.flat.weights.clone()
        self.flat.weights.copy_(self.average)
        scores = validation.scores(validation.forecast(self.member))
        self.flat.weights.copy_(latest)
        if all(scores[2] < earlier.val_loss for earlier in self.history):
            self.best.copy_(self.average)
        return scores


def best_epoch(history: Sequence[Any]) -> int:
    return min(history, key=lambda epoch: epoch.val_loss).epoch if history else 0


class _Step:
    """One step for each of `learners`. All that changes between calls is in device memory."""

    def __init__(
        self, lessons: Lessons, learners: list[_Learner], schedule: Schedule, parallel: Parallel
    ) -> None:
        self.lessons, self.learners, self.schedule = lessons, learners, schedule
        self.parallel, self.own = parallel, parallel.samples(schedule.samples)
        self.device = device = lessons.weights.device
        self.dtype = compute_dtype(schedule.precision, device)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self.cutoffs, self.steps = (each.to(device) for each in self._draw(0))
        self.replay = self._take if parallel.count > 1 else Replayed(self._take, device)

    def _draw(self, epoch: int) -> tuple[Tensor, Tensor]:
        cutoffs, steps = self.lessons.draw(self.schedule, self.schedule.count, epoch)
        return cutoffs[:, :, self.own], steps

    def run(self, epoch: int) -> None:
        for buffer, drawn in zip((self.cutoffs, self.steps), self._draw(epoch), strict=True):
            buffer.copy_(drawn)
        self.cursor.zero_()
        with borrowed(generator := generator_of(self.device)):
            generator.manual_seed(
                int(np.random.default_rng([self.schedule.seed, epoch]).integers(2**63))
            )
            members = nn.ModuleList(learner.member for learner in self.learners).train()
            for _ in range(self.schedule.count):
                self.replay()
            members.eval()

    @torch.no_grad()
    def _take(self) -> None:
        cutoffs, steps = (
            each.index_select(0, self.cursor)[0] for each in (self.cutoffs, self.steps)
        )
        example = self.lessons.example(cutoffs, steps) if cutoffs.numel() else None
        for learner in self.learners:
            flat, moments = learner.flat, learner.moments
            if example is None:  # there are more ranks than samples
                flat.gradient.zero_()
            else:
                learner.total += self._differentiate(learner, example)
            gradient = self.parallel.total(flat.gradient)
            gradient /= gradient.norm() + 1e-20  # no batch counts for more than another
            moments.step.add_(1)
            moments.rate.copy_(learner.rates.index_select(0, self.cursor)[0])
            flat.weights.mul_(1 - _DECAY * moments.rate)
            adam(flat.weights, gradient, moments, None, learner.average, 1 / self.schedule.count)
        self.cursor += 1

    def _differentiate(self, learner: _Learner, example: Example) -> Tensor:
        batch, evidence, truth, weight = example
        flat, knots = learner.flat, self.lessons.pipeline.probabilities
        with torch.enable_grad():
            quantiles = learner.member(batch, evidence, Training(self.dtype, self.own.start))
        error = truth - quantiles.maximum(batch.floor)
        # A quantile under the floor counts as on it, so that zero can be forecast outright.
        slope = -(error.sign() + (2 * knots - 1))
        under = (batch.floor - quantiles).sign().clamp(min=0)
        slope *= (1 - under * (0.98 - 0.2 * error.sign().clamp(min=0))) * weight
        found = torch.autograd.grad(
            quantiles, list(flat.parameters.values()), slope, materialize_grads=True
        )
        torch._foreach_copy_(list(flat.views(flat.gradient).values()), found)
        return (pinball(error, knots).mean(0) * weight).sum() / weight.sum().clamp(min=1e-9)


def train(
    members: Sequence[nn.Module],
    epochs: Sequence[int],
    lessons: Lessons,
    schedule: Schedule,
    parallel: Parallel,
    validation: Validation | None = None,
    checkpoint: Path | None = None,
    progress: Progress | None = None,
) -> list[list[CheckedEpoch]]:
    """Train each of `members` for up to its number of `epochs`, and give their histories.

    With `validation` the rate holds, and each ends with its best weights. Without, it falls to 0.
    """
    learners = [_Learner(m, most, schedule.count) for m, most in zip(members, epochs, strict=True)]
    parallel = replace(parallel, mode="batch") if parallel.count > 1 else parallel
    state = {name: tensor for each in learners for name, tensor in each.state().items()}
    patience, saved, step = schedule.patience if validation else math.inf, None, None
    try:
        if checkpoint:
            job = {f"{i}": tensor for i, tensor in enumerate(lessons.tracks.tensors())}
            job |= {"scored": lessons.weights, **state}
            saved = Checkpoint(checkpoint, (schedule, lessons.held, epochs), job, parallel)
            for learner, rows in zip(learners, saved.restore(state), strict=False):
                learner.history = [CheckedEpoch(*row) for row in rows]
        while active := [each for each in learners if not each.stopped(patience)]:
            epoch, started = len(active[0].history) + 1, time.perf_counter()
            if progress:
                progress(
                    "Training" if validation else "Learning the latest rows", epoch - 1, max(epochs)
                )
            if step is None or step.learners != active:
                step = _Step(lessons, active, schedule, parallel)
            for learner in active:
                taken = torch.arange(schedule.count) + (epoch - 1) * schedule.count
                left = 1 if validation else 1 - taken / (learner.epochs * schedule.count)
                learner.rates.copy_(schedule.rate * ((taken + 1) / _WARM_UP).clamp(max=1) * left)
                learner.total.zero_()
            step.run(epoch)
            for learner in active:
                loss = float(parallel.total(learner.total)) / schedule.count / parallel.count
                mse, mae, checked = learner.check(validation) if validation else (0.0, 0.0, 0.0)
                if not math.isfinite(loss + checked):
                    raise CarnetError(
                        f"The loss is not finite in epoch {epoch}, so training stopped. Lower the "
                        "learning rate, or look for extreme values in the data."
                    )
                seconds = time.perf_counter() - started
                learner.history.append(CheckedEpoch(epoch, loss, mse, mae, seconds, checked))
            if saved:
                saved.write(state, [[astuple(row) for row in each.history] for each in learners])
    finally:
        for learner in learners:
            learner.flat.release(learner.best if validation else learner.average)
    return [learner.history for learner in learners]
