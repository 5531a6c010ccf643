"""Markdown tables of a study's CSV."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

SCORES = ["mse", "mae"]


def markdown(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def pair(scores: Iterable[float], form: str = ".3f") -> str:
    return " / ".join(format(score, form) for score in scores)


def comparison(results: pd.DataFrame, setting: str | None) -> str:
    """A row for each model and value of `setting`, and a column for each horizon."""
    keys = ["model", setting] if setting else ["model"]
    horizons = sorted(results["horizon"].unique())
    rows = []
    for key, runs in results.groupby(keys, sort=False):
        scores = runs.set_index("horizon")[SCORES].reindex(horizons)
        scores.loc["mean"] = scores.mean(skipna=False)
        cells = ["not run" if row.isna().any() else pair(row) for _, row in scores.iterrows()]
        rows.append([*key, f"{runs['learning_rate'].iloc[0]:g}", *cells])
    header = [*keys, "learning rate", *(f"H={horizon}" for horizon in horizons), "mean"]
    return _title(results, "test MSE / MAE") + markdown(header, rows)


def spread(results: pd.DataFrame, setting: str | None) -> str:
    """Mean and sample standard deviation over the values of `setting`."""
    rows = [
        [*key, len(runs), *(f"{runs[s].mean():.4f} ± {runs[s].std():.4f}" for s in SCORES)]
        for key, runs in results.groupby(["model", "horizon"], sort=False)
    ]
    header = ["model", "horizon", f"{setting}s", "MSE", "MAE"]
    return _title(results, "test mean ± standard deviation") + markdown(header, rows)


def efficiency(results: pd.DataFrame, setting: str | None) -> str:
    header = ["model", "horizon", "parameters", "batch", "seconds an epoch", "MSE / MAE"]
    rows = []
    for run in results.itertuples():
        cost = [f"{run.parameters:,}", run.batch_size, f"{run.epoch_seconds:.2f}"]
        rows.append([run.model, run.horizon, *cost, pair([run.mse, run.mae])])
    return _title(results, "size, training time and test error") + markdown(header, rows)


def _title(results: pd.DataFrame, text: str) -> str:
    return f"{results['dataset'].iloc[0]}: {text}\n\n"
