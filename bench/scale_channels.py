"""Time and peak memory against the number of channels, as a CSV and log-log plots."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a script sees only its own folder

from bench.speed.ahead import compile_ahead
from bench.speed.contenders import NAMES
from bench.speed.parts import race
from bench.speed.report import curves, latest, slope
from bench.speed.results import FOLDER, Result, Results
from bench.speed.shapes import SHAPES, Shape
from bench.speed.timing import prepared, release

TASKS = ("forward", "step")
CONTENDERS = ("fused", "yardstick", "eager", "attention")


def measure(task: str, shape: Shape, names: Sequence[str], device: torch.device) -> list[Result]:
    """Race `names`, or each alone if memory is short. One that does not fit alone has no result."""
    release()
    try:
        return [row for row in race(task, shape, names, device) if row.metric in ("ms", "peak MiB")]
    except (torch.OutOfMemoryError, MemoryError):
        pass  # the exception holds the tensors until this block is left
    if len(names) == 1:
        return [Result(names[0], "out of memory", 1)]
    return [row for name in names for row in measure(task, shape, [name], device)]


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

    def field(shape: Shape, names: Sequence[str]) -> list[str]:
        return [name for name in names if name != "yardstick" or shape in compiled]

    if options.ahead != "skip":
        # From 1,024 channels up, the fused model uses the same kernels.
        pairs = [("yardstick", s) for s in compiled] + [("fused", s) for s in shapes[:8]]
        jobs = [(n, task, s) for n, s in pairs for task in TASKS if n in options.contenders]
        compile_ahead(jobs, device)
    if options.ahead == "only":
        return
    results = Results(options.out / "scale_channels.csv", device)
    for task in TASKS:
        running = list(options.contenders)
        for shape in shapes:
            for row in measure(task, shape, field(shape, running), device):
                results.add(task, shape.name, row)
                if row.metric == "out of memory":
                    running.remove(row.contender)

    rows = latest(results.path, "card")
    rows = rows[rows["run"] == results.context["run"]]
    for (task, name, metric), points in rows.groupby(["part", "contender", "metric"]):
        if not math.isnan(fitted := slope(points, start)):
            results.add(task, str(start), Result(name, f"slope of {metric} from here up", fitted))
    curves(rows, start, plot := results.path.with_suffix(".png"))
    print("Wrote", results.path, plot)


if __name__ == "__main__":
    main()
