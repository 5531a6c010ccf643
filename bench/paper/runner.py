"""Turn a model's name into its run on one dataset, training only what is not on record."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from bench.paper.baselines import BASELINES
from carnet import CARNet
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import Benchmark
from carnet.paper.runs import RunRecord, TrainedModels, fit_carnet, resolved
from carnet.paper.settings import RunSettings, authors_settings, horizons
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


def stated_settings(model: str, dataset: str, horizon: int) -> RunSettings:
    """The model's published settings, and CARNet's wherever it has none."""
    settings = replace(authors_settings(dataset, horizon), model=model, **_SIZES.get(model, {}))
    if model == "TQNet" and dataset in TQNET_BATCH:
        return replace(settings, dropout=0.5, learning_rate=1e-3, batch_size=TQNET_BATCH[dataset])
    return settings


def build(settings: RunSettings) -> nn.Module:
    config = settings.config()
    if settings.model == "CARNet":
        return seeded(lambda: CARNet(config, settings.backend), settings.seed)
    return seeded(lambda: BASELINES[settings.model](config), settings.seed)


def fit(settings: RunSettings, training: Windows, validation: Windows) -> TrainedModels:
    if settings.model == "CARNet":
        return fit_carnet(settings, training, validation)
    model = build(settings).to(training.values.device)
    history = train(model, training, validation, settings.plan())
    return TrainedModels(
        [model], [settings.model], len(history), min(epoch.val_mse for epoch in history)
    )


@dataclass(frozen=True)
class StudyRunner:
    """`overrides` are settings that the user changed for every run."""

    data: Benchmark
    ledger: Ledger
    overrides: dict[str, Any] = field(default_factory=dict)

    def settings(self, model: str, horizon: int) -> RunSettings:
        """The model's usual settings.

        Where no learning rate is published, validation at the shortest horizon picks one of three.
        """
        name = self.data.dataset.name
        settings = self._untuned(model, horizon)
        if model == "CARNet" or (model == "TQNet" and name in TQNET_BATCH):
            return settings
        shortest = self._untuned(model, horizons(name)[0])
        rates = _RATES.get(model, _DEEP_RATES)
        trials = [self._obtain(replace(shortest, learning_rate=rate)) for rate in rates]
        best = min(trials, key=lambda run: run.measured.val_mse)
        return replace(settings, learning_rate=best.settings.learning_rate)

    def run(self, model: str, horizon: int, **changes: Any) -> RunRecord:
        """The run of the usual settings with `changes`."""
        usual = self.settings(model, horizon)
        settings = replace(usual, **changes)
        # The schedule ignores the limit on epochs, so a limit that is never met changes nothing.
        twin = self.ledger.find(replace(settings, max_epochs=usual.max_epochs), self.data)
        if twin and twin.measured.epochs <= min(settings.max_epochs, usual.max_epochs - 1):
            return twin._replace(settings=settings)
        return self._obtain(settings)

    def _untuned(self, model: str, horizon: int) -> RunSettings:
        stated = stated_settings(model, self.data.dataset.name, horizon)
        return resolved(replace(stated, **self.overrides))

    def _obtain(self, settings: RunSettings) -> RunRecord:
        (run,) = self.ledger.complete([settings], self.data, fit)
        return run
