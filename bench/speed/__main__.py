"""Measure the fused model, the yardstick and eager PyTorch side by side."""

import argparse
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.speed import parts
from bench.speed.ahead import compile_ahead
from bench.speed.contenders import NAMES
from bench.speed.results import FOLDER, Results
from bench.speed.shapes import SHAPES, TUNED, UNTUNED
from bench.speed.timing import prepared, release
from carnet.model.precision import has_bf16


class Part(NamedTuple):
    measure: Callable[..., parts.Rows]
    shapes: Collection[str]  # on a GPU, unless others are named
    compiles: str | None = None  # the contenders' method


PARTS = {
    "step": Part(parts.step, TUNED | UNTUNED, "step"),
    "forward": Part(partial(parts.race, "forward"), TUNED | UNTUNED, "forward"),
    "score": Part(parts.score, TUNED, "scorers"),
    "count": Part(parts.count, TUNED),
    "profile": Part(parts.profile, TUNED, "step"),
    "loop": Part(parts.loop, TUNED),
    "latency": Part(parts.latency, ["ETTh1", "ECL"]),
    "startup": Part(parts.startup, ["ETTh1", "Traffic"]),
    "fit": Part(parts.fit, ["ETTh1", "ECL", "Traffic"]),
    "reproduce": Part(parts.reproduce, ["ETTh1"]),
    "once": Part(parts.once, ["ETTh1", "ECL", "Traffic"]),
    "huge-step": Part(lambda s, _, d: parts.race("step", s, ["fused"], d), ["C100k"]),
    "huge-forward": Part(lambda s, _, d: parts.race("forward", s, ["fused"], d), ["C1M"]),
    "huge-parity": Part(partial(parts.parity, False), ["C1Mx9"]),
    "huge-gradients": Part(partial(parts.parity, True), ["F4096"]),
}
CPU_SHAPES = {
    "count": list(TUNED),
    "latency": ["ETTh1", "ECL"],
    "fit": ["ETTh1"],
    "reproduce": ["ETTh1"],
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.speed", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(PARTS)}, report, or inspect alone (default: step forward score report)",
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--contenders", nargs="+", choices=NAMES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder of speed.csv")
    parser.add_argument(
        "--ahead", choices=["first", "only", "skip"], default="first", help="compile in parallel"
    )
    parser.add_argument("--json", action="store_true", help="make inspect print JSON")
    options = parser.parse_args(argv)
    if options.parts == ["inspect"]:
        from bench.speed.inspection import inspect  # the only part that needs Triton

        shapes = [SHAPES[name] for name in options.shapes or ("ETTh1", "ECL", "Traffic")]
        return int(not inspect(shapes, options.json))
    if options.json or "inspect" in options.parts:
        parser.error("inspect runs alone, and --json goes only with it")
    chosen = options.parts or ["step", "forward", "score", "report"]
    if unknown := set(chosen) - {*PARTS, "report"}:
        parser.error(f"there is no part {unknown.pop()!r}; --help lists them")

    device = prepared(options.device)
    gpu = device.type == "cuda"
    peer = ["yardstick"] if gpu else ["fused-bf16"] * has_bf16(device)
    names = options.contenders or ["fused", *peer, "eager"]
    jobs = [
        (part, SHAPES[name])
        for part in chosen
        if part != "report"
        for name in options.shapes
        or (PARTS[part].shapes if gpu else CPU_SHAPES.get(part, ["ECL", "Traffic"]))
    ]
    if options.ahead != "skip":
        tasks = dict.fromkeys((PARTS[part].compiles, shape) for part, shape in jobs)
        compile_ahead([(n, task, shape) for task, shape in tasks if task for n in names], device)
    if options.ahead == "only":
        return 0

    results, failed = Results(options.out / "speed.csv", device), False
    for part, shape in jobs:
        release()
        try:
            for result in PARTS[part].measure(shape, names, device):
                results.add(part, shape.name, result)
        except Exception:  # one fault must not cost the other rows their time on a card
            traceback.print_exc()
            print(f"{part} failed on {shape.name}.", file=sys.stderr)
            failed = True
    if "report" in chosen:
        from bench.speed.report import report  # measuring needs neither pandas nor matplotlib

        print("Wrote", *report(results.path))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
