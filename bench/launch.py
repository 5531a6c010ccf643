"""Run a function on real gloo ranks of this machine, for the benchmark and the tests."""

import inspect
import multiprocessing
import os
import pickle
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 300  # seconds after which a rank counts as hung

# Ranks are forks of one process that has done the imports, so they start at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["carnet.forecasting.forecaster", "carnet.cli"])


def launch(count: int, work: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each rank's result of the module-level function `work`, or None for one that was killed."""
    with TemporaryDirectory() as folder:
        task = count, Path(folder), inspect.getfile(work), work.__name__, arguments
        ranks = [_context.Process(target=_serve, args=(rank, *task)) for rank in range(count)]
        for process in ranks:
            process.start()
        try:
            deadline = time.monotonic() + PATIENCE
            for process in ranks:
                process.join(deadline - time.monotonic())
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        if any(code is None or code > 0 for code in codes):
            raise RuntimeError(f"The ranks ended with {codes}, where None is a hang.")
        results = [Path(folder, str(rank)) for rank in range(count)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _serve(rank: int, count: int, folder: Path, file: str, name: str, arguments: tuple) -> None:
    os.environ.update(LOOPBACK, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    work = runpy.run_path(file)[name]  # by path, since a test module has no importable name
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=count)
    (folder / str(rank)).write_bytes(pickle.dumps(work(*arguments)))
