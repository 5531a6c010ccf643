"""Nobody can test every card and compiler, so each compiled kernel is checked at its first use.

The check works on copies. A kernel that fails it never touches the caller's tensors, and its twin
takes its place for the rest of the process.
"""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from carnet.errors import CarnetError
from carnet.kernels.cards import free_gpu_memory, is_capturing
from carnet.kernels.checking import arguments
from carnet.kernels.checking.agreement import Call, cell_gap, outcomes
from carnet.kernels.checking.variants import dry_run, rehearse
from carnet.kernels.language import triton

if TYPE_CHECKING:
    from carnet.kernels.dispatch import Operation

# A check holds this many times the bytes of a call: copies, float64, and the twins' temporaries.
_ROOM = 16
_SHARES = (1 / 4096, 1 / 512, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4)  # of the samples, for a slice
_SIGNATURES = 2**14
_HOST = torch.device("cpu")

# What is wrong with an operation on a device, or "". Signatures are quick, and variants are few.
_by_signature: dict[Hashable, str] = {}
_by_variants: dict[Hashable, str] = {}
_lock = threading.RLock()
_strict = False


@contextmanager
def strict() -> Iterator[None]:
    """Raise CarnetError wherever a kernel would give way, so that no benchmark times a twin."""
    global _strict
    before, _strict = _strict, True
    try:
        yield
    finally:
        _strict = before


def run(operation: "Operation", args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the launcher of `operation`, or its twin if these kernels have failed their check."""
    if dry_run.variants is not None:  # another operation's launcher is being rehearsed
        return operation.launcher(*args, **kwargs)
    signature = operation, args[0].device, arguments.signature((*args, *kwargs.items()))
    fault = _by_signature.get(signature)
    if fault is None:
        fault = _first_call(operation, Call(args, kwargs), signature)
    if fault and _strict:
        raise CarnetError(fault)
    return (operation.twin if fault else operation.launcher)(*args, **kwargs)


def _first_call(operation: "Operation", call: Call, signature: Hashable) -> str:
    device = call.args[0].device
    key = operation, device, rehearse(operation.launcher, *call)[0]
    with _lock:
        if key not in _by_variants:
            if is_capturing(device):
                return ""
            fault = examine(operation, call)
            if fault is not None:  # otherwise a smaller call may still be checked
                _by_variants[key] = fault
            if fault:
                _report(fault, " Its slower PyTorch twin takes over.")
        if len(_by_signature) >= _SIGNATURES:
            _by_signature.clear()
        return _by_signature.setdefault(signature, _by_variants.get(key, ""))


def _report(message: str, remedy: str = "") -> None:
    if _strict:
        raise CarnetError(message)
    warnings.warn(f"{message}{remedy} Please report this.", RuntimeWarning, stacklevel=2)


@torch.no_grad()
def examine(operation: "Operation", call: Call) -> str | None:
    """What is wrong with the kernels of `call`: "" if nothing, None if they cannot be checked."""
    device = call.args[0].device
    try:
        with torch.autocast(device.type, enabled=False):
            trial = _affordable(operation, call)
            if trial is None:
                return None
            fault = _vote(operation, trial, device if trial is call else _HOST)
    except torch.OutOfMemoryError:
        return None
    except Exception as error:  # not the kernel's, and a twin that fails could not take over
        _report(_sentence(operation, call, f"could not be checked: {error!r}"))
        return None
    return fault and _sentence(operation, call, fault)


def _sentence(operation: "Operation", call: Call, fault: str) -> str:
    device = call.args[0].device
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    versions += f", Triton {triton.__version__}" if triton else ""
    return f"The kernel `{operation.name}` {fault}, in {call.args[0].dtype} on {card} ({versions})."


def _vote(operation: "Operation", call: Call, exact_on: torch.device) -> str:
    """Try `call` as it is and stirred, since a table of zeros hides faults and a tie feigns one."""
    failures = 0
    for turn in range(5):
        trial = arguments.stirred(call, turn, keep_nan=turn % 2 == 0) if turn else call
        if fault := _disagreement(operation, trial, exact_on):
            failures += 1
            if failures == 3:
                return f"disagrees with its twin: {fault}"
            if not _disagreement(operation, trial, exact_on):
                return f"disagrees with its twin now and then: {fault}"
        elif turn and not failures:
            break
    return ""


def _disagreement(operation: "Operation", call: Call, exact_on: torch.device) -> str:
    own = arguments.copied(call)
    try:
        result = own.of(operation.launcher)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as the compiler's
        return f"it raised {error!r}"
    for written in outcomes(operation, call, own, result, exact_on):
        if not (found := cell_gap(written, call.args[0].dtype)).ok:
            return f"{found.name} is off by {found.error:.3g}, where {found.allowed:.3g} is allowed"
    return ""


def _affordable(operation: "Operation", call: Call) -> Call | None:
    """`call`, or if memory is short a slice of it that runs the same kernels."""
    variants, result = rehearse(operation.launcher, *call)
    room = _free_memory(call.args[0].device) / _ROOM
    if arguments.size([call, result]) <= room:
        return call
    for part in (part for share in _SHARES for part in arguments.slices(call, result, share)):
        with suppress(RuntimeError, IndexError, ValueError):  # a wrong guess
            same, smaller = rehearse(operation.launcher, *part)
            if same == variants and arguments.size([part, smaller]) <= room:
                # On the host, a bad index is an exception. On a card it would end the process.
                arguments.widened(part, _HOST).of(operation.twin)
                return part
    return None


def _free_memory(device: torch.device) -> float:
    return free_gpu_memory(device) if device.type == "cuda" else torch.inf
