"""Memory per rank and bytes exchanged, against channels and gloo ranks. It needs Linux."""

import argparse
import resource
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from bench.launch import launch
from bench.speed.contenders import Work
from bench.speed.results import FOLDER, Result, Results
from bench.speed.timing import with_peak
from carnet import CARNet, CARNetConfig, Forecaster
from carnet.model.predictor import Predictor
from carnet.training import ranks
from carnet.training.parallel import Parallel
from carnet.training.plan import Plan
from carnet.training.step import Step
from carnet.training.trainer import seeded
from carnet.training.windows import Windows

CPU = torch.device("cpu")
ROWS, HORIZON, CYCLE = 256, 24, 24
COUNTS = (1, 2, 4)
CALCULATED = ((1_000_000, 8), (10_000_000, 1), (10_000_000, 8), (10_000_000, 64))
PEAK, SENT = "peak MiB per rank", "KiB sent per rank"


def sizes(channels: int) -> CARNetConfig:
    """The model that `recipe="paper"` chooses for wide data."""
    return CARNetConfig(channels, 96, HORIZON, CYCLE, d_model=64, d_core=32, d_ff=64)


def own_model(parallel: Parallel) -> CARNet:
    return seeded(partial(CARNet, parallel.narrow(sizes(parallel.channels))), 0)


def stepping(parallel: Parallel, batch: int) -> Work:
    model, rows = own_model(parallel), torch.arange(ROWS)
    values, lookback = torch.randn(ROWS, model.config.channels), model.config.lookback
    windows = Windows(values, values, rows, rows[lookback:-HORIZON], HORIZON, parallel)
    step = Step(model, windows, Plan(batch_size=batch, precision="fp32"), lookback)
    step.begin(torch.arange(len(windows)), 1e-4)
    return step


def predicting(parallel: Parallel, batch: int) -> Work:
    model = own_model(parallel)
    x = torch.randn(batch, model.config.lookback, model.config.channels)
    return partial(Predictor(model, exchange=parallel.exchange), x, torch.arange(batch))


TASKS: dict[str, Callable[[Parallel, int], Work]] = {"step": stepping, "predict": predicting}


def on_device(task: str, mode: str, channels: int, batch: int) -> dict[str, float]:
    """The most that this rank's tensors hold, and what one call writes to its sockets."""
    process, sent = psutil.Process(), []

    def metered(work: Work) -> None:
        before = process.io_counters().write_chars
        work()
        sent.append(process.io_counters().write_chars - before)

    with ranks.together():
        parallel = Parallel(mode, channels, CPU)
        _, peak = with_peak(lambda: partial(metered, TASKS[task](parallel, batch)), CPU)
    return {PEAK: peak / 2**20, SENT: sent[-1] / 2**10}


def on_host(channels: int) -> dict[str, float]:
    """How far a whole `Forecaster.fit` raises this rank's resident memory, its data included."""
    before = psutil.Process().memory_info().rss
    data = np.random.default_rng(0).normal(size=(ROWS, channels))
    Forecaster(
        HORIZON,
        lookback=96,
        cycle=CYCLE,
        epochs=1,
        recipe="paper",
        precision="fp32",
        parallel="channel",
    ).fit(data)
    peak = 2**10 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"resident MiB per rank": (peak - before) / 2**20}


def traffic(count: int) -> float:
    """The KiB that a ring sends from each rank in a channel step of one window, with no headers."""
    model = CARNet(config := sizes(1))
    shared = sum(p.numel() for p in model.parameters()) - model.cycle.numel()
    core = config.layers * config.d_core
    return 4 * (count - 1) * (2 * (shared + core) / count + 2 * core) / 2**10


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=10**6, help="the largest C, from 4,000")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder of the CSV")
    options = parser.parse_args(argv)
    if (most := options.most) < 4000:
        parser.error("--most must be at least 4000")
    results = Results(options.out / "distributed.csv", CPU)

    def record(part: str, shape: str, source: str, each: list[dict[str, float]]) -> None:
        for metric in each[0]:
            results.add(part, shape, Result(source, metric, max(rank[metric] for rank in each)))

    def measure(task: str, mode: str, channels: int, batch: int, count: int) -> float:
        each = launch(count, on_device, task, mode, channels, batch)
        record(task, f"{mode} C={channels} B={batch} ranks={count}", "measured", each)
        return max(rank[PEAK] for rank in each)

    narrow = [(most // fewer, count) for fewer in (1000, 100) for count in COUNTS]
    wide = [*((most // 10, count) for count in COUNTS), (most, COUNTS[-1])]
    for mode in ("batch", "channel"):
        for channels, count in narrow:
            measure("step", mode, channels, 4, count)
    for task in TASKS:
        peaks = [measure(task, "channel", channels, 1, count) for channels, count in wide]
        line = np.polynomial.Polynomial.fit([c / count for c, count in wide], peaks, 1)
        for channels, count in CALCULATED:
            row = {PEAK: float(line(channels / count))}
            row |= {SENT: traffic(count)} if task == "step" else {}
            record(task, f"channel C={channels} B=1 ranks={count}", "calculated", [row])
    for count in (COUNTS[0], COUNTS[-1]):
        shape = f"channel C={most // 100} B=1 ranks={count}"
        record("fit", shape, "measured", launch(count, on_host, most // 100))
    print("Wrote", results.path)


if __name__ == "__main__":
    main()
