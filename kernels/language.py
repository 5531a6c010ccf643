"""Triton where it is installed, and inert decorators where it is not, so the twins still import."""

import inspect
import os
from collections.abc import Callable
from typing import Any

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

__all__ = ["DEPENDENT", "begin", "cdiv", "jit", "kernel", "power_of_two", "tl", "triton"]

# Programmatic dependent launch (sm_90 and later) starts a kernel while the one before it ends.
# It is off unless asked for, because no card has yet shown it to be right.
DEPENDENT = os.environ.get("CARNET_DEPENDENT_LAUNCH") == "1"
_DEPENDENT = tl.constexpr(DEPENDENT) if triton else None

# Triton compiles a variant for each integer that is 1 or a multiple of 16. These arguments follow
# the batch size or the channel count, which must not cost a compilation.
VARYING = {
    *("rows", "batch", "channels", "splits", "each", "steps", "size"),
    *("site", "first_sample", "first_channel"),
    *("sample_stride", "step_stride", "channel_stride"),
}


def jit(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call."""
    return triton.jit(function) if triton else function


def kernel(function: Callable[..., None]) -> Any:
    """Mark a function that `dispatch.launch` starts."""
    varying = [name for name in inspect.signature(function).parameters if name in VARYING]
    return triton.jit(function, do_not_specialize=varying) if triton else function


@jit
def begin() -> None:
    """Every kernel's first statement. Under dependent launch, a load before it would be a race."""
    if _DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()
