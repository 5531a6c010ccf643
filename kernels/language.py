"""Triton where it is installed, and inert decorators where it is not, so the twins still import."""

import inspect
from collections.abc import Callable
from typing import Any

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

__all__ = ["cdiv", "jit", "kernel", "power_of_two", "tl", "triton"]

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


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()
