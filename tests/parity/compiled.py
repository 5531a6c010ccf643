"""Every kernel and tile compiles for each architecture, within its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from carnet.kernels.tiles import TABLE

__all__ = ["test_kernels_compile_within_shared_memory"]

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}
EVERYWHERE = ["few", "some", "many", "fp32-few", "fp32-many"]
AGAIN = ["few-again", "many-again"]


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_kernels_compile_within_shared_memory(arch):
    pytest.importorskip("triton")
    cases = EVERYWHERE + {89: ["wide"], 90: AGAIN}.get(arch, [])
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile.py"), str(arch), *cases],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert not [k for k in compiled if k["shared"] > SHARED_BYTES[arch]]
    assert not [k for k in compiled if k["case"] in AGAIN], "another B or C compiled something new"
    # Whole rows are never used with few rows.
    tiles = {tile for kind, row in TABLE.items() for tile in row[kind == "whole_rows" :]}
    assert tiles <= {tuple(k["tile"]) for k in compiled}
