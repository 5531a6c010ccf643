"""Compiling in parallel before anything is timed. The compilers' disk caches carry the result."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import torch

from bench.speed.contenders import contender
from bench.speed.shapes import Shape
from bench.speed.timing import prepared, release

MOST_WORKERS = 16  # each holds a context and a batch on the card


def in_parallel(function: Callable, jobs: Sequence[tuple]) -> list[Future]:
    """The finished futures of `function(*job)`, run in fresh processes with a core each."""
    workers = min(os.cpu_count() or 1, MOST_WORKERS)
    with (
        patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"),
        ProcessPoolExecutor(workers, get_context("spawn")) as pool,
    ):
        return [pool.submit(function, *job) for job in jobs]


def _call_once(name: str, task: str, shape: Shape, device: str) -> None:
    built = getattr(contender(name, shape, shape.series(prepared(device))), task)()
    for work in built if isinstance(built, list) else [built]:
        work()
    del built, work
    release()


def compile_ahead(jobs: Sequence[tuple[str, str, Shape]], device: torch.device) -> None:
    """Compile for each (contender, method, shape). A failure here shows again when it is timed."""
    compiling = ("yardstick", "fused") if device.type == "cuda" else ("yardstick",)
    jobs = [job for job in jobs if job[0] in compiling]
    jobs.sort(key=lambda job: (job[0] == "fused", job[1] != "step", -job[2].config.layers))
    futures = in_parallel(_call_once, [(*job, str(device)) for job in jobs])
    for (name, task, shape), future in zip(jobs, futures, strict=True):
        if error := future.exception():
            print(f"{name} {task} {shape.name} did not compile ahead: {error}", file=sys.stderr)
