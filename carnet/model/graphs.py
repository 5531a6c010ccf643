"""Small calls that keep coming, replayed as CUDA graphs behind an ordinary function call."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from carnet.kernels.cards import is_capturing
from carnet.model.replay import Replayed

DEVICES = ("cuda",)
MOST_ROWS = 2**14  # larger batches hide their launches, and a graph would pin their memory
MOST_GRAPHS = 4
PLAIN_CALLS = 2  # of one kind, before it gets a graph
_COUNTED_KINDS = 256

Tensors = Sequence[Tensor | None]


def suits(x: Tensor) -> bool:
    """Whether a pass over the batch `x` [B, T, C] is bound by its launches, and can be captured."""
    small = 0 < x.shape[0] * x.shape[2] <= MOST_ROWS
    return small and x.device.type in DEVICES and not is_capturing(x.device)


class _Graph:
    """One kind of call, on copies of its tensors that stay in place."""

    def __init__(self, function: Callable[..., Any], tensors: Tensors, settings: tuple) -> None:
        with torch.inference_mode(False):
            self.own = [None if t is None else t.new_empty(t.shape) for t in tensors]
        self.by_dtype: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                self.by_dtype.setdefault(tensor.dtype, []).append(index)
        first: Any = tensors[0]
        self.replay = Replayed(partial(function, *settings, *self.own), first.device, 1)
        self(tensors)  # the copies may need other variants of the kernels

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        own: Any = self.own
        given: Any = tensors
        for group in self.by_dtype.values():  # one launch for each
            torch._foreach_copy_([own[i] for i in group], [given[i].contiguous() for i in group])
        return list(torch._foreach_mul(self.replay(), 1))  # the next replay overwrites its own


class Graphs:
    """`graphs(function, settings, tensors)` is `function(*settings, *tensors)`, without gradients.

    `function` returns a list of tensors, and reads nothing that changes but its arguments. The
    first tensor gives the device. Threads may share this, and take turns.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def __call__(
        self, function: Callable[..., list[Tensor]], settings: tuple, tensors: Tensors
    ) -> list[Tensor]:
        first: Any = tensors[0]
        sizes = [t if t is None else (t.shape, t.dtype) for t in tensors]
        kind = function, settings, first.device, *sizes
        with self.turn(first.device):
            if (graph := self._graphs.get(kind)) is None and self._has_earned_one(kind):
                graph = self._graphs[kind] = _Graph(function, tensors, settings)
            return graph(tensors) if graph else function(*settings, *tensors)

    @contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        """Come after every earlier caller, whose stream may still be at work on shared memory."""
        with self._lock:
            if device.type == "cuda":
                before, self._stream = self._stream, torch.cuda.current_stream(device)
                if before is not None and before != self._stream:
                    self._stream.wait_stream(before)
            yield

    def may_replay(self, x: Tensor) -> bool:
        """Whether calls whose first tensor is like `x` have a graph, or can still get one."""
        graphs: list[Any] = list(self._graphs.values())
        return len(graphs) < MOST_GRAPHS or any(each.own[0].shape == x.shape for each in graphs)

    def _has_earned_one(self, kind: Hashable) -> bool:
        if len(self._calls) >= _COUNTED_KINDS:
            self._calls.clear()
        self._calls[kind] += 1
        return self._calls[kind] > PLAIN_CALLS and len(self._graphs) < MOST_GRAPHS
