"""Runs the real kernels, and holds every call of one to its twin on the same arguments."""

import importlib
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from carnet.kernels import dispatch, tiles
from carnet.kernels.cycle import Cycle
from carnet.kernels.noise import Dropout
from carnet.kernels.norm import NormGradients
from carnet.kernels.project import Errors
from carnet.model import forward
from carnet.model.parity import gap

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = [torch.bfloat16, torch.float16]


def copied(value, wide):
    """A copy of an argument, in float64 on the CPU if `wide`."""
    if isinstance(value, torch.Tensor):
        value = value.detach().clone()
        return (
            value.to("cpu", torch.float64 if value.is_floating_point() else None) if wide else value
        )
    if isinstance(value, torch.dtype):
        return torch.float64 if wide else value
    if isinstance(value, Cycle):
        parts = value.table, value.phase, value.lookback, value.dtype, value.picks
        return Cycle(*copied(parts, wide))
    if isinstance(value, Dropout):
        return replace(value, noise=copied(value.noise, wide), masks={})
    if isinstance(value, dict):
        return {key: copied(item, wide) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [copied(item, wide) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def tensors(value):
    """The floating-point tensors in a result or an argument, with partial sums added up."""
    if isinstance(value, NormGradients):
        value = *value[:2], value.gain.sum(0), value.shift.sum(0)
    if isinstance(value, Errors):
        value = *value.sums.sum(0), value.gradient
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors(item)


def assert_within_rule(gaps):
    assert gaps
    failed = [g for g in gaps if not g.ok]
    assert not failed, failed


@contextmanager
def kernels(size_class, audit=True):
    """Run the kernels with the tiles of `size_class`. Yields the launchers that were audited."""
    pytest.importorskip("triton")
    importlib.import_module(".interpreter", __package__)
    if DEVICE.type == "cuda" and dispatch.implementation(DEVICE)[0] != "triton":
        pytest.skip(dispatch.implementation(DEVICE)[1])
    seen, call, new_empty = set(), dispatch.Operation.__call__, torch.Tensor.new_empty

    def audited(operation, *args, **options):
        twins = []
        for wide in (False, True):
            own, own_options = copied((args, options), wide)
            twins.append([operation.twin(*own, **own_options), own])
        result = call(operation, *args, **options)
        name = f"{operation.launcher.__module__}.{operation.launcher.__name__}"
        found = zip(*(tensors(each) for each in ([result, args], *twins)), strict=True)
        # Arguments count too, since some operations write to them. A missing truth is a NaN.
        assert_within_rule(
            [
                gap(
                    f"{name}[{i}]",
                    *(t.where(~all[2].isnan().to(t.device), 0) for t in all),
                    args[0].dtype,
                )
                for i, all in enumerate(found)
            ]
        )
        seen.add(operation.launcher)
        return result

    def poisoned(tensor):
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    with pytest.MonkeyPatch.context() as patch, dispatch.forced(kernels=True):
        patch.setattr(tiles, "CLASSES", (0,) * size_class + (2**30,))
        patch.setattr(forward, "COPYING_DEVICES", ())
        patch.setattr(torch.Tensor, "new_empty", lambda *a, **k: poisoned(new_empty(*a, **k)))
        patch.setattr(torch, "empty_like", lambda x, **k: x.new_empty(x.shape, **k))
        if audit:
            patch.setattr(dispatch.Operation, "__call__", audited)
        yield seen
