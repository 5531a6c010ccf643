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
from carnet.paper.runs import Fit, Outcome, Run, execute, fit_carnet, identity, settled
from carnet.paper.settings import Job
from carnet.training.atomic import replacing

COLUMNS = [
    *(field.name for field in fields(Job)),
    "data_sha256",
    "carnet_version",
    *(field.name for field in fields(Outcome)),
]


class Ledger:
    """One row for each finished run. Any number of processes may use one file at once."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def rows(self) -> list[dict[str, str]]:
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            if file.readline().rstrip().split(",") != COLUMNS:
                raise self._foreign("does not have the columns of a results file")
            rows = list(csv.DictReader(file, COLUMNS))
        for number, row in enumerate(rows, start=1):
            try:
                _outcome(row)
            except (TypeError, ValueError):
                raise self._foreign(f"has a damaged record in row {number}") from None
        return rows

    def add(self, *runs: Run) -> None:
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

    def find(self, job: Job, data: Benchmark) -> Run | None:
        """The latest record of this very job on this very data."""
        job = settled(job)
        wanted = identity(job, data.sha256)
        for row in reversed(self.rows()):
            if all(row[name] == str(value) for name, value in wanted.items()):
                return Run(job, data.sha256, _outcome(row))
        return None

    def complete(
        self, jobs: Iterable[Job], data: Benchmark, fit: Fit = fit_carnet
    ) -> Iterator[Run]:
        """Yield a run for each job, training only those not on record.

        A job that another process is training is put off to the end, and then waited for.
        """
        self.check()
        waiting = []
        for job in jobs:
            try:
                yield self._obtain(job, data, fit, wait=False)
            except Timeout:
                waiting.append(job)
        for job in waiting:
            yield self._obtain(job, data, fit, wait=True)

    def _obtain(self, job: Job, data: Benchmark, fit: Fit, *, wait: bool) -> Run:
        with self._lock(repr(settled(job))).acquire(blocking=wait):
            run = self.find(job, data)
            if run is None:
                run = execute(job, data, fit)
                self.add(run)
            return run

    def _lock(self, purpose: str) -> FileLock:
        name = hashlib.sha256(f"{self.path!r} {purpose}".encode()).hexdigest()[:32]
        return FileLock(cache_folder() / "locks" / name)

    def _foreign(self, fault: str) -> CarnetError:
        return CarnetError(f"{self.path} {fault}. Mend it, or name another file with --results.")


def _outcome(row: dict[str, str]) -> Outcome:
    if None in row or None in row.values():
        raise ValueError("wrong number of cells")
    return Outcome(**{name: kind(row[name]) for name, kind in get_type_hints(Outcome).items()})
