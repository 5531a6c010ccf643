"""One process of the `startup` part: `python -m bench.speed.startup SHAPE DEVICE` prints JSON."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from bench.speed.contenders import Fused
from bench.speed.shapes import SHAPES, Shape
from bench.speed.timing import prepared, seconds


def first_step(shape: Shape, device_name: str) -> tuple[float, int]:
    """The seconds to build a model and take a step, and the number of kernels that it compiled."""
    cache, device = Path(os.environ["TRITON_CACHE_DIR"]), prepared(device_name)
    before, fused = set(cache.rglob("*.cubin")), Fused("fused", shape, shape.series(device))
    return seconds(lambda: fused.step()(), device), len(set(cache.rglob("*.cubin")) - before)


def main(name: str, device: str) -> None:
    shape = SHAPES[name]
    time, compiled = first_step(shape, device)
    report = {"first step, s": time, "kernels compiled": compiled}
    others = {
        "B": replace(shape, batch=shape.batch + 1),
        "C": shape.resized(channels=shape.config.channels + 1),
    }
    for size, other in others.items():
        report[f"more for {size} + 1"] = first_step(other, device)[1]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
