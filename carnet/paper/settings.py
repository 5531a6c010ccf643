"""What a benchmark run is made of, and the authors' choices and scores for their 48 runs."""

import csv
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.training.plan import Plan

Part = TypeVar("Part", CARNetConfig, Plan)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Every setting that decides a run's score. Equal settings on equal data are the same run.

    `other_lookback` is a second look-back that the `auto` recipe may try, or 0.
    `steps_per_epoch` shortens each epoch to so many batches, and 0 leaves it whole.
    """

    model: str = "CARNet"
    dataset: str
    horizon: int
    recipe: str = "paper"
    variant: str = "full"
    seed: int = 2024
    lookback: int = 96
    other_lookback: int = 0
    channels: int
    cycle: int
    d_model: int
    d_core: int
    d_ff: int
    heads: int = 8
    layers: int
    instance_norm: bool
    dropout: float = 0.0
    batch_size: int
    learning_rate: float
    max_epochs: int
    steps_per_epoch: int = 0
    patience: int = 3
    backend: str = "auto"
    precision: str = "auto"
    device: str = "auto"

    def config(self) -> CARNetConfig:
        return self._part(CARNetConfig)

    def plan(self) -> Plan:
        return self._part(
            Plan, epochs=self.max_epochs, steps_per_epoch=self.steps_per_epoch or None
        )

    def _part(self, kind: type[Part], **translated: Any) -> Part:
        names = {field.name for field in fields(kind)}
        return kind(**{k: v for k, v in asdict(self).items() if k in names} | translated)


def horizons(dataset: str) -> list[int]:
    """The four horizons at which the paper scores `dataset`."""
    return [int(row["horizon"]) for row in _table("settings.csv") if row["dataset"] == dataset]


def authors_settings(dataset: str, horizon: int) -> RunSettings:
    """The run that the authors made for this dataset and horizon."""
    for row in _table("settings.csv"):
        if (row["dataset"], int(row["horizon"])) == (dataset, horizon):
            return RunSettings(
                dataset=dataset,
                horizon=horizon,
                channels=int(row["channels"]),
                cycle=int(row["cycle"]),
                d_model=int(row["d"]),
                d_core=int(row["d_core"]),
                d_ff=int(row["d_ff"]),
                layers=int(row["layers"]),
                instance_norm=row["instance_norm"] == "1",
                batch_size=int(row["batch"]),
                learning_rate=float(row["lr"]),
                max_epochs=int(row["epochs"]),
            )
    raise CarnetError(
        f"The paper has no settings for {dataset} at horizon {horizon}. "
        f"Choose from {', '.join(map(str, horizons(dataset)))}."
    )


def published(dataset: str, horizon: int, model: str = "CARNet") -> tuple[float, float] | None:
    """The MSE and MAE in the run log of the authors of `model`, CARNet or TQNet, if it has them."""
    for row in _table("published.csv"):
        if (row["model"], row["dataset"], int(row["horizon"])) == (model, dataset, horizon):
            return float(row["mse"]), float(row["mae"])
    return None


@cache
def _table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files("carnet.paper").joinpath(name).read_text().splitlines()))
