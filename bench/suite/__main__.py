"""Score the default forecaster on a folder of tasks, on one thread, beside the folder's peers.

    python -m bench.suite FOLDER [--task NAME]... [--ablations] [--new-series] [--warm-start]

Rows are written to --out as they come, in the format of peers.csv.
"""

import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer

from bench.suite import studies
from bench.suite.tasks import read_tasks

RESULTS = Path(__file__).resolve().parents[1] / "results" / "suite.csv"
DEFAULT = "carnet"


def summary(rows: pd.DataFrame, peer: str) -> pd.DataFrame:
    """Each model's loss against the `peer`'s over the tasks that both have, and its times."""
    losses = rows.pivot(index="task", columns="model", values="sql")
    ratios, models = losses.div(losses[peer], axis=0), rows.groupby("model")
    table = {
        "tasks": ratios.count(),
        f"loss / {peer}": np.exp(np.log(ratios).mean()),
        "worst": ratios.max(),
        "won": (ratios < 1).sum(),
        "bands at 72-88%": models.held_80.agg(lambda held: held.between(0.72, 0.88).sum()),
        "fit s, mean": models.fit_cpu_s.mean(),
        "fit s, worst": models.fit_cpu_s.max(),
        "forecast s": models.predict_cpu_s.agg(lambda seconds: np.exp(np.log(seconds).mean())),
    }
    return pd.DataFrame(table).reindex(rows.model.unique())


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    task: Annotated[list[str] | None, typer.Option(help="Only these tasks.")] = None,
    ablations: Annotated[bool, typer.Option(help="Also score parts of each model.")] = False,
    new_series: Annotated[bool, typer.Option(help="Also hold series out of the fit.")] = False,
    warm_start: Annotated[bool, typer.Option(help="Also go on from an earlier fit.")] = False,
    peer: Annotated[
        str, typer.Option(help="The model of peers.csv to compare with.")
    ] = "chronos-2",
    seed: int = 2024,
    out: Path = RESULTS,
) -> None:
    rows: list[studies.Row] = []
    for each in read_tasks(folder, task):
        with warnings.catch_warnings(action="ignore"):
            forecaster, seconds = studies.fitted(each, each.before(each.cutoffs[0]), seed)
            found = [studies.scored(DEFAULT, each, forecaster, seconds)]
            found += studies.ablations(each, forecaster) if ablations else ()
            found += studies.new_series(each, forecaster, seed) if new_series else ()
            found += studies.warm_start(each, seed) if warm_start else ()
        print(
            "{task}: loss {sql:.4f}, band {held_80:.0%}, fit {fit_cpu_s:.0f} s".format(**found[0]),
            flush=True,
        )
        rows += found
        pd.DataFrame(rows).round(4).to_csv(out, index=False)
    table = pd.DataFrame(rows)
    if (folder / "peers.csv").exists():
        peers = pd.read_csv(folder / "peers.csv")
        table = pd.concat([table, peers[peers.task.isin(table.task)]])
    print(summary(table, peer if peer in set(table.model) else DEFAULT).round(3).to_string())


if __name__ == "__main__":
    torch.set_num_threads(1)
    typer.run(main)
