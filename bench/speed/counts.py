"""Launches, FLOPs and bytes, counted and not timed. The kernels' counts need no GPU.

FLOPs are those of matrix products. Bytes count each tensor of a launch once, so no kernel can move
fewer, though a cache may serve some.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from bench.speed.accesses import extension_kernels, tensors
from bench.speed.contenders import Fused, Work
from bench.speed.shapes import Shape
from bench.speed.timing import Peaks
from carnet.kernels import dispatch, extension, pool
from carnet.kernels.adam import adam
from carnet.model import forward

_aten = torch.ops.aten
_FLOPS = flop_registry | {_aten.addmm_: flop_registry[_aten.addmm]}
_NO_KERNEL = ("empty", "_unsafe_view", "_local_scalar_dense", "_record_function")


class Launch(NamedTuple):
    kernel: str
    flops: int
    bytes: int


def roofline(launches: list[Launch], peaks: Peaks) -> float:
    """The seconds that `launches` would take if each ran at the peak that limits it."""
    return sum(max(each.flops / peaks.flops, each.bytes / peaks.bytes) for each in launches)


def _bytes(arguments: Any) -> int:
    given = tensors(arguments)
    distinct = {(t.untyped_storage()._cdata, t.storage_offset(), t.numel()): t for t in given}
    return sum(min(t.numel() * t.itemsize, t.untyped_storage().nbytes()) for t in distinct.values())


def _kernel_bytes(named: dict[str, Any]) -> int:
    """`_bytes`, mended where a kernel touches only part of an argument, or touches it twice."""
    if named.get("samples") is not None:  # windows of a series
        named["values"] = named["values"][: len(named["samples"])]
    if "taken" in named:  # the drawn rows
        named["sources"] = [source[: named["picks"].numel()] for source in named["sources"]]
    if "d_projected" in named:  # whose gradient joins that of all rows
        named["d_x"] = named["d_x"][: named["rows"]]
    if "residual" in named and named["N"] > named["BN"]:  # LayerNorm is the next launch
        named["out"] = named["active"] = None
    updated = [named.get(name) for name in ("first", "second", "d_x")]
    if "gradient" in named and "copy" in named:  # Adam
        updated.append(named["weights"])
        named["schedule"] = named["schedule"][0]
    return _bytes(named) + _bytes(updated)


def decomposed(mode: TorchDispatchMode, operator: Any, args: tuple, kwargs: dict) -> Any:
    """In inference mode, operators such as `linear` arrive whole. Show `mode` their parts."""
    if not torch.is_inference_mode_enabled() or operator.namespace != "aten":
        return NotImplemented
    with mode:
        return operator.decompose(*args, **kwargs)


def is_launch(operator: Any) -> bool:
    """Whether one of PyTorch's operators would start a kernel."""
    idle = operator.is_view or any(word in str(operator) for word in _NO_KERNEL)
    return operator.namespace == "aten" and not idle


class _Operators(TorchDispatchMode):
    """Lists PyTorch's own operators as they run."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (out := decomposed(self, func, args, kwargs or {})) is not NotImplemented:
            return out
        out = func(*args, **(kwargs or {}))
        if is_launch(func):
            formula = _FLOPS.get(func.overloadpacket)
            flops = formula(*args, out_val=out) if formula else 0
            self.launches.append(Launch(str(func.overloadpacket), flops, _bytes((args, out))))
        return out


def operators(work: Work) -> list[Launch]:
    """What one call of eager `work` runs."""
    with _Operators() as seen:
        work()
    return seen.launches


@contextmanager
def observed(observe: Callable[[dispatch.Operation, tuple, dict], None]) -> Iterator[None]:
    """Show `observe` each operation and its arguments, after it has run."""
    call = dispatch.Operation.__call__

    def observing(operation: dispatch.Operation, *args: Any, **kwargs: Any) -> Any:
        result = call(operation, *args, **kwargs)
        observe(operation, args, kwargs)
        return result

    with patch.object(dispatch.Operation, "__call__", observing):
        yield


@contextmanager
def rehearsed(shape: Shape, task: str, start: Callable, start_cuda: Callable) -> Iterator[Work]:
    """A GPU's bf16 `task` on CPU tensors, whose Triton and CUDA launches are handed over unrun."""
    with (
        patch.object(forward, "CPU_DEVICES", ()),
        patch.object(pool, "_on_extension", lambda _: True),
        patch.object(extension, "launch", start_cuda),
        dispatch.intercepted(start),
    ):
        yield getattr(Fused("fused-bf16", shape, shape.series(torch.device("cpu"))), task)()


def kernels(shape: Shape, task: str = "step") -> list[Launch]:
    """What the fused "step" or "forward" launches on a GPU. An operation's twin gives its FLOPs."""
    seen, fake = _Operators(), FakeTensorMode(allow_non_fake_inputs=True)
    pending: list[Launch] = []

    def start(kernel: Any, grid: tuple, args: tuple, options: dict[str, Any]) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False)) | options
        pending.append(Launch(kernel.__name__.lstrip("_"), 0, _kernel_bytes(named)))

    def start_cuda(name: str, like: Tensor, channels: int, *args: Any) -> None:
        first, *merging = extension_kernels(name, args)
        pending.extend([Launch(first, 0, _bytes(args)), *(Launch(each, 0, 0) for each in merging)])

    def finish(operation: dispatch.Operation, args: tuple, kwargs: dict) -> None:
        flops = 0
        if operation is not adam:  # which has no product, and reads its rate
            with _disable_current_modes(), fake:
                flops = sum(
                    each.flops for each in operators(lambda: operation.twin(*args, **kwargs))
                )
        seen.launches += [pending[0]._replace(flops=flops), *pending[1:]]
        pending.clear()

    with rehearsed(shape, task, start, start_cuda) as work:
        work()  # the first call also sets up
        seen.launches.clear()
        pending.clear()
        with seen, observed(finish):
            work()
    return seen.launches
