"""Train one job under the benchmark protocol, and score it on the test split."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import nn

from carnet.model.precision import compute_dtype
from carnet.paper.protocol import Benchmark, Splits
from carnet.paper.settings import Job
from carnet.training import recipes
from carnet.training.devices import hardware, pick_device
from carnet.training.scoring import score
from carnet.training.windows import Windows


class Trained(NamedTuple):
    """Models whose mean is the forecast, their names, and the epochs of the longest training."""

    members: Sequence[nn.Module]
    names: Sequence[str]
    epochs: int
    val_mse: float


Fit = Callable[[Job, Windows, Windows], Trained]


@dataclass(frozen=True)
class Outcome:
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


class Run(NamedTuple):
    job: Job
    data_sha256: str
    outcome: Outcome

    def row(self) -> dict[str, Any]:
        return identity(self.job, self.data_sha256) | asdict(self.outcome)


def identity(job: Job, data_sha256: str) -> dict[str, Any]:
    """All that must agree before one run may stand in for another."""
    return asdict(job) | {"data_sha256": data_sha256, "carnet_version": version("carnet")}


def settled(job: Job) -> Job:
    """`job`, checked, with its backend, precision and device as they resolve here."""
    job.config()
    device = pick_device(job.device)
    low = compute_dtype(job.plan().precision, device) == torch.bfloat16
    backend = "fused" if job.backend == "auto" else job.backend
    return replace(job, backend=backend, precision="bf16" if low else "fp32", device=str(device))


def splits_for(job: Job, data: Benchmark) -> Splits:
    return data.splits(job.lookback, job.horizon, pick_device(job.device))


def fit_carnet(job: Job, training: Windows, validation: Windows) -> Trained:
    fitted = recipes.fit(
        job.config(),
        training,
        validation,
        job.plan(),
        recipe=job.recipe,
        backend=job.backend,
        full_effort=True,
        lookbacks=(job.other_lookback,) if job.other_lookback else (),
    )
    return Trained(
        fitted.members,
        [candidate.name for candidate in fitted.candidates if candidate.kept],
        max(len(candidate.history) for candidate in fitted.candidates),
        fitted.validation.mse,
    )


def execute(job: Job, data: Benchmark, fit: Fit = fit_carnet) -> Run:
    """Train and score. `fit` is never handed a test row."""
    job = settled(job)
    training, validation, test = splits_for(job, data)
    start = time.perf_counter()
    trained = fit(job, training, validation)
    tested = score(trained.members, test)
    outcome = Outcome(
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
    return Run(job, data.sha256, outcome)
