"""Training with early stopping, of one model or of several side by side."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.training.checkpoint import Checkpoint
from carnet.training.plan import Plan
from carnet.training.scoring import Scorer, lookback_of
from carnet.training.step import Step
from carnet.training.windows import Windows

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Epoch:
    epoch: int
    train_loss: float
    val_mse: float
    val_mae: float
    seconds: float


def seeded(build: Callable[[], M], seed: int) -> M:
    """Build a module on the CPU from `seed`, leaving the global random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return build()


class Run:
    """One model's training, an epoch at a time: `begin`, `step` for each batch, `end`."""

    def __init__(
        self,
        model: nn.Module,
        training: Windows,
        validation: Windows,
        plan: Plan,
        lookback: int | None = None,
        checkpoint: Path | None = None,
        name: str = "training",
    ) -> None:
        self.plan, self.validation, self.name = plan, validation, name
        self.lookback, device = lookback_of(model, training, lookback), training.values.device
        training = training.at(training.origins[training.origins >= self.lookback])
        if not len(training) or not len(validation):
            raise CarnetError(
                f"A look-back of {self.lookback} and a horizon of {training.horizon} leave no "
                "window to train or validate on. Use shorter ones, or give more history."
            )
        training.check(self.lookback)
        self.step = Step(model.to(device), training, plan, self.lookback)
        self.best = self.step.flat.weights.clone()
        self.history: list[Epoch] = []
        self.scorer: Scorer | None = None
        self.checkpoint, parallel = None, training.parallel
        if checkpoint:
            config = getattr(model, "config", None)
            if isinstance(config, CARNetConfig) and parallel.by_channel:
                config = replace(config, channels=parallel.channels)
            job = {key: getattr(training, key) for key in ("values", "truth", "phase", "origins")}
            job |= {"validation": validation.origins, **self._by_parameter(best=self.best)}
            self.checkpoint = Checkpoint(checkpoint, (plan.described(), config), job, parallel)
            self.history = [Epoch(*row) for row in self.checkpoint.restore(self._state())]
        own_stream = device.type == "cuda" and parallel.count == 1
        self.stream = torch.cuda.Stream(device) if own_stream else None

    def _by_parameter(self, **buffers: Tensor | None) -> dict[str, Tensor]:
        return {
            f"{kind}/{name}": view
            for kind, buffer in buffers.items()
            if buffer is not None
            for name, view in self.step.flat.views(buffer).items()
        }

    def _state(self) -> dict[str, Tensor]:
        step = self.step
        state = self._by_parameter(weights=step.flat.weights, best=self.best, average=step.average)
        state |= self._by_parameter(first=step.moments.first, second=step.moments.second)
        state |= {f"buffer.{name}": buffer for name, buffer in step.model.named_buffers()}
        return state | {"counters": step.counters}

    @property
    def done(self) -> bool:
        if not self.history:
            return False
        since_best = len(self.history) - min(self.history, key=lambda e: e.val_mse).epoch
        return len(self.history) >= self.plan.epochs or since_best >= self.plan.patience

    def begin(self) -> None:
        """Shuffle and seed from (seed, epoch) alone, so that a resumed run is the unbroken one."""
        epoch, self._started = len(self.history) + 1, time.perf_counter()
        random = np.random.default_rng([self.plan.seed, epoch])
        order = torch.from_numpy(random.permutation(len(self.step.windows)))
        self.step.begin(order, self.plan.rate(epoch))
        if not self.step.fused:
            generator_of(self.step.device).manual_seed(int(random.integers(2**63)))
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.step.device))

    def advance(self) -> None:
        if self.stream is None:
            return self.step()
        with torch.cuda.stream(self.stream):
            return self.step()

    def end(self) -> None:
        if self.stream:
            self.stream.synchronize()
        step, weights, epoch = self.step, self.step.flat.weights, len(self.history) + 1
        loss, latest = step.mean_loss(), weights.clone()
        if step.average is not None:
            weights.copy_(step.average)
        self.scorer = self.scorer or Scorer(  # by now the steps hold the memory that they need
            [step.model], self.validation, lookback=self.lookback, precision=self.plan.precision
        )
        errors = self.scorer()
        if not math.isfinite(loss + errors.mse):
            raise CarnetError(
                f"The loss is not finite in epoch {epoch}, so training stopped. Look for infinite "
                "or extreme values in the data, or lower the learning rate."
            )
        if all(errors.mse < earlier.val_mse for earlier in self.history):
            self.best.copy_(weights)
        weights.copy_(latest)
        self.history.append(Epoch(epoch, loss, *errors, time.perf_counter() - self._started))
        if self.checkpoint:
            self.checkpoint.write(self._state(), [astuple(row) for row in self.history])


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if cuda else torch.default_generator


@contextmanager
def borrowed(generator: torch.Generator) -> Iterator[None]:
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)


def _side_by_side(runs: Sequence[Run], progress: Progress) -> None:
    bars = {run: progress.add_task(run.name, total=run.step.count) for run in runs}
    while active := [run for run in runs if not run.done]:
        for run in active:
            run.begin()
            label = f"{run.name}, epoch {len(run.history) + 1} of at most {run.plan.epochs}"
            progress.reset(bars[run], description=label)
        for index in range(max(run.step.count for run in active)):
            for run in active:
                if index < run.step.count:
                    run.advance()
                    if index % 8 == 0:
                        progress.update(bars[run], completed=index)
        for run in active:
            run.end()


def finish(runs: Sequence[Run]) -> None:
    """Train `runs` to their ends, and leave each model with its best weights.

    On a GPU, fused runs take turns to queue a step on their own streams, so small ones overlap.
    Each ends with the weights that it would have had alone.
    """
    console = Console(stderr=True)
    shown = console.is_terminal and all(run.step.parallel.leads for run in runs)
    together = all(run.stream and run.step.fused for run in runs)
    try:
        for group in [runs] if together else [[run] for run in runs]:
            bars = Progress(console=console, transient=True, disable=not shown)
            with bars, borrowed(generator_of(group[0].step.device)):
                _side_by_side(group, bars)
    finally:
        for run in runs:
            if run.stream:  # after an interruption, queued steps still write to the run's buffers
                run.stream.synchronize()
            run.scorer = None
            run.step.close(run.best)
            run.step.model.eval()


def train(
    model: nn.Module,
    training: Windows,
    validation: Windows,
    plan: Plan,
    *,
    lookback: int | None = None,
    checkpoint: Path | None = None,
) -> list[Epoch]:
    """Train any module with CARNet's signature, on the windows' device, and keep its best epoch.

    Without `lookback`, it is the model's `config.lookback` or else the windows'. With `checkpoint`,
    a file, the run is saved after every epoch and goes on from there if it was interrupted.
    """
    run = Run(model, training, validation, plan, lookback, checkpoint)
    finish([run])
    return run.history
