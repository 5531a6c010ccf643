"""Run a list of jobs, dataset by dataset, and say how it goes."""

import sys
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from carnet.errors import CarnetError
from carnet.paper.datasets import DATASETS, dataset_named
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load
from carnet.paper.runs import Run, execute
from carnet.paper.settings import Job, authors_job, horizons


class Sweep(NamedTuple):
    """The finished runs, and for each dataset that could not be had, why."""

    runs: list[Run]
    missing: dict[str, str]


def authors_jobs(dataset: str, horizon: int | None) -> list[Job]:
    """The authors' runs for one dataset or `all`, at one horizon or all four."""
    if dataset.lower() != "all":
        name = dataset_named(dataset).name
        return [authors_job(name, h) for h in (horizons(name) if horizon is None else [horizon])]
    jobs = [authors_job(name, h) for name in DATASETS for h in horizons(name)]
    chosen = [job for job in jobs if horizon in (None, job.horizon)]
    if not chosen:
        known = ", ".join(map(str, sorted({job.horizon for job in jobs})))
        raise CarnetError(f"The paper has no run at horizon {horizon}. Choose from {known}.")
    return chosen


def single(job: Job, ledger: Ledger | None) -> Sweep:
    """Train one job, even if it is on record."""
    data = load(DATASETS[job.dataset])
    if ledger:
        ledger.check()
    run = execute(job, data)
    if ledger:
        ledger.add(run)
    return Sweep([run], {})


def sweep(jobs: Sequence[Job], ledger: Ledger) -> Sweep:
    """Complete the jobs. A dataset that cannot be had is passed over, unless it is the only one."""
    print(f"Runs are recorded in {ledger.path}, and not trained again.", file=sys.stderr)
    done = Sweep([], {})
    for name, group in groupby(jobs, lambda job: job.dataset):
        try:
            data = load(DATASETS[name])
        except CarnetError as error:
            if all(job.dataset == name for job in jobs):
                raise
            done.missing[name] = str(error)
            continue
        runs = []
        for run in ledger.complete(group, data):
            announce(run)
            runs.append(run)
        done.runs.extend(sorted(runs, key=lambda run: run.job.horizon))
    return done


def announce(run: Run) -> None:
    job, outcome = run.job, run.outcome
    print(
        f"{job.model} on {job.dataset} at {job.horizon}: "
        f"MSE {outcome.mse:.3f}, MAE {outcome.mae:.3f}",
        file=sys.stderr,
    )
