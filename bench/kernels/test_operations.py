"""Each operation alone, with the arguments that a real training step gives it.

Run as `pytest bench/kernels`. A sample is all of the step's calls of one operation. On a GPU a
graph repeats them 100 times before one wait, so divide the printed times by 100.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import pytest
import torch

from bench.speed.contenders import Fused, Work
from bench.speed.counts import observed
from bench.speed.shapes import SHAPES
from bench.speed.timing import captured, prepared, seconds
from carnet.kernels.dispatch import Operation
from carnet.model.replay import Replayed

NAMES = sorted(
    {
        value.name
        for name, module in list(sys.modules.items())
        if name.startswith("carnet.kernels.")
        for value in vars(module).values()
        if isinstance(value, Operation)
    }
)


@pytest.fixture(scope="module", params=["ETTh1", "ECL", "Traffic"])
def calls(request: pytest.FixtureRequest) -> Iterator[dict[str, list[Work]]]:
    shape, device = SHAPES[request.param], prepared()
    fused = Fused("fused", shape, shape.series(device))
    found: dict[str, list[Work]] = defaultdict(list)

    def keep(operation: Operation, args: tuple, kwargs: dict) -> None:
        found[operation.name].append(partial(operation, *args, **kwargs))

    with observed(keep):
        fused.step()()
    yield found
    found.clear()


@pytest.mark.parametrize("name", NAMES)
def test_operation(benchmark: Callable, calls: dict[str, list[Work]], name: str) -> None:
    if name not in calls:
        pytest.skip("this shape's step does not use it")
    device = prepared()
    repeats = 100 if device.type == "cuda" else 1

    @torch.inference_mode()  # which some of the arguments were made in
    def work() -> None:
        for call in calls[name] * repeats:
            call()

    benchmark(seconds, captured(Replayed(work, device), device), device)
