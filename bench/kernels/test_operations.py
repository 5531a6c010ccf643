"""Each operation alone, with the arguments that a real training step gives it.

Run as `pytest bench/kernels`. A sample is all of the step's calls of one operation. On a GPU a
graph repeats them 100 times before one wait, so divide the printed times by 100.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import pytest
import torch

from bench.speed.contenders import Fused, Work
from bench.speed.counts import observed
from bench.speed.shapes import SHAPES
from bench.speed.timing import captured, prepared, seconds
from carnet.kernels import pool
from carnet.kernels.dispatch import Operation
from carnet.kernels.noise import Noise
from carnet.model.replay import Replayed

# The files of kernels/ that a training step uses.
FILES = (
    *("embed", "condition", "linear", "grouped", "pool", "redistribute", "norm", "project"),
    *("fold", "sums", "weight_gradients", "cycle", "adam"),
)


@pytest.fixture(scope="module", params=["ETTh1", "ECL", "Traffic"])
def calls(request: pytest.FixtureRequest) -> Iterator[dict[str, list[Work]]]:
    shape, device = SHAPES[request.param], prepared()
    fused = Fused("fused", shape, shape.series(device))
    found: dict[str, list[Work]] = defaultdict(list)

    def keep(operation: Operation, args: tuple, kwargs: dict) -> None:
        file = operation.launcher.__module__.rpartition(".")[2]
        found[file].append(partial(operation, *args, **kwargs))

    with observed(keep):
        fused.step()()
    sizes = shape.batch, shape.config.channels, shape.config.d_core
    theta = torch.randn(sizes, device=device, dtype=fused.dtype)
    noise = Noise(torch.tensor([0, 1], device=device))
    found["pool"] = [partial(pool.sample, theta, noise)] * shape.config.layers
    assert set(found) == set(FILES)
    yield found
    found.clear()


@pytest.mark.parametrize("file", FILES)
def test_operation(benchmark: Callable, calls: dict[str, list[Work]], file: str) -> None:
    device = prepared()
    repeats = 100 if device.type == "cuda" else 1

    @torch.no_grad()
    def work() -> None:
        for call in calls[file] * repeats:
            call()

    benchmark(seconds, captured(Replayed(work, device), device), device)
