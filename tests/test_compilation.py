"""The kernels compile for each architecture, fit it, and have no race on sm_90. No card is used.

The interpreter accepts code that the compiler rejects, and an oversized kernel compiles and fails
only at its launch. CARNET_OLDEST_TRITON names a folder with the oldest Triton that carnet allows.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from carnet.kernels.checking.hazard import overwritten_operands
from carnet.kernels.checking.offline import Instruction
from carnet.kernels.tiles import TABLE

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}
STEPS = ["few:step", "more:step", "some:step", "wide:step", "many:step", "most:step"]
SCORING = ["some:score", "many:score", "few:predict", "some:predict"]
AGAIN = ["few-again:step", "many-again:step"]
# A kernel takes most of a second, so each plan keeps to what its compiler or card can get wrong.
PLANS = {
    ("oldest", 90): [*STEPS, *SCORING],
    ("installed", 90): [*STEPS, *SCORING, *AGAIN],
    ("installed", 89): [*STEPS, "fp32-many:step"],
    ("installed", 120): ["many:step"],
    ("oldest", 80): ["fp32-few:backward", "fp32-few:score"],
}


def run_python(triton, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if triton == "oldest":
        if not (folder := env.get("CARNET_OLDEST_TRITON")):
            (pytest.fail if env.get("CI") == "true" else pytest.skip)("needs CARNET_OLDEST_TRITON")
        env["PYTHONPATH"] = os.pathsep.join([folder, env.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=env | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def compile_cases(triton, arch, cases, **variables):
    printed = run_python(triton, "-m", "tests.parity.compile", str(arch), *cases, **variables)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize(("triton", "arch"), PLANS)
def test_kernels_compile_fit_and_do_not_race(triton, arch):
    compiled = compile_cases(
        triton, arch, ["racing", "waiting"] * (arch == 90) + PLANS[triton, arch]
    )
    assert triton == "installed" or compiled[0]["triton"].startswith("3.6.")
    assert not [k for k in compiled if k["shared"] > SHARED_BYTES[arch]]
    assert not [k for k in compiled if k["case"] in AGAIN], "another B or C compiled something new"
    if arch == 90:
        racing, waiting, *ours = compiled
        assert racing["hazards"], "the scan missed a kernel that has the hazard"
        assert waiting["wgmma"]
        assert not [k for k in [waiting, *ours] if k["hazards"]]
        windows = [k for k in ours if k["kernel"] in ("_look_back", "_project", "_project_errors")]
        assert windows and all(k["across channels"] for k in windows)
        assert not [k for k in ours if k["spilled"] and k["case"] in STEPS]
    if (triton, arch) == ("installed", 90):
        used = {tuple(k["tile"][:2]) for k in compiled}
        assert {tile[:2] for row in TABLE.values() for tile in row[1:]} <= used


def test_the_oldest_triton_interprets_bf16_too():
    chosen = "TestInterpreter or (test_evaluation_and_its_gradients and bfloat16)"
    printed = run_python("oldest", "-m", "pytest", "-q", "tests/test_parity.py", "-k", chosen)
    assert "2 passed" in printed


PRODUCT, WRITE = "HGMMA R24 R8 gdesc R24 gsb0", "MOV R10 R0"


@pytest.mark.parametrize(
    ("lines", "races"),
    [
        ([PRODUCT, WRITE], True),
        ([PRODUCT, "WARPGROUP.DEPBAR.LE gsb0 0x0", WRITE], False),
        ([PRODUCT, "WARPGROUP.DEPBAR.LE gsb0 0x1", WRITE], True),
        ([PRODUCT, "HGMMA R24 gdesc R24 gsb0", "WARPGROUP.DEPBAR.LE gsb0 0x1", WRITE], False),
        (["HGMMA R24 R8 gdesc R24", "WARPGROUP.DEPBAR.LE gsb0 0x0", WRITE], True),
        ([WRITE, PRODUCT, "BRA 0x0"], True),
        ([PRODUCT, "BRA 0x3", WRITE, "EXIT RZ"], False),
        ([PRODUCT, "SHFL.BFLY PT R9 R0"], True),
        ([PRODUCT, "STS [R8] R9", "ISETP.NE P0 PT R8", "MOV R12 R8"], False),
    ],
)
def test_the_scan_follows_waits_and_branches(lines, races):
    words = (line.split() for line in lines)
    code = [Instruction(at, "", opcode, tuple(rest)) for at, (opcode, *rest) in enumerate(words)]
    assert bool(overwritten_operands(code)) == races
