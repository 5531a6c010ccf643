"""Runs beside the authors' log, as JSON objects or a table."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Table

from carnet.paper.runs import RunRecord
from carnet.paper.settings import horizons, published

SCORES = ("mse", "mae", "authors_mse", "authors_mae")


def compared(run: RunRecord) -> dict[str, Any]:
    """The run's record, and the authors' scores at its horizon (None where their log has none)."""
    mse, mae = published(run.settings.dataset, run.settings.horizon) or (None, None)
    return run.row() | {"authors_mse": mse, "authors_mae": mae}


def means(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    """Mean scores by dataset. Only a mean of all four horizons is given."""
    found = {}
    for name in dict.fromkeys(row["dataset"] for row in rows):
        own = [row for row in rows if row["dataset"] == name]
        if len(own) == len(horizons(name)):
            columns = {score: [row[score] for row in own] for score in SCORES}
            found[name] = {k: None if None in v else fmean(v) for k, v in columns.items()}
    return found


def table(rows: Sequence[dict[str, Any]]) -> Table:
    drawn = Table("Dataset", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in ("Horizon", "MSE", "MAE", "Authors' MSE", "Authors' MAE", "Epochs", "Seconds"):
        drawn.add_column(header, justify="right")
    drawn.collapse_padding = True
    averages = means(rows)
    for row in rows:
        name, effort = row["dataset"], (str(row["epochs"]), f"{row['seconds']:.0f}")
        drawn.add_row(name, str(row["horizon"]), *_scores(row), *effort)
        if name in averages and row["horizon"] == horizons(name)[-1]:
            drawn.add_row(name, "mean", *_scores(averages[name]), style="bold", end_section=True)
    return drawn


def _scores(row: dict[str, Any]) -> list[str]:
    return ["-" if row[score] is None else f"{row[score]:.3f}" for score in SCORES]
