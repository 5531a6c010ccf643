"""Measure the CPU time of start-up, loading, a warm `predict` and a whole forecast.

    python -m bench.forecaster                 # every part
    python -m bench.forecaster load predict

Each part appends to bench/results/forecaster-PART.csv. ETTh1 comes from the folder CARNET_DATA, or
else from carnet's cache. `bench.suite` measures accuracy.
"""

import csv
import resource
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
import typer

import carnet
from carnet.paper.datasets import DATASETS
from carnet.paper.files import locate
from carnet.training.devices import hardware

RESULTS = Path(__file__).resolve().parent / "results"
Part = Literal["help", "load", "predict", "forecast"]
Rows = Iterator[dict[str, Any]]


def cpu_seconds() -> float:
    """Of this process and of those that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    return statistics.median(timeit.repeat(call, timer=cpu_seconds, number=1, repeat=repeats))


def command(*arguments: object) -> None:
    line = [sys.executable, "-m", "carnet", *map(str, arguments)]
    subprocess.run(line, stdout=subprocess.DEVNULL, check=True)


def help_time() -> Rows:
    yield {"cpu_seconds": median_seconds(partial(command, "--help"), 11)}


def load_time() -> Rows:
    """A generated file with the shape of the ECL benchmark, and six decimals in every cell."""
    times = pd.date_range("2016-07-01", periods=26_304, freq="h", name="date")
    values = np.random.default_rng(0).gamma(2, 500, (len(times), 321)).round(6)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "wide.csv"
        pd.DataFrame(values, times).add_prefix("meter").to_csv(path)
        seconds = median_seconds(partial(carnet.read_series, path), 5)
        yield {"megabytes": path.stat().st_size / 1e6, "cpu_seconds": seconds}


def predict_time() -> Rows:
    """A warm `predict` on ETTh1's rows, repeated to several lengths. Training does not alter it."""
    frame = carnet.read_series(etth1())
    model = carnet.Forecaster(96, epochs=1, device="cpu").fit(frame)
    for rows in (1000, len(frame), 1_000_000):
        times = pd.date_range(end=frame.index[-1], periods=rows, freq="h")
        history = frame.iloc[np.arange(-rows, 0) % len(frame)].set_axis(times)
        for level in (None, 80):
            seconds = median_seconds(partial(model.predict, history, level), 51)
            yield {"rows": rows, "level": level, "cpu_milliseconds": 1000 * seconds}


def forecast_time() -> Rows:
    run = partial(command, "forecast", etth1(), "--horizon", 96, "--device", "cpu")
    yield {"dataset": "ETTh1", "horizon": 96, "cpu_seconds": median_seconds(run, 1)}


def etth1() -> Path:
    return locate(DATASETS["ETTh1"])


PARTS = {"help": help_time, "load": load_time, "predict": predict_time, "forecast": forecast_time}


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="Without any, all.")] = None,
    results: Path = RESULTS,
) -> None:
    setup = {
        "device": hardware(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "pandas": pd.__version__,
    }
    results.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        with (results / f"forecaster-{part}.csv").open("a", newline="", buffering=1) as file:
            for row in PARTS[part]():
                writer = csv.DictWriter(file, [*row, *setup], lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row | setup)
                print(part, row, flush=True)


if __name__ == "__main__":
    typer.run(main)
