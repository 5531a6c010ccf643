"""Chooses between a Triton kernel and its PyTorch twin, and launches kernels."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from carnet.kernels.language import triton

P = ParamSpec("P")
R = TypeVar("R")

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_forced: bool | None = None


@functools.cache
def implementation(device: torch.device) -> tuple[str, str]:
    """What the Triton operations run as on `device`, "triton" or "twin", and why."""
    if device.type != "cuda" or torch.version.hip:
        return "twin", "the device is not an NVIDIA GPU"
    if triton is None:
        return "twin", "Triton is not installed"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return "twin", f"sm_{major}{minor} is older than Ampere"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's driver module
    except Exception as error:
        return "twin", f"Triton cannot start; it needs a C compiler and Python's headers: {error}"
    return "triton", f"Triton {triton.__version__} on sm_{major}{minor}"


@contextmanager
def forced(*, kernels: bool) -> Iterator[None]:
    """Use the kernels, or the twins, whatever the device. CPU tensors need Triton's interpreter."""
    global _forced
    before, _forced = _forced, kernels
    try:
        yield
    finally:
        _forced = before


class Operation(Generic[P, R]):
    """A launcher and its twin. The first argument's device and dtype decide which one runs."""

    def __init__(self, launcher: Callable[P, R], twin: Callable[P, R]) -> None:
        self.launcher, self.twin = launcher, twin
        self.__doc__ = twin.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        kernels = _forced
        if kernels is None:
            kernels = implementation(first.device)[0] == "triton" and first.dtype in KERNEL_DTYPES
        if not kernels:
            return self.twin(*args, **kwargs)
        with torch.cuda.device(first.device.index if first.device.type == "cuda" else -1):
            return self.launcher(*args, **kwargs)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Start `kernel` on the current stream. Only the grid's first axis may follow the data."""
    _start(kernel, grid, args, options)


def _start(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> None:
    kernel[grid](*args, **options)


@contextmanager
def intercepted(start: Callable[[Any, tuple, tuple, dict[str, Any]], None]) -> Iterator[None]:
    """Hand each launch to `start` instead of running it, to compile or count without a GPU."""
    global _start
    before, _start = _start, start  # type: ignore[assignment]
    try:
        with forced(kernels=True):
            yield
    finally:
        _start = before


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype of statistics and sums for activations of `dtype`."""
    return torch.promote_types(dtype, torch.float32)
