"""Runs the real kernels, and holds every call of one to its twin on the same arguments."""

import importlib
import os
from contextlib import contextmanager

import pytest
import torch

from carnet.kernels import dispatch, extension, pool, tiles
from carnet.kernels.checking.agreement import Call, cell_gap, gap, outcomes
from carnet.kernels.checking.arguments import copied
from carnet.model import forward

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = [torch.bfloat16, torch.float16]


def assert_within_rule(gaps):
    assert gaps
    failed = [g for g in gaps if not g.ok]
    assert not failed, failed


def require_extension():
    if obstacle := extension.obstacle(0 if DEVICE.type == "cuda" else None):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(obstacle)


@contextmanager
def as_on_a_card():
    """Take a GPU's path: without one, in Triton's interpreter and the extension's host build."""
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch, dispatch.forced(kernels=True):
        if DEVICE.type == "cpu":
            importlib.import_module(".interpreter", __package__)
            patch.setattr(forward, "CPU_DEVICES", ())
            if not extension.obstacle():
                patch.setattr(pool, "_on_extension", lambda x: x.dtype in extension.DTYPES)
        elif dispatch.implementation(DEVICE)[0] != "triton":
            pytest.skip(dispatch.implementation(DEVICE)[1])
        yield patch


@contextmanager
def kernels(size_class, audit=True):
    """Run the kernels with the tiles of `size_class`. Yields the operations that were audited."""
    seen, new_empty = set(), torch.Tensor.new_empty

    def audited(operation, args, kwargs):
        call, dtype, gaps = Call(args, kwargs), args[0].dtype, []
        if DEVICE.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return call.of(operation.launcher)
        before = copied(call)
        result = call.of(operation.launcher)
        for written in outcomes(operation, before, call, result, DEVICE):
            written = written._replace(name=f"{operation.name}, {written.name}")
            gaps += [gap(*written[:4], dtype)] * written.ours.is_floating_point()
            gaps.append(cell_gap(written, dtype))  # or the self-check would raise a false alarm
        assert_within_rule(gaps)
        seen.add(operation)
        return result

    def poisoned(tensor):
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    with as_on_a_card() as patch, dispatch.supervised(audited if audit else dispatch.unchecked):
        patch.setattr(tiles, "CLASSES", (0,) * size_class + tiles.CLASSES[-1:])
        patch.setattr(torch.Tensor, "new_empty", lambda *a, **k: poisoned(new_empty(*a, **k)))
        patch.setattr(torch, "empty_like", lambda x, **k: x.new_empty(x.shape, **k))
        yield seen
