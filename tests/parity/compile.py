"""Compile the kernels of whole training and scoring passes for a card that need not be here.

The interpreter accepts code that the compiler rejects, and an oversized kernel compiles and fails
only at its launch. Run as `python compile.py ARCH CASE...`, without TRITON_INTERPRET. It prints
each compiled kernel as a line of JSON.
"""

import contextlib
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from carnet import CARNet, CARNetConfig, CarnetError
from carnet.kernels import dispatch
from carnet.kernels.tiles import Tile
from carnet.model import forward
from carnet.training import scoring
from carnet.training.plan import Plan
from carnet.training.scoring import score
from carnet.training.step import Step
from carnet.training.windows import Windows

PAPER = {"d_model": 256, "d_core": 128, "d_ff": 256}
ODD = {"lookback": 31, "horizon": 13, "d_model": 40, "d_core": 24, "d_ff": 56, "dropout": 0.1}

# Batch, precision, sizes, and whether to go through the interfaces beyond the training step.
CASES = {
    "few": (32, "bf16", {"channels": 7, **PAPER}, False),
    "few-again": (1, "bf16", {"channels": 16, **PAPER}, False),
    "some": (16, "bf16", {"channels": 321, **PAPER}, False),
    "many": (16, "bf16", {"channels": 862, **PAPER}, False),
    "many-again": (17, "bf16", {"channels": 1024, **PAPER}, False),
    "wide": (16, "bf16", {"channels": 862, **PAPER, "d_model": 1024}, True),
    "fp32-few": (3, "fp32", {"channels": 5, **ODD}, True),
    "fp32-many": (16, "fp32", {"channels": 862, **PAPER}, False),
}


def run(case):
    batch, precision, sizes, everything = CASES[case]
    model = CARNet(config := CARNetConfig(**sizes))
    series = torch.zeros(300, config.channels)
    windows = Windows(
        series, series, torch.arange(300), torch.arange(96, 96 + batch), config.horizon
    )
    step = Step(
        model, windows, Plan(batch_size=batch, precision=precision, average=True), config.lookback
    )
    step.begin(torch.arange(batch), 1e-3)
    step()
    if everything:
        x = torch.zeros(batch, config.lookback, config.channels, requires_grad=True)
        with torch.autocast("cpu", enabled=precision == "bf16"):
            model(x, torch.arange(batch)).sum().backward()
        for models in ([model], [model, model]):
            with contextlib.suppress(CarnetError):  # nothing ran, so the sums are arbitrary
                score(models, windows.at(torch.full((batch,), 96)), precision=precision)


def main(arch, *cases):
    target = GPUTarget("cuda", int(arch), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    forward.COPYING_DEVICES, scoring._CPU_ROWS = (), 2**18
    seen = set()

    def compile_only(kernel, grid, args, options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        assert all(size < 2**16 for size in grid[1:])
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            tile = [options.get(name) for name in Tile._fields]
            record = {
                "case": case,
                "kernel": compiled.name,
                "tile": tile,
                "shared": compiled.metadata.shared,
            }
            print(json.dumps(record), flush=True)

    with dispatch.intercepted(compile_only):
        for case in cases:
            run(case)


if __name__ == "__main__":
    main(*sys.argv[1:])
