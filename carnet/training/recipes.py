"""The benchmarks' recipes: the authors' one run, or several candidates averaged.

`auto` sees training and validation rows only, and has one rule for all data:

1. Settle the structure. Each other look-back on offer, and instance norm the other way round, is
   trained with the authors' recipe, and is taken if its validation MSE is `GAIN` lower.
2. Train that structure with each of `VARIATIONS`.
3. Drop those whose validation MSE is `TOLERANCE` above the best, and average the others' forecasts.
   Closer scores say little about which will do better later.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet
from carnet.training.plan import Plan
from carnet.training.scoring import Score, score
from carnet.training.trainer import Epoch, Run, finish, seeded
from carnet.training.windows import Windows

RECIPES = ("auto", "paper")
GAIN = 0.01
TOLERANCE = 0.05
DRIFT = 0.05
SIDE_BY_SIDE = 2**22  # activations of a step (rows × width × layers) up to which runs share a GPU


class Variation(NamedTuple):
    name: str
    loss: str
    average: bool  # averaged weights bear three times the learning rate


PAPER = Variation("mse", "mse", False)
VARIATIONS = (PAPER, Variation("l1-ema", "l1", True), Variation("frequency-ema", "frequency", True))

Trial = tuple[CARNetConfig, Variation]


@dataclass(frozen=True)
class Candidate:
    name: str
    history: list[Epoch]
    val_mse: float
    kept: bool
    weight: float | None = None  # in a forecaster's mean, if they are not all equal


@dataclass(frozen=True)
class Fitted:
    members: list[CARNet]  # to be averaged; each rank's own channels, where they are split
    candidates: list[Candidate]
    validation: Score  # of the average, on the windows that early stopping used


def drift(training: Windows, validation: Windows) -> float:
    """The share of variance that lies between eighths of the rows, as a mean over channels.

    A model without instance norm learns absolute levels. Where they drift it can win on
    validation by luck and fail after it, so it is tried only where they are steady.
    """
    rows = training.values[: int(validation.origins.max()) + validation.horizon]
    means = [part.mean(0) for part in rows.tensor_split(min(8, len(rows)))]
    between = sum((mean - rows.mean(0)) ** 2 for mean in means) / len(means)
    own = float((between / rows.var(0).clamp(min=1e-12)).mean())
    shares, channels = zip(*training.parallel.collect((own, rows.shape[1])), strict=True)
    return fmean(shares, channels)


class _Trials:
    """Trains each pair of structure and variation once."""

    def __init__(
        self, training: Windows, validation: Windows, plan: Plan, backend: str, folder: Path | None
    ) -> None:
        self.training, self.validation, self.plan = training, validation, plan
        self.backend, self.folder = backend, folder
        self.models: dict[Trial, CARNet] = {}
        self.histories: dict[Trial, list[Epoch]] = {}

    @staticmethod
    def name(trial: Trial) -> str:
        config, variation = trial
        return f"{variation.name}-{config.lookback}{'' if config.instance_norm else '-raw'}"

    def _start(self, trial: Trial) -> Run:
        config, variation = trial
        offset = VARIATIONS.index(variation)
        plan = self.plan
        if variation != PAPER:
            rate, seed = 3 * plan.learning_rate, (plan.seed + 1000 * offset) % 2**32
            plan = replace(plan, loss=variation.loss, average=True, learning_rate=rate, seed=seed)
        own = self.training.parallel.narrow(config)
        model = self.models[trial] = seeded(partial(CARNet, own, self.backend), plan.seed)
        path = self.folder / f"{self.name(trial)}.safetensors" if self.folder else None
        run = Run(model, self.training, self.validation, plan, None, path, self.name(trial))
        self.histories[trial] = run.history
        return run

    def errors(self, trials: list[Trial]) -> list[float]:
        """The best validation MSE of each."""
        new, config = [trial for trial in trials if trial not in self.models], trials[0][0]
        size = self.plan.batch_size * config.channels * config.d_model * config.layers
        for group in [new] if new and size <= SIDE_BY_SIDE else [[trial] for trial in new]:
            finish([self._start(trial) for trial in group])
        return [self.error(trial) for trial in trials]

    def error(self, trial: Trial) -> float:
        return min(epoch.val_mse for epoch in self.histories[trial])


def _settle(trials: _Trials, config: CARNetConfig, others: list[CARNetConfig]) -> CARNetConfig:
    base, *errors = trials.errors([(structure, PAPER) for structure in [config, *others]])
    settled = config
    for error, other in sorted(zip(errors, others, strict=True), key=lambda pair: -pair[0]):
        if error < (1 - GAIN) * base:
            if other.lookback != config.lookback:
                settled = replace(settled, lookback=other.lookback)
            else:
                settled = replace(settled, instance_norm=other.instance_norm)
    return settled


def fit(
    config: CARNetConfig,
    training: Windows,
    validation: Windows,
    plan: Plan,
    *,
    recipe: str = "paper",
    backend: str = "auto",
    lookbacks: Sequence[int] = (),
    checkpoint: Path | None = None,
) -> Fitted:
    """Train by `recipe`.

    `auto` may take a look-back from `lookbacks`, which the validation origins must allow.
    `checkpoint` is a folder that keeps each candidate's last epoch, and is resumed from.
    `config` has the whole job's channels, however the windows are split among ranks.
    """
    if recipe not in RECIPES:
        raise CarnetError(f"recipe must be one of {', '.join(RECIPES)}, not {recipe!r}.")
    variations: Sequence[Variation] = [PAPER]
    others: list[CARNetConfig] = []
    if recipe == "auto":
        variations = VARIATIONS
        if not config.instance_norm or drift(training, validation) < DRIFT:
            others.append(replace(config, instance_norm=not config.instance_norm))
        others += [replace(config, lookback=n) for n in lookbacks if n != config.lookback]

    trials = _Trials(training, validation, plan, backend, checkpoint)
    settled = _settle(trials, config, others) if others else config
    finalists = [(settled, variation) for variation in variations]
    limit = (1 + TOLERANCE) * min(trials.errors(finalists))
    kept = [trial for trial in finalists if trials.error(trial) <= limit]
    members = [trials.models[trial] for trial in kept]
    candidates = [
        Candidate(trials.name(trial), history, trials.error(trial), trial in kept)
        for trial, history in trials.histories.items()
    ]
    return Fitted(members, candidates, score(members, validation, precision=plan.precision))
