"""The check of streams, on programs small enough to read."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.speed.ordering import Ordering, overlap
from bench.speed.trace import Tracer, View
from carnet.kernels import streams
from carnet.kernels.streams import MAIN, SIDE


def fork():
    streams.wait(SIDE, streams.record(MAIN))


def join():
    streams.wait(MAIN, streams.record(SIDE))


def ordering(program):
    x, y = torch.zeros(4, 6), torch.zeros(4, 6)
    with (tracer := Tracer()).tracing():
        program(x, y)
    return Ordering(tracer.log)


def side_by_side(first, second, wait=False):
    def program(x, y):
        fork()
        with streams.on(SIDE):
            first(x, y)
        if wait:
            join()
        second(x, y)
        join()

    return ordering(program)


@pytest.mark.parametrize(
    ("fault", "first", "second"),
    [
        ("reads after a write", lambda x, y: x.zero_(), lambda x, y: y.copy_(x)),
        ("writes after a read", lambda x, y: y.copy_(x), lambda x, y: x.zero_()),
        ("writes after a write", lambda x, y: x[1].zero_(), lambda x, y: x[:, 2].zero_()),
    ],
)
def test_a_dependency_needs_its_wait(fault, first, second):
    (race,) = side_by_side(first, second).races()
    assert fault in race
    ordered = side_by_side(first, second, wait=True)
    assert (ordered.races(), ordered.chain()) == ([], 2)


def test_two_readers_and_interleaved_columns_run_side_by_side():
    found = side_by_side(
        lambda x, y: x[:, :3].copy_(y[:, :3]), lambda x, y: x[:, 3:].copy_(y[:, :3])
    )
    assert (found.races(), len(found.launches), found.chain()) == ([], 2, 1)


def test_an_event_covers_only_what_came_before_it():
    def program(x, y):
        event = streams.record(MAIN)
        x.zero_()
        streams.wait(SIDE, event)
        with streams.on(SIDE):
            y.copy_(x)
        join()

    (race,) = ordering(program).races()
    assert "reads after a write" in race


@pytest.mark.parametrize("held", [True, False])
def test_a_tensor_lives_until_its_own_stream_has_waited(held):
    def program(x, y):
        doubled = x * 2
        fork()
        with streams.on(SIDE):
            y.copy_(doubled[:])
        if not held:
            del doubled
        x.neg()  # whose result the allocator puts where `doubled` was
        join()

    races = ordering(program).races()
    assert ["still in use by aten.copy_" in race for race in races] == [True] * (not held)


@pytest.mark.parametrize("forks_again", [True, False])
def test_the_second_stream_waits_before_it_reuses_what_the_main_one_read(forks_again):
    def program(x, y):
        fork()
        with streams.on(SIDE):
            doubled = x * 2
        join()
        y.copy_(doubled)
        del doubled
        if forks_again:
            fork()
        with streams.on(SIDE):
            x.neg()
        join()

    races = ordering(program).races()
    assert ["still in use by aten.copy_" in race for race in races] == [True] * (not forks_again)


def test_memory_taken_after_a_fork_may_still_be_in_use():
    def program(x, y):
        fork()
        x.neg()
        out = torch.empty_like(x)
        with streams.on(SIDE):
            out.zero_()
        join()

    (race,) = ordering(program).races()
    assert "still in use by aten.neg" in race


def test_a_stream_must_leave_the_main_one_and_come_back():
    def program(x, y):
        with streams.on(SIDE):
            x.zero_()

    unforked, unjoined = ordering(program).races()
    assert "does not wait" in unforked and "never waited for" in unjoined


_axes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3)
_views = st.builds(
    lambda offset, axes: View(0, offset, *zip(*axes, strict=True)), st.integers(0, 30), _axes
)


@settings(derandomize=True, deadline=None)
@given(_views, _views)
def test_views_overlap_exactly_when_they_share_a_byte(a, b):
    first, second = (
        {view.offset + np.dot(index, view.strides) for index in np.ndindex(view.shape)}
        for view in (a, b)
    )
    assert overlap(a, b) == bool(first & second)
    assert not overlap(a, b._replace(buffer=1))
