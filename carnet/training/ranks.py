"""The processes of a torch.distributed job: joining them, exchanging, and failing together.

carnet talks over a group of its own. A rank that fails leaves its reason in the group's store and
closes the group, which ends the others' waiting and leaves the caller's groups as they were.
"""

import atexit
import os
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from carnet.errors import CarnetError

T = TypeVar("T")

_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # ours, by the default group


class LostRankError(CarnetError):
    """Another rank failed, was killed or cannot be reached."""


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def join() -> None:
    """Start the default group if this is one of several processes that torchrun launched."""
    launched = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if launched and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group(_backend())
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def together(wanted: bool = True) -> AbstractContextManager[None]:
    """A block that every rank enters, and that raises on all of them if it raises on one."""
    return _together() if wanted and count() > 1 else nullcontext()


@contextmanager
def _together() -> Iterator[None]:
    try:
        if dist.group.WORLD not in _groups:
            _groups[dist.group.WORLD] = dist.new_group(backend=_backend())
            add(torch.zeros(1))  # nobody may close it while another is still connecting
        yield
        add(torch.zeros(1))
    except BaseException as error:
        if dist.group.WORLD in _groups:
            cause = str(error) if isinstance(error, CarnetError | OSError) else repr(error)
            _first_reason(f"Rank {rank()} stopped: {cause}")
            _groups[dist.group.WORLD].abort()
            dist.destroy_process_group(_groups.pop(dist.group.WORLD))
        raise


def add(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over the ranks."""
    _call(dist.all_reduce, tensor)
    return tensor


def stack(tensor: Tensor) -> Tensor:
    """Every rank's `tensor`, along a new first axis."""
    stacked = tensor.new_empty(count(), *tensor.shape)
    _call(dist.all_gather, list(stacked), tensor)
    return stacked


def copy_first(tensor: Tensor) -> None:
    """Replace `tensor` by rank 0's."""
    _call(dist.broadcast, tensor, 0)


def collect(value: T) -> list[T]:
    """Every rank's `value`."""
    values = [value] * count()
    if len(values) > 1:
        _call(dist.all_gather_object, values, value)
    return values


def from_first(make: Callable[[], T]) -> T:
    """The result of `make`, which only rank 0 calls."""
    box: list[Any] = [make() if rank() == 0 else None]
    if count() > 1:
        _call(dist.broadcast_object_list, box, 0)
    return box[0]


def agree(**given: object) -> None:
    """Refuse to go on unless every rank was given the same: arrays, tuples, or what has a repr."""
    if count() == 1:
        return
    first, *others = collect({name: _checksum(value) for name, value in given.items()})
    for number, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            raise CarnetError(
                f"Ranks 0 and {number} differ in their {differing[0].replace('_', ' ')}. Give "
                "every rank the whole of the same data and settings; carnet does the splitting."
            )


def _checksum(value: object, total: int = 0) -> int:
    if isinstance(value, np.ndarray):
        for block in np.array_split(value, 1 + value.nbytes // 2**24):
            total = zlib.crc32(block.tobytes(), total)
    elif isinstance(value, tuple):
        for part in value:
            total = _checksum(part, total)
    else:
        total = zlib.crc32(repr(value).encode(), total)
    return total


def _backend() -> str:
    on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if on_gpus else "gloo"


def _call(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments, group=_groups[dist.group.WORLD])
    except RuntimeError as error:
        traceback.clear_frames(error.__traceback__)  # they would keep the group's sockets open
        lost = (
            "Another rank was killed or cannot be reached. Start the job again; a fit goes on "
            "from its last epoch with --resume, or in Python with the same checkpoint."
        )
        raise LostRankError(_first_reason(lost)) from error


def _first_reason(reason: str) -> str:
    """Offer `reason` for the job's end, and return the first that any rank offered."""
    with suppress(RuntimeError):  # the store may have gone with its rank
        store = _groups[dist.group.WORLD].get_group_store()
        return store.compare_set("failure", "", reason.encode(errors="replace")).decode()
    return reason
