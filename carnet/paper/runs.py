"""Train one run under the benchmark protocol, and score it on the test split."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import nn

from carnet.model.precision import compute_dtype
from carnet.paper.protocol import Benchmark, Splits
from carnet.paper.settings import RunSettings
from carnet.training import recipes
from carnet.training.devices import hardware, pick_device
from carnet.training.scoring import score
from carnet.training.windows import Windows


class TrainedModels(NamedTuple):
    """Models whose mean is the forecast, their names, and the epochs of the longest training."""

    members: Sequence[nn.Module]
    names: Sequence[str]
    epochs: int
    val_mse: float


FitFunction = Callable[[RunSettings, Windows, Windows], TrainedModels]


@dataclass(frozen=True)
class Measurements:
    """What a run measured, and on what. `seconds` covers training and scoring."""

    mse: float
    mae: float
    val_mse: float
    epochs: int
    seconds: float
    parameters: int
    members: str
    hardware: str
    threads: int
    torch_version: str


class RunRecord(NamedTuple):
    settings: RunSettings
    data_sha256: str
    measured: Measurements

    def row(self) -> dict[str, Any]:
        return identity(self.settings, self.data_sha256) | asdict(self.measured)


def identity(settings: RunSettings, data_sha256: str) -> dict[str, Any]:
    """All that must agree before one run may stand in for another."""
    return asdict(settings) | {"data_sha256": data_sha256, "carnet_version": version("carnet")}


def resolved(settings: RunSettings) -> RunSettings:
    """`settings`, checked, with the backend, precision and device as they resolve here."""
    settings.config()
    device = pick_device(settings.device)
    low = compute_dtype(settings.plan().precision, device) == torch.bfloat16
    backend = "fused" if settings.backend == "auto" else settings.backend
    return replace(
        settings, backend=backend, precision="bf16" if low else "fp32", device=str(device)
    )


def splits_for(settings: RunSettings, data: Benchmark) -> Splits:
    return data.splits(settings.lookback, settings.horizon, pick_device(settings.device))


def fit_carnet(settings: RunSettings, training: Windows, validation: Windows) -> TrainedModels:
    fitted = recipes.fit(
        settings.config(),
        training,
        validation,
        settings.plan(),
        recipe=settings.recipe,
        backend=settings.backend,
        lookbacks=(settings.other_lookback,) if settings.other_lookback else (),
    )
    return TrainedModels(
        fitted.members,
        [candidate.name for candidate in fitted.candidates if candidate.kept],
        max(len(candidate.history) for candidate in fitted.candidates),
        fitted.validation.mse,
    )


def execute(settings: RunSettings, data: Benchmark, fit: FitFunction = fit_carnet) -> RunRecord:
    """Train and score. `fit` is never handed a test row."""
    settings = resolved(settings)
    training, validation, test = splits_for(settings, data)
    start = time.perf_counter()
    trained = fit(settings, training, validation)
    tested = score(trained.members, test)
    measured = Measurements(
        mse=tested.mse,
        mae=tested.mae,
        val_mse=trained.val_mse,
        epochs=trained.epochs,
        seconds=round(time.perf_counter() - start, 2),
        parameters=sum(p.numel() for member in trained.members for p in member.parameters()),
        members="; ".join(trained.names),
        hardware=hardware(test.values.device),
        threads=torch.get_num_threads(),
        torch_version=str(torch.__version__),
    )
    return RunRecord(settings, data.sha256, measured)
