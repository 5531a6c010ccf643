"""Time and peak memory against the number of channels, as a CSV and log-log plots."""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a script sees only its own folder

from bench.speed.ahead import compile_ahead
from bench.speed.contenders import NAMES
from bench.speed.parts import race
from bench.speed.report import curves, latest, number, slope
from bench.speed.results import FOLDER, Result, Results, aligned
from bench.speed.shapes import SHAPES, Shape
from bench.speed.timing import prepared, release

TASKS = ("forward", "step")
METRICS = ("ms", "peak MiB")
CONTENDERS = ("fused", "yardstick", "eager", "attention")


def measure(task: str, shape: Shape, name: str, device: torch.device) -> list[Result]:
    """The time and memory of one contender, which has the device to itself."""
    release()
    try:
        return [row for row in race(task, shape, [name], device) if row.metric in METRICS]
    except (torch.OutOfMemoryError, MemoryError):
        return [Result(name, "out of memory", 1)]


def conclude(results: Results, names: Sequence[str], start: int) -> None:
    """Fit this run's slopes from C = `start` up, plot its curves and print its table."""
    if not results.path.exists():
        return
    rows = latest(results.path, "card")
    if (rows := rows[rows["run"] == results.context["run"]]).empty:
        return
    cells: defaultdict[tuple, dict] = defaultdict(dict)
    for (task, name, metric), points in rows.groupby(["part", "contender", "metric"], sort=False):
        if metric == "out of memory":
            cells[task, name, "ms"][points["shape"].item()] = "no memory"
            continue
        cells[task, name, metric] = dict(
            zip(points["shape"], map(number, points["value"]), strict=True)
        )
        if not math.isnan(fitted := slope(points, start)):
            results.add(task, str(start), Result(name, f"slope of {metric} from here up", fitted))
            cells[task, name, metric]["slope"] = f"{fitted:.2f}"
    curves(rows, start, plot := results.path.with_suffix(".png"))

    columns = [(name, metric) for name in names for metric in METRICS]
    table = [["", "C", *(name * (metric == "ms") for name, metric in columns)]]
    table += [["", "", *(metric for _, metric in columns)]]
    for task, size in product(TASKS, [*rows["shape"].unique(), "slope"]):
        table += [[task, str(size), *(cells[task, *column].get(size, "") for column in columns)]]
    print(aligned(table))
    print(f"Slopes are fitted from C = {start:,} up. Wrote {results.path} and {plot}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, help="the largest C (65,536 on a GPU, else 2,048)")
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=CONTENDERS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder of the CSV and plot")
    parser.add_argument(
        "--ahead", choices=["first", "only", "skip"], default="first", help="compile in parallel"
    )
    options = parser.parse_args(argv)
    device = prepared(options.device)
    gpu = device.type == "cuda"
    most = options.most or (2**16 if gpu else 2**11)
    if most < 16:
        parser.error("--most must be at least 16")
    base = replace(SHAPES["ECL"], windows=256)
    base = base if gpu else replace(base.resized(layers=1), batch=4)
    sizes = [2**power for power in range(3, most.bit_length())]
    shapes = [replace(base.resized(channels=size), name=str(size)) for size in sizes]
    compiled = shapes[:: -3 if gpu else -2][:4]
    start = min(4096, sizes[-1] // 4)  # below it the fixed costs show

    if options.ahead != "skip":
        # From 1,024 channels up, the fused model uses the same kernels.
        pairs = [("yardstick", s) for s in compiled] + [("fused", s) for s in shapes[:8]]
        jobs = [(n, task, s) for n, s in pairs for task in TASKS if n in options.contenders]
        compile_ahead(jobs, device)
    if options.ahead == "only":
        return
    results = Results(options.out / "scale_channels.csv", device, quiet=True)
    # All curves grow together, so a run that is stopped early still has the start of each.
    points = [
        (task, shape, name)
        for shape, task, name in product(shapes, TASKS, options.contenders)
        if name != "yardstick" or shape in compiled
    ]
    ended = set()
    try:
        # A bar that refreshed itself would run a thread beside the measurements.
        bar = track(points, "Measuring", auto_refresh=False, console=Console(stderr=True))
        for task, shape, name in bar:
            for row in [] if (task, name) in ended else measure(task, shape, name, device):
                results.add(task, shape.name, row)
                if row.metric == "out of memory":
                    ended.add((task, name))
    finally:
        conclude(results, options.contenders, start)


if __name__ == "__main__":
    main()
