"""The real training step, compiled for an H100 and traced."""

import os
from unittest.mock import patch

import pytest

pytest.importorskip("triton")

from bench.speed.ahead import in_parallel
from bench.speed.inspection import summary
from bench.speed.machine import blocks_per_sm
from bench.speed.ordering import overlap
from bench.speed.shapes import SHAPES
from bench.speed.trace import Allocate, Launch, traced

NAMES = ("ETTh1", "ECL", "Traffic")


@pytest.fixture(scope="module")
def logs():
    with patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        futures = in_parallel(traced, [(SHAPES[name],) for name in NAMES])
    return {name: future.result() for name, future in zip(NAMES, futures, strict=True)}


def test_events_order_every_dependency_between_streams(logs):
    assert {name: summary(log)["races"] for name, log in logs.items()} == {n: [] for n in NAMES}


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
