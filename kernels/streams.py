"""A second stream, for work that nothing needs at once.

It is real only while a CUDA graph is captured, where it becomes a parallel branch of the graph.
Elsewhere the host cannot keep even one stream busy, so the work runs in place. `record`, `wait`
and `on` are called all the same, which lets the order be traced without a card.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch

from carnet.kernels.cards import is_capturing

R = TypeVar("R")
Stream = torch.cuda.Stream | str

MAIN, SIDE = "main", "side"  # the streams where there is no capture

_of_thread = threading.local()


def record(stream: Stream) -> Any:
    """An event that follows all that `stream` has been given."""
    return object() if isinstance(stream, str) else stream.record_event()


def wait(stream: Stream, event: Any) -> None:
    if not isinstance(stream, str):
        stream.wait_event(event)


def on(stream: Stream) -> AbstractContextManager[Any]:
    return nullcontext() if isinstance(stream, str) else torch.cuda.stream(stream)


def _streams(device: torch.device) -> tuple[Stream, Stream]:
    if not is_capturing(device):
        return MAIN, SIDE
    sides = vars(_of_thread).setdefault("sides", {})
    if device not in sides:
        # PyTorch deals streams from a small pool for each priority. At the usual one, this could
        # be a stream that is in use elsewhere.
        sides[device] = torch.cuda.Stream(device, priority=-1)
    return torch.cuda.current_stream(device), sides[device]


class Aside(Generic[R]):
    """`work(*arguments)` on the second stream, after all that has been launched so far.

    Pass every temporary that it reads as an argument. They are held until `result`, since the
    allocator would otherwise give their memory to the main stream while they are being read.
    """

    def __init__(self, device: torch.device, work: Callable[..., R], *arguments: Any) -> None:
        self._main, side = _streams(device)
        wait(side, record(self._main))
        with on(side):
            self._result = work(*arguments)
        self._done, self._held = record(side), arguments

    def result(self) -> R:
        """What the work returned. The main stream waits for it from here on. Call this once."""
        wait(self._main, self._done)
        result = self._result
        del self._result, self._held
        return result
