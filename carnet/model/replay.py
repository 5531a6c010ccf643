"""Repeated work as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

R = TypeVar("R")

_capturing = threading.Lock()  # a capture starts by waiting for the device, which breaks any other


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a dead graph during a capture would break it, and collecting first is slow."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Replayed(Generic[R]):
    """Each call does `work` once: eagerly at first, and then on a GPU by replaying a graph of it.

    `work` takes its inputs from tensors that stay in place, and a replay overwrites its result.
    The eager calls compile the kernels and are real ones, so nothing has to be undone.
    """

    def __init__(self, work: Callable[[], R], device: torch.device, eager_calls: int = 2) -> None:
        self.work, self.device, self.eager_calls = work, device, eager_calls
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> R:
        if self.device.type != "cuda" or self.eager_calls > 0:
            self.eager_calls -= 1
            return self.work()
        with torch.cuda.device(self.device):
            if self.graph is None:
                with _capturing:
                    self.graph = self._capture()
            self.graph.replay()
        return self.result

    def _capture(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.current_stream()
        if stream == torch.cuda.default_stream():  # which cannot be captured
            stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with (
            _no_collection(),
            torch.inference_mode(False),  # or no later capture could update the generator's state
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            torch.inference_mode(inference),
            torch.set_grad_enabled(gradients),
        ):
            self.result = self.work()
        return graph
