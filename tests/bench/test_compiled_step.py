"""The real training step, compiled for an H100 and traced."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

pytest.importorskip("triton")

from bench.speed.inspection import summary
from bench.speed.machine import blocks_per_sm, extension_stacks
from bench.speed.ordering import Ordering, overlap
from bench.speed.shapes import SHAPES
from bench.speed.trace import Allocate, Launch, Wait, traced
from carnet.kernels.streams import Aside

MOST = {"ETTh1": (33, 29), "ECL": (77, 66), "Traffic": (83, 72)}  # launches, and chain


def traces():
    """Each shape's log, and ECL's with a second stream whose arguments are not held."""
    found = {name: traced(SHAPES[name]) for name in MOST}
    start = Aside.__init__

    def careless(aside, *arguments):
        start(aside, *arguments)
        aside._held = None

    with patch.object(Aside, "__init__", careless):
        return found, traced(SHAPES["ECL"])


@pytest.fixture(scope="module")
def everything():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.bench.test_compiled_step"]
    return pickle.loads(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2]))


@pytest.fixture
def logs(everything):
    return everything[0]


@pytest.mark.parametrize("name", MOST)
def test_the_step_is_short_and_spills_nothing(logs, name):
    found, (launches, chain) = summary(logs[name]), MOST[name]
    assert found["chain"] <= chain < found["launches"] <= launches
    assert found["spilling"] == 0
    assert 0 < found["partial_sums_mb"] < 20


def test_the_extension_spills_nothing():
    if not (stacks := extension_stacks()):
        pytest.skip("the extension is not built for sm_90")
    assert not any(stacks)


@pytest.mark.parametrize("name", MOST)
def test_events_order_every_dependency_between_streams(logs, name):
    assert Ordering(logs[name]).races() == []


@pytest.mark.parametrize("name", MOST)
def test_a_wait_that_is_removed_shows_as_a_race(logs, name):
    """Not every wait does, since one may imply the next."""
    log, caught = logs[name], set()
    for wait in (entry for entry in log if isinstance(entry, Wait)):
        races = Ordering([entry for entry in log if entry is not wait]).races()
        caught |= {wait.stream for race in races if "reads after a write" in race}
    assert caught == {0, 1}


def test_an_argument_that_is_freed_early_shows_as_a_race(everything):
    races = Ordering(everything[1]).races()
    assert races and all("still in use" in race for race in races)


def test_each_temporary_is_written_before_it_is_read(logs):
    """A write that the derivation missed would hide a race, and shows here."""
    for log in logs.values():
        written = {}
        for entry in log:
            if isinstance(entry, Allocate):
                written[entry.buffer] = []
            elif isinstance(entry, Launch):
                assert entry.writes, entry.kernel
                for view in (view for view in entry.writes if view.buffer in written):
                    written[view.buffer].append(view)
                for view in (view for view in entry.reads if view.buffer in written):
                    assert any(overlap(view, each) for each in written[view.buffer]), entry.kernel


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "blocks"),
    [(8, 128, 0, 2), (8, 129, 0, 1), (4, 168, 0, 3), (4, 32, 98_304, 2), (4, 16, 0, 16)],
)
def test_blocks_are_limited_by_registers_shared_memory_or_warps(warps, registers, shared, blocks):
    assert blocks_per_sm(warps, registers, shared) == blocks


if __name__ == "__main__":  # a process without the interpreter, for the fixture
    pickle.dump(traces(), sys.stdout.buffer)
