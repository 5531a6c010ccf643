"""Which compiled kernels a call would run, found by running its launcher with nothing launched."""

import threading
from collections.abc import Callable, Hashable
from inspect import get_annotations
from typing import Any

from torch import Tensor

from carnet.kernels.language import VARYING


class _DryRun(threading.local):
    variants: list[Hashable] | None = None


dry_run = _DryRun()  # while it has `variants`, a launch only adds its own to them


def rehearse(launcher: Callable, args: tuple, kwargs: dict) -> tuple[frozenset, Any]:
    """The variants that `launcher` would run, and its result with nothing written to it."""
    found: list[Hashable] = []
    dry_run.variants = found
    try:
        unwritten = launcher(*args, **kwargs)
    finally:
        dry_run.variants = None
    return frozenset(found), unwritten


def of_triton(kernel: Any, args: tuple, options: dict[str, Any]) -> Hashable:
    """A key that differs wherever Triton would compile `kernel` again."""
    kinds = get_annotations(kernel.fn)
    key: list[Hashable] = [kernel.fn]
    for name, value in sorted((dict(zip(kernel.arg_names, args, strict=False)) | options).items()):
        if name not in kernel.arg_names or "constexpr" in str(kinds.get(name)):
            key.append((name, value))
        elif name in VARYING and isinstance(value, int):
            key.append((name, value >= 2**31))
        else:
            key.append((name, specialisation(value)))
    return tuple(key)


def specialisation(value: Any) -> Hashable:
    """What the choice of a variant sees of an argument that is read at run time."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(specialisation, value))
    if isinstance(value, int):
        return value == 1, value % 16 == 0, value >= 2**31
    return float if isinstance(value, float) else value
