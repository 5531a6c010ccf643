"""Compile the kernels of whole training and scoring passes for a card that need not be here.

Run as `python -m tests.parity.compile ARCH CASE...`, without TRITON_INTERPRET. It prints each
compiled kernel as a line of JSON.
"""

import contextlib
import json
import re
import sys

import torch
import triton

from carnet import CARNet, CARNetConfig, CarnetError
from carnet.kernels import dispatch
from carnet.kernels.checking import hazard, offline, variants
from carnet.kernels.language import kernel, tl
from carnet.kernels.tiles import Tile
from carnet.model import forward
from carnet.model.predictor import Predictor
from carnet.training import scoring
from carnet.training.plan import Plan
from carnet.training.step import Step
from carnet.training.windows import Windows

PAPER = {"d_model": 256, "d_core": 128, "d_ff": 256}
ODD = {"lookback": 31, "horizon": 13, "d_model": 40, "d_core": 24, "d_ff": 56, "dropout": 0.1}

# Batch, precision and sizes.
SHAPES = {
    "few": (32, "bf16", {"channels": 7, **PAPER}),
    "few-again": (1, "bf16", {"channels": 16, **PAPER}),
    "more": (16, "bf16", {"channels": 21, **PAPER, "d_model": 512, "d_ff": 512}),
    "some": (16, "bf16", {"channels": 321, **PAPER}),
    "wide": (16, "bf16", {"channels": 358, "d_model": 512, "d_core": 512, "d_ff": 512}),
    "many": (16, "bf16", {"channels": 862, **PAPER, "d_model": 512, "d_ff": 512}),
    "many-again": (17, "bf16", {"channels": 832, **PAPER, "d_model": 512, "d_ff": 512}),
    "most": (4, "bf16", {"channels": 8192, **PAPER}),
    "fp32-few": (3, "fp32", {"channels": 5, **ODD}),
    "fp32-many": (16, "fp32", {"channels": 862, **PAPER}),
}


def step(model, windows, precision):
    plan = Plan(batch_size=len(windows), precision=precision, average=True)
    training = Step(model, windows, plan, model.config.lookback)
    training.begin(torch.arange(len(windows)), 1e-3)
    training()


def backward(model, windows, precision):
    x = torch.zeros(len(windows), model.config.lookback, model.config.channels, requires_grad=True)
    with torch.autocast("cpu", enabled=precision == "bf16"):
        model(x, windows.origins).sum().backward()


def score(model, windows, precision):
    for origins in (windows.origins, windows.origins[:1].repeat(len(windows))):  # tables or none
        with contextlib.suppress(CarnetError):  # nothing ran, so the sums are arbitrary
            scoring.score([model], windows.at(origins), precision=precision)


def predict(model, windows, precision):
    x = torch.zeros(len(windows), model.config.lookback, model.config.channels)
    Predictor(model, precision)(x, windows.origins)


@kernel
def _activated_product(x, y, out, STAGES: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for block in tl.range(101, num_stages=STAGES):  # too long to be unrolled
        left = tl.erf(tl.load(x + block * 4096 + at)).to(tl.bfloat16)
        total = tl.dot(left, tl.load(y + block * 4096 + at), total)
    tl.store(out + at, total)


def run(case):
    """`case` is "SHAPE:TASK", or "racing" or "waiting" for a loop that computes its operand."""
    if case in ("racing", "waiting"):
        x = torch.zeros(4096)
        dispatch.launch(_activated_product, (1,), x, x.bfloat16(), x, 3 if case == "racing" else 1)
        return
    shape, task = case.split(":")
    batch, precision, sizes = SHAPES[shape]
    model = CARNet(config := CARNetConfig(**sizes), "fused")
    series, origins = torch.zeros(300, config.channels), torch.arange(96, 96 + batch)
    windows = Windows(series, series, torch.arange(300), origins, config.horizon)
    {f.__name__: f for f in (step, backward, score, predict)}[task](model, windows, precision)


def across_channels(compiled):
    """Whether a kernel lays threads along the first axis of some tile, one cell to a thread."""
    layout = r"sizePerThread = \[1, 1\].*order = \[0, 1\]"
    return bool(re.search(layout, compiled.asm["ttgir"]))


def describe(launch):
    compiled = launch.compiled
    code = offline.machine_code(compiled) if "wgmma" in compiled.asm["ptx"] else []
    return {
        "triton": triton.__version__,
        "kernel": compiled.name,
        "tile": [launch.options.get(name) for name in Tile._fields],
        "wgmma": any(i.opcode.startswith("HGMMA") for i in code),
        "hazards": len(hazard.overwritten_operands(code)) if code else 0,
        "across channels": across_channels(compiled),
        **offline.resources(compiled)._asdict(),
    }


def main(arch, *cases):
    forward.CPU_DEVICES, scoring._CPU_ROWS = (), 2**18
    seen, hashes = set(), {}
    for case in cases:
        with offline.compiling(int(arch)) as launches:
            run(case)
        for launch in launches:
            assert all(size < 2**16 for size in launch.grid[1:])
            variant = variants.of_triton(launch.kernel, launch.args, launch.options)
            known = hashes.setdefault(variant, launch.compiled.hash)
            assert known == launch.compiled.hash, f"the self-check would skip a {launch.kernel}"
            if launch.compiled.hash not in seen:
                seen.add(launch.compiled.hash)
                print(json.dumps({"case": case, **describe(launch)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
