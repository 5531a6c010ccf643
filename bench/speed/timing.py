"""How time and memory are measured."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from bench.speed.contenders import Work
from carnet.errors import CarnetError
from carnet.kernels.checking import selfcheck
from carnet.training.devices import pick_device
from carnet.training.diagnosis import obstacles

K = TypeVar("K")

BURST = 0.03  # seconds of back-to-back calls that make one sample
LEAST_ROUNDS, MOST_ROUNDS = 5, 15
PATIENCE = 2.0  # seconds after which the least rounds are enough

_FOR_GOOD = ExitStack()  # never closed

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop


def without_fallback(device: torch.device) -> AbstractContextManager[None]:
    """Fail now if `device` would run twins, and inside the context if a kernel gives way to one."""
    if reasons := obstacles(device):
        raise CarnetError(f"This would time PyTorch twins, not the kernels: {'; '.join(reasons)}")
    return selfcheck.strict()


@cache
def prepared(name: str = "auto") -> torch.device:
    """The device. On a GPU work leaves the default stream, so graphs warm up where they run."""
    device = pick_device(name)
    if device.type == "cuda":
        _FOR_GOOD.enter_context(without_fallback(device))
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
        x = torch.ones(8, 8, device=device, requires_grad=True)
        torch.addmm(x[0], x, x).sum().backward()  # cuBLAS's workspaces, charged to no contender
    return device


def release() -> None:
    """Drop compiled code, of which one function may have only a few versions, and free memory."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def in_cpu_time(device: torch.device) -> bool:
    """One thread is timed by its CPU time, which other programs disturb less than wall time."""
    return device.type == "cpu" and torch.get_num_threads() == 1


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    """The time of each of `calls` calls in a row, until the device has finished them."""
    clock = time.process_time if in_cpu_time(device) else time.perf_counter
    wait(device)
    start = clock()
    for _ in range(calls):
        work()
    wait(device)
    return (clock() - start) / calls


def captured(work: Work, device: torch.device) -> Work:
    """`work`, once it has run often enough on a GPU to have captured its graph."""
    if device.type == "cuda":
        seconds(work, device, 3)
    return work


def interleaved(works: Mapping[K, Work], device: torch.device) -> dict[K, float]:
    """The median seconds of each of `works`. They take turns, so a drift falls on all alike."""
    once = {key: seconds(captured(work, device), device) for key, work in works.items()}
    calls = {key: max(1, round(BURST / took)) for key, took in once.items()}
    samples: dict[K, list[float]] = {key: [] for key in works}
    deadline = time.perf_counter() + PATIENCE
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for key, work in works.items():
            samples[key].append(seconds(work, device, calls[key]))
    return {key: statistics.median(values) for key, values in samples.items()}


def with_peak(build: Callable[[], Work], device: torch.device) -> tuple[Work, int]:
    """Build work and call it twice. Returns it, and the most bytes that its tensors held."""
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        (work := build())()
        torch.cuda.reset_peak_memory_stats(device)  # the compiler's tuning allocates too
        work()
        return work, torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as trace:
        seconds(work := build(), device, 2)
    assert trace.kineto_results
    changes = [event for event in trace.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return work, max(accumulate(event.nbytes() for event in changes))


def profiled(work: Work, device: torch.device) -> list[tuple[str, float]]:
    """The name and seconds of each kernel in one call. On a CPU they are PyTorch's operators."""
    gpu = device.type == "cuda"
    seconds(captured(work, device), device)
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as trace:
        seconds(work, device)
    return [
        (event.name, event.time_range.elapsed_us() / 1e6)
        for event in trace.events()
        if (event.device_type == DeviceType.CUDA if gpu else event.cpu_parent is None)
    ]


class Peaks(NamedTuple):
    flops: float  # a second, in a large product
    bytes: float  # a second, read and written in a large copy


@cache
def peaks(device: torch.device, dtype: torch.dtype) -> Peaks:
    side, size = (8192, 2**30) if device.type == "cuda" else (1024, 2**27)
    a, out = torch.randn(2, side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, size // 4, device=device)
    works = {0: partial(torch.mm, a, a.T, out=out), 1: partial(target.copy_, source)}
    product, copy = interleaved(works, device).values()
    return Peaks(2 * side**3 / product, 2 * size / copy)
