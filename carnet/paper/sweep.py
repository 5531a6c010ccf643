"""Complete a list of runs, dataset by dataset, and say how it goes."""

import sys
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from carnet.errors import CarnetError
from carnet.paper.datasets import DATASETS, dataset_named
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load
from carnet.paper.runs import RunRecord, execute
from carnet.paper.settings import RunSettings, authors_settings, horizons


class SweepResult(NamedTuple):
    """The finished runs, and for each dataset that could not be had, why."""

    runs: list[RunRecord]
    missing: dict[str, str]


def authors_runs(dataset: str, horizon: int | None) -> list[RunSettings]:
    """The authors' runs for one dataset or `all`, at one horizon or all four."""
    if dataset.lower() != "all":
        name = dataset_named(dataset).name
        return [
            authors_settings(name, h) for h in (horizons(name) if horizon is None else [horizon])
        ]
    planned = [authors_settings(name, h) for name in DATASETS for h in horizons(name)]
    chosen = [settings for settings in planned if horizon in (None, settings.horizon)]
    if not chosen:
        known = ", ".join(map(str, sorted({settings.horizon for settings in planned})))
        raise CarnetError(f"The paper has no run at horizon {horizon}. Choose from {known}.")
    return chosen


def single(settings: RunSettings, ledger: Ledger | None) -> SweepResult:
    """Train one run, even if it is on record."""
    data = load(DATASETS[settings.dataset])
    if ledger:
        ledger.check()
    run = execute(settings, data)
    if ledger:
        ledger.add(run)
    return SweepResult([run], {})


def sweep(planned: Sequence[RunSettings], ledger: Ledger) -> SweepResult:
    """Complete the runs. A dataset that cannot be had is passed over, unless it is the only one."""
    print(f"Runs are recorded in {ledger.path}, and not trained again.", file=sys.stderr)
    done = SweepResult([], {})
    for name, group in groupby(planned, lambda settings: settings.dataset):
        try:
            data = load(DATASETS[name])
        except CarnetError as error:
            if all(settings.dataset == name for settings in planned):
                raise
            done.missing[name] = str(error)
            continue
        runs = []
        for run in ledger.complete(group, data):
            announce(run)
            runs.append(run)
        done.runs.extend(sorted(runs, key=lambda run: run.settings.horizon))
    return done


def announce(run: RunRecord) -> None:
    settings, measured = run.settings, run.measured
    print(
        f"{settings.model} on {settings.dataset} at {settings.horizon}: "
        f"MSE {measured.mse:.3f}, MAE {measured.mae:.3f}",
        file=sys.stderr,
    )
