"""Every model that a study can train, and the settings that each starts from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from bench.paper.baselines import DLinear, ResidualCycle, TQNet, cyclenet, itransformer, softs
from bench.paper.crossformer import Crossformer
from bench.paper.isolated import IsolatedCARNet
from bench.paper.scinet import SCINet
from bench.paper.tide import TiDE
from bench.paper.timexer import TimeXer
from carnet import CARNet, CARNetConfig
from carnet.model.config import VARIANTS
from carnet.paper.datasets import DATASETS, DatasetSpec
from carnet.paper.runs import TrainedModels, fit_carnet
from carnet.paper.settings import RunSettings, authors_settings
from carnet.training.trainer import seeded, train
from carnet.training.windows import Windows

BASELINES: dict[str, Callable[[CARNetConfig], nn.Module]] = {
    "DLinear": DLinear,
    "CycleNet": cyclenet,
    "TQNet": TQNet,
    "SOFTS": softs,
    "RCF+SOFTS": lambda config: ResidualCycle(softs(config)),
    "iTransformer": itransformer,
    "TimeXer": TimeXer,
    "Crossformer": Crossformer,
    "TiDE": TiDE,
    "SCINet": SCINet,
}
ABLATIONS = VARIANTS[1:]
MODELS = ("CARNet", *ABLATIONS, "isolated", *BASELINES)

TQNET_BATCH = {"ETTh1": 256, "ETTh2": 256, "ETTm1": 256, "ETTm2": 256, "Weather": 64}
ROWS_A_STEP = 2048  # on a file: windows × channels, so that a step costs about the same on any

_WITHOUT_INSTANCE_NORM = ("DLinear", "Crossformer", "SCINet")
# How a baseline departs from CARNet's settings for the same benchmark and horizon.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "CycleNet": {"d_model": 512},
    "TQNet": {"d_model": 512, "heads": 4, "max_epochs": 30, "patience": 5},
    "TimeXer": {"dropout": 0.1, "max_epochs": 10, "learning_rate": 1e-4},
    "Crossformer": {"d_model": 64, "d_ff": 128, "heads": 2, "layers": 3, "dropout": 0.2}
    | {"max_epochs": 10, "learning_rate": 5e-4},
    "TiDE": {"d_model": 256, "layers": 2, "dropout": 0.3, "max_epochs": 10},
    "SCINet": {"d_model": 32, "layers": 3, "dropout": 0.5, "max_epochs": 10},
}
_OWN_RATES = dict.fromkeys(("DLinear", "CycleNet", "SCINet"), (3e-4, 1e-3, 5e-3))


def stated_settings(model: str, dataset: DatasetSpec, horizon: int) -> RunSettings:
    """On a benchmark, the model's own settings and else CARNet's. On a file, the same for all."""
    if dataset.name in DATASETS:
        settings = replace(authors_settings(dataset.name, horizon), **_OWN_SETTINGS.get(model, {}))
    else:
        settings = _file_settings(dataset, horizon)
    if model == "TQNet" and dataset.name in TQNET_BATCH:
        batch = TQNET_BATCH[dataset.name]
        settings = replace(settings, dropout=0.5, learning_rate=1e-3, batch_size=batch)
    if model in _WITHOUT_INSTANCE_NORM:
        settings = replace(settings, instance_norm=False)
    if model in ABLATIONS:
        return replace(settings, variant=model)
    return replace(settings, model=model)


def _file_settings(dataset: DatasetSpec, horizon: int) -> RunSettings:
    """A width and a number of steps that one CPU core affords."""
    return RunSettings(
        dataset=dataset.name,
        horizon=horizon,
        channels=dataset.channels,
        cycle=dataset.day,
        d_model=64,
        d_core=32,
        d_ff=64,
        heads=4,
        layers=2,
        instance_norm=True,
        batch_size=min(max(ROWS_A_STEP // dataset.channels, 2), 32),
        learning_rate=3e-3,
        max_epochs=10,
        steps_per_epoch=100,
        patience=10,  # none stops early, so all take the same number of steps
    )


def learning_rates(model: str, dataset: DatasetSpec) -> tuple[float, ...]:
    """The rates for validation to choose among, or none where the rate is published."""
    if dataset.name not in DATASETS:
        return (1e-3, 3e-3, 1e-2, 3e-2)
    published = model not in BASELINES or "learning_rate" in _OWN_SETTINGS.get(model, {})
    if published or (model == "TQNet" and dataset.name in TQNET_BATCH):
        return ()
    return _OWN_RATES.get(model, (1e-4, 3e-4, 1e-3))


def build(settings: RunSettings) -> nn.Module:
    config = settings.config()
    if settings.model == "CARNet":
        return seeded(lambda: CARNet(config, settings.backend), settings.seed)
    kind = IsolatedCARNet if settings.model == "isolated" else BASELINES[settings.model]
    return seeded(lambda: kind(config), settings.seed)


def fit(settings: RunSettings, training: Windows, validation: Windows) -> TrainedModels:
    if settings.model == "CARNet":
        return fit_carnet(settings, training, validation)
    model = build(settings).to(training.values.device)
    history = train(model, training, validation, settings.plan())
    best = min(epoch.val_mse for epoch in history)
    return TrainedModels([model], [settings.model], len(history), best)
