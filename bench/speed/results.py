"""Results as long-format CSV: one value a row, with the card and versions that gave it."""

import csv
import os
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import torch

from carnet.kernels.language import triton
from carnet.training.devices import hardware

FOLDER = Path(os.environ.get("CARNET_RESULTS") or Path(__file__).resolve().parents[1] / "results")


class Result(NamedTuple):
    contender: str
    metric: str  # with its unit
    value: float
    kernel: str = ""  # in a breakdown


class Results:
    """Appends to `path` and prints, row by row, so an interrupted run keeps what it measured."""

    def __init__(self, path: Path, device: torch.device, quiet: bool = False) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.quiet = path, quiet
        card, threads = hardware(device), torch.get_num_threads()
        if device.type == "cpu":
            card += f", {threads} thread{'s' * (threads > 1)}"
        self.context = {
            "card": card,
            "torch": torch.__version__,
            "triton": triton.__version__ if triton else "",
            "python": platform.python_version(),
            "run": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }

    def add(self, part: str, shape: str, result: Result) -> None:
        value = f"{result.value:.6g}"
        row = {"part": part, "shape": shape, **result._asdict(), "value": value, **self.context}
        with self.path.open("a", newline="") as file:
            writer = csv.DictWriter(file, list(row), lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)
        if not result.kernel and not self.quiet:
            print(
                f"{part:8} {shape:12} {result.contender:10} {value:>10} {result.metric}", flush=True
            )


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """`rows` as lines of text, with the first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
