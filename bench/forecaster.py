"""Measure the forecaster's time limits, its accuracy beside seasonal-naive, and its coverage.

    python -m bench.forecaster                 # every part
    python -m bench.forecaster backtest --dataset ETTh1 --horizon 24

Each part appends to bench/results/forecaster-PART.csv a row at a time. The real files come from
the folder CARNET_DATA, or else ../shared/data.
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
import typer

import carnet
from carnet.training.devices import hardware, pick_device

HERE = Path(__file__).resolve().parent
DATA = Path(os.environ.get("CARNET_DATA", HERE.parents[1] / "shared" / "data"))
FILES = {
    "ETTh1": "ETTh1.csv.gz",
    "ETTh2": "ETTh2.csv.gz",
    "Weather": "weather.csv.gz",
    "Solar": "solar_74_days.parquet",
    "Taxi": "nyc_taxi_od.csv.gz",
    "Metro": "hangzhou_metro.csv.gz",
}
Part = Literal["help", "load", "predict", "forecast", "backtest"]
Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Choices:
    datasets: list[str]
    horizons: list[int]
    epochs: int
    device: str
    recipe: str
    full_effort: bool

    def options(self, horizon: int) -> list[object]:
        training = ["--epochs", self.epochs, "--recipe", self.recipe]
        effort = ["--full-effort"] * self.full_effort
        return ["--horizon", horizon, "--device", self.device, *training, *effort]


def command(*arguments: object) -> tuple[float, str]:
    """The wall time and stdout of `carnet` in a process of its own."""
    started = time.perf_counter()
    line = [sys.executable, "-m", "carnet", *map(str, arguments)]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))


def help_time(choices: Choices) -> Rows:
    yield {"seconds": median_seconds(partial(command, "--help"), 11), "limit": 0.3}


def load_time(choices: Choices) -> Rows:
    """A generated file with the shape of the ECL benchmark, and six decimals in every cell."""
    times = pd.date_range("2016-07-01", periods=26_304, freq="h", name="date")
    values = np.random.default_rng(0).gamma(2, 500, (len(times), 321)).round(6)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "wide.csv"
        pd.DataFrame(values, times).add_prefix("meter").to_csv(path)
        seconds = median_seconds(partial(carnet.read_series, path), 5)
        yield {"megabytes": path.stat().st_size / 1e6, "seconds": seconds, "limit": 1.5}


def predict_time(choices: Choices) -> Rows:
    """A warm `predict` by the default ETTh1 model, on its rows repeated to several lengths."""
    frame = carnet.read_series(DATA / FILES["ETTh1"])
    model = carnet.Forecaster(96, epochs=choices.epochs, device=choices.device).fit(frame)
    for rows in (1000, len(frame), 1_000_000):
        times = pd.date_range(end=frame.index[-1], periods=rows, freq="h")
        history = frame.iloc[np.arange(-rows, 0) % len(frame)].set_axis(times)
        for level in (None, 80):
            milliseconds = 1000 * median_seconds(partial(model.predict, history, level), 300)
            case = {"rows": rows, "level": level, "members": len(model.state_.model.members)}
            yield {**case, "milliseconds": milliseconds, "limit": 3}


def forecast_time(choices: Choices) -> Rows:
    seconds, _ = command("forecast", DATA / FILES["ETTh1"], *choices.options(96))
    yield {"dataset": "ETTh1", "horizon": 96, "seconds": seconds, "limit": 90}


def backtests(choices: Choices) -> Rows:
    """The default backtest, with the coverage of its 80% interval."""
    for name in choices.datasets:
        for horizon in choices.horizons:
            options = [*choices.options(horizon), "--level", 80, "--json"]
            seconds, output = command("backtest", DATA / FILES[name], *options)
            scores = json.loads(output)
            coverage = scores.pop("coverage")["80"]
            yield {"dataset": name, **scores, "coverage_80": coverage, "seconds": seconds}


PARTS = {
    "help": help_time,
    "load": load_time,
    "predict": predict_time,
    "forecast": forecast_time,
    "backtest": backtests,
}


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="Without any, all.")] = None,
    dataset: Annotated[list[str] | None, typer.Option(help=", ".join(FILES))] = None,
    horizon: Annotated[list[int] | None, typer.Option(help="Without it, 24 and 96.")] = None,
    epochs: Annotated[int, typer.Option(help="Lower it only to try the script.")] = 30,
    device: str = "auto",
    recipe: str = "auto",
    full_effort: bool = False,
    results: Path = HERE / "results",
) -> None:
    choices = Choices(
        dataset or list(FILES), horizon or [24, 96], epochs, device, recipe, full_effort
    )
    setup = {
        "recipe": recipe,
        "full_effort": full_effort,
        "epochs": epochs,
        "device": hardware(pick_device(device)),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "pandas": pd.__version__,
    }
    results.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        with (results / f"forecaster-{part}.csv").open("a", newline="", buffering=1) as file:
            for row in PARTS[part](choices):
                writer = csv.DictWriter(file, [*row, *setup], lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row | setup)
                print(part, row, flush=True)


if __name__ == "__main__":
    typer.run(main)
