"""Turn a model's name into its run on one dataset, training only what is not on record."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from bench.paper.baselines import BASELINES
from carnet import CARNet
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import Benchmark
from carnet.paper.runs import Run, Trained, fit_carnet, settled
from carnet.paper.settings import Job, authors_job, horizons
from carnet.training.trainer import seeded, train
from carnet.training.windows import Windows

MODELS = ("CARNet", *BASELINES)

# How a baseline departs from CARNet's settings for the same dataset and horizon.
_SIZES: dict[str, dict[str, Any]] = {
    "DLinear": {"instance_norm": False},
    "CycleNet": {"d_model": 512},
    "TQNet": {"d_model": 512, "heads": 4, "max_epochs": 30, "patience": 5},
}
TQNET_BATCH = {"ETTh1": 256, "ETTh2": 256, "ETTm1": 256, "ETTm2": 256, "Weather": 64}
_DEEP_RATES = (1e-4, 3e-4, 1e-3)
_RATES = {"DLinear": (3e-4, 1e-3, 5e-3), "CycleNet": (3e-4, 1e-3, 5e-3)}


def stated_job(model: str, dataset: str, horizon: int) -> Job:
    """The model's published settings, and CARNet's wherever it has none."""
    job = replace(authors_job(dataset, horizon), model=model, **_SIZES.get(model, {}))
    if model == "TQNet" and dataset in TQNET_BATCH:
        return replace(job, dropout=0.5, learning_rate=1e-3, batch_size=TQNET_BATCH[dataset])
    return job


def build(job: Job) -> nn.Module:
    config = job.config()
    if job.model == "CARNet":
        return seeded(lambda: CARNet(config, job.backend), job.seed)
    return seeded(lambda: BASELINES[job.model](config), job.seed)


def fit(job: Job, training: Windows, validation: Windows) -> Trained:
    if job.model == "CARNet":
        return fit_carnet(job, training, validation)
    model = build(job).to(training.values.device)
    history = train(model, training, validation, job.plan())
    return Trained([model], [job.model], len(history), min(epoch.val_mse for epoch in history))


@dataclass(frozen=True)
class Lab:
    """`overrides` are settings that the user changed for every job."""

    data: Benchmark
    ledger: Ledger
    overrides: dict[str, Any] = field(default_factory=dict)

    def job(self, model: str, horizon: int) -> Job:
        """The model's usual job.

        Where no learning rate is published, validation at the shortest horizon picks one of three.
        """
        name = self.data.dataset.name
        job = self._untuned(model, horizon)
        if model == "CARNet" or (model == "TQNet" and name in TQNET_BATCH):
            return job
        shortest = self._untuned(model, horizons(name)[0])
        rates = _RATES.get(model, _DEEP_RATES)
        trials = [self._obtain(replace(shortest, learning_rate=rate)) for rate in rates]
        best = min(trials, key=lambda run: run.outcome.val_mse)
        return replace(job, learning_rate=best.job.learning_rate)

    def run(self, model: str, horizon: int, **changes: Any) -> Run:
        """The run of the usual job with `changes`."""
        usual = self.job(model, horizon)
        job = replace(usual, **changes)
        # The schedule ignores the limit on epochs, so a limit that is never met changes nothing.
        twin = self.ledger.find(replace(job, max_epochs=usual.max_epochs), self.data)
        if twin and twin.outcome.epochs <= min(job.max_epochs, usual.max_epochs - 1):
            return twin._replace(job=job)
        return self._obtain(job)

    def _untuned(self, model: str, horizon: int) -> Job:
        stated = stated_job(model, self.data.dataset.name, horizon)
        return settled(replace(stated, **self.overrides))

    def _obtain(self, job: Job) -> Run:
        (run,) = self.ledger.complete([job], self.data, fit)
        return run
