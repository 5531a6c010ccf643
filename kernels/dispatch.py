"""Chooses between a Triton kernel and its PyTorch twin, and launches kernels."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from carnet.kernels.checking import selfcheck, variants
from carnet.kernels.language import triton

P = ParamSpec("P")
R = TypeVar("R")

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Supervisor = Callable[["Operation", tuple, dict[str, Any]], Any]

_forced: bool | None = None
_supervisor: Supervisor = selfcheck.run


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


@contextmanager
def supervised(supervisor: Supervisor) -> Iterator[None]:
    """Let `supervisor(operation, args, kwargs)` run the launchers, in place of the self-check."""
    global _supervisor
    before, _supervisor = _supervisor, supervisor
    try:
        yield
    finally:
        _supervisor = before


def unchecked(operation: "Operation", args: tuple, kwargs: dict[str, Any]) -> Any:
    """The supervisor that just runs the launcher."""
    return operation.launcher(*args, **kwargs)


def _on_triton(first: Any) -> bool:
    kernels = implementation(first.device)[0] == "triton" if _forced is None else _forced
    return kernels and first.dtype in KERNEL_DTYPES


class Operation(Generic[P, R]):
    """A launcher and its twin. `launches(first argument)` decides which one runs.

    The two must return, and write to their arguments, the same numbers. Where a result holds
    partial sums, `finish` adds them up for that comparison. A launcher only allocates and launches,
    so that it can be rehearsed.
    """

    def __init__(
        self,
        launcher: Callable[P, R],
        twin: Callable[P, R],
        finish: Callable[[R], Any] = lambda result: result,
        launches: Callable[[Any], bool] = _on_triton,
    ) -> None:
        self.launcher, self.twin, self.finish, self.launches = launcher, twin, finish, launches
        self.__doc__ = twin.__doc__

    @functools.cached_property
    def name(self) -> str:
        """What the launcher's module calls this operation, as in `norm.norm_backward`."""
        module = sys.modules[self.launcher.__module__]
        names = (name for name, value in vars(module).items() if value is self)
        return f"{module.__name__.rpartition('.')[2]}.{next(names, self.launcher.__name__)}"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        if not self.launches(first):
            return self.twin(*args, **kwargs)
        with torch.cuda.device(first.device.index if first.device.type == "cuda" else -1):
            return _supervisor(self, args, kwargs)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Start `kernel` on the current stream. Only the grid's first axis may follow the data."""
    if (rehearsed := variants.dry_run.variants) is not None:
        rehearsed.append(variants.of_triton(kernel, args, options))
    else:
        _start(kernel, grid, args, options)


def _start(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> None:
    kernel[grid](*args, **options)


@contextmanager
def intercepted(start: Callable[[Any, tuple, tuple, dict[str, Any]], None]) -> Iterator[None]:
    """Hand each launch to `start` instead of running it, to compile or count without a GPU."""
    global _start
    before, _start = _start, start  # type: ignore[assignment]
    try:
        with forced(kernels=True), supervised(unchecked):
            yield
    finally:
        _start = before


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype of statistics and sums for activations of `dtype`."""
    return torch.promote_types(dtype, torch.float32)
