"""The CSV of finished runs, which lets a sweep resume and several sweeps share their work."""

import csv
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

from filelock import FileLock, Timeout

from carnet.errors import CarnetError
from carnet.paper.files import cache_folder
from carnet.paper.protocol import Benchmark
from carnet.paper.runs import (
    FitFunction,
    Measurements,
    RunRecord,
    execute,
    fit_carnet,
    identity,
    resolved,
)
from carnet.paper.settings import RunSettings
from carnet.training.atomic import replacing

COLUMNS = [
    *(field.name for field in fields(RunSettings)),
    "data_sha256",
    "carnet_version",
    *(field.name for field in fields(Measurements)),
]
_OPTIONAL = {"steps_per_epoch": "0"}  # files that carnet 0.1.0 wrote lack this column


class Ledger:
    """One row for each finished run. Any number of processes may use one file at once."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def rows(self) -> list[dict[str, str]]:
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            header = file.readline().rstrip().split(",")
            if header not in (COLUMNS, [name for name in COLUMNS if name not in _OPTIONAL]):
                raise self._foreign("does not have the columns of a results file")
            rows = [_OPTIONAL | row for row in csv.DictReader(file, header)]
        for number, row in enumerate(rows, start=1):
            try:
                _measured(row)
            except (TypeError, ValueError):
                raise self._foreign(f"has a damaged record in row {number}") from None
        return rows

    def add(self, *runs: RunRecord) -> None:
        """Rewrite the file whole, so that an interruption cannot leave half a row."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock("writing"):
            rows = [*self.rows(), *(run.row() for run in runs)]
            with (
                replacing(self.path) as partial,
                partial.open("w", newline="", encoding="utf-8") as file,
            ):
                writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)

    def check(self) -> None:
        """Fail before a training, not after it, if the file is foreign or cannot be written."""
        self.add()

    def find(self, settings: RunSettings, data: Benchmark) -> RunRecord | None:
        """The latest record of these very settings on this very data."""
        settings = resolved(settings)
        wanted = identity(settings, data.sha256)
        for row in reversed(self.rows()):
            if all(row[name] == str(value) for name, value in wanted.items()):
                return RunRecord(settings, data.sha256, _measured(row))
        return None

    def complete(
        self, planned: Iterable[RunSettings], data: Benchmark, fit: FitFunction = fit_carnet
    ) -> Iterator[RunRecord]:
        """Yield a record for each planned run, training only those not on record.

        A run that another process is training is put off to the end, and then waited for.
        """
        self.check()
        waiting = []
        for settings in planned:
            try:
                yield self._obtain(settings, data, fit, wait=False)
            except Timeout:
                waiting.append(settings)
        for settings in waiting:
            yield self._obtain(settings, data, fit, wait=True)

    def _obtain(
        self, settings: RunSettings, data: Benchmark, fit: FitFunction, *, wait: bool
    ) -> RunRecord:
        with self._lock(repr(resolved(settings))).acquire(blocking=wait):
            run = self.find(settings, data)
            if run is None:
                run = execute(settings, data, fit)
                self.add(run)
            return run

    def _lock(self, purpose: str) -> FileLock:
        name = hashlib.sha256(f"{self.path!r} {purpose}".encode()).hexdigest()[:32]
        return FileLock(cache_folder() / "locks" / name)

    def _foreign(self, fault: str) -> CarnetError:
        return CarnetError(f"{self.path} {fault}. Mend it, or name another file with --results.")


def _measured(row: dict[str, str]) -> Measurements:
    if None in row or None in row.values():
        raise ValueError("wrong number of cells")
    return Measurements(
        **{name: kind(row[name]) for name, kind in get_type_hints(Measurements).items()}
    )
