"""A log of what work asks of a GPU, in the host's order. It needs no card."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.speed import accesses
from bench.speed.accesses import Accesses, tensors
from bench.speed.counts import decomposed, is_launch, rehearsed
from bench.speed.machine import Compiled, describe
from bench.speed.shapes import Shape
from carnet.kernels import streams
from carnet.kernels.checking import offline
from carnet.kernels.sums import Partial

MAIN = 0


class View(NamedTuple):
    """The bytes of a tensor. The last axis runs over those of one element."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class Launch:
    kernel: str
    stream: int
    reads: list[View]
    writes: list[View]
    grid: tuple[int, ...] = ()
    compiled: Compiled | None = field(default=None, repr=False)  # of a Triton kernel


@dataclass
class Record:
    stream: int
    event: int


@dataclass
class Wait:
    stream: int
    event: int


@dataclass
class Allocate:
    stream: int
    buffer: int


@dataclass
class Free:
    buffer: int


@dataclass
class PartialSum:
    """A sum that was split between programs."""

    bytes: int  # that finishing it reads and writes


Entry = Launch | Record | Wait | Allocate | Free | PartialSum


class Tracer(TorchDispatchMode):
    """Writes `log`. It holds no tensor, so each is freed when it would be on a card."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[Entry] = []
        self._current = MAIN
        self._streams: dict[Any, int] = {streams.MAIN: MAIN}
        self._buffers: dict[int, int] = {}  # by the id of a storage that is alive
        self._numbers = count()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Start a new log."""
        self.log, new = [], Partial.__new__

        def noted(cls: Any, parts: Tensor, out: Tensor) -> Partial:
            self.log.append(PartialSum(parts.nbytes + out.nbytes))
            return new(cls, parts, out)

        with ExitStack() as stack:
            stack.enter_context(patch.object(Partial, "__new__", noted))
            for name in ("record", "wait", "on"):
                stack.enter_context(patch.object(streams, name, getattr(self, f"_{name}")))
            stack.enter_context(self)
            yield

    def triton(self, kernel: Any, grid: tuple, args: tuple, options: dict[str, Any]) -> None:
        compiled = offline.build(kernel, grid, args, options)
        found = accesses.of_triton(
            compiled, dict(zip(kernel.arg_names, args, strict=False)) | options
        )
        self._launch(kernel.__name__.lstrip("_"), found, grid=grid, compiled=describe(compiled))

    def cuda(self, name: str, like: Tensor, channels: int, *arguments: Any) -> None:
        for kernel in accesses.extension_kernels(name, arguments):
            self._launch(kernel, accesses.of_extension(name, arguments))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (out := decomposed(self, func, args, kwargs)) is not NotImplemented:
            return out
        for tensor in tensors((args, kwargs)):
            self._buffer(tensor)
        out = func(*args, **kwargs)
        for tensor in tensors(out):
            if id(tensor.untyped_storage()) not in self._buffers:
                self.log.append(Allocate(self._current, self._buffer(tensor)))
        if is_launch(func):
            self._launch(str(func.overloadpacket), accesses.of_operator(func, args, kwargs, out))
        return out

    def _launch(self, kernel: str, found: Accesses, **more: Any) -> None:
        reads, writes = ([self._view(t) for t in kind if t.numel()] for kind in found)
        self.log.append(Launch(kernel, self._current, reads, writes, **more))

    def _view(self, tensor: Tensor) -> View:
        size = tensor.itemsize
        strides = (*(size * stride for stride in tensor.stride()), 1)
        offset = size * int(tensor.storage_offset())
        return View(self._buffer(tensor), offset, (*tensor.shape, size), strides)

    def _buffer(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._buffers:
            self._buffers[key] = next(self._numbers)
            weakref.finalize(storage, lambda: self.log.append(Free(self._buffers.pop(key))))
        return self._buffers[key]

    def _number(self, stream: Any) -> int:
        return self._streams.setdefault(stream, len(self._streams))

    def _record(self, stream: Any) -> int:
        self.log.append(Record(self._number(stream), event := next(self._numbers)))
        return event

    def _wait(self, stream: Any, event: int) -> None:
        self.log.append(Wait(self._number(stream), event))

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        before, self._current = self._current, self._number(stream)
        try:
            yield
        finally:
            self._current = before


def traced(shape: Shape, task: str = "step") -> list[Entry]:
    """The log of one bf16 "step" or "forward", compiled for an H100."""
    offline.target(90)
    tracer = Tracer()
    with rehearsed(shape, task, tracer.triton, tracer.cuda) as work:
        work()  # the first call also sets up
        with tracer.tracing():
            work()
        return list(tracer.log)
