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
    for key, runs in (results if setting == "variant" else _named(results)).groupby(
        keys, sort=False
    ):
        scores = runs.set_index("horizon")[SCORES].reindex(horizons)
        scores.loc["mean"] = scores.mean(skipna=False)
        cells = ["not run" if row.isna().any() else pair(row) for _, row in scores.iterrows()]
        rows.append([*key, f"{runs['learning_rate'].iloc[0]:g}", *cells])
    header = [*keys, "learning rate", *(f"H={horizon}" for horizon in horizons), "mean"]
    return _title(results, "test MSE / MAE") + markdown(header, rows)


def spread(results: pd.DataFrame, setting: str | None) -> str:
    """Mean and sample standard deviation over the values of `setting`."""
    rows = []
    for horizon, models in _named(results).groupby("horizon", sort=False):
        means = models.groupby("model", sort=False)["mse"].mean()
        for model, runs in models.groupby("model", sort=False):
            scores = [f"{runs[score].mean():.4f} ± {runs[score].std():.4f}" for score in SCORES]
            change = f"{means[model] / means.iloc[0] - 1:+.1%}"
            rate = f"{runs['learning_rate'].iloc[0]:g}"
            rows.append([model, horizon, rate, len(runs), *scores, change])
    header = ["model", "horizon", "learning rate", f"{setting}s", "MSE", "MAE", "MSE against first"]
    return _title(results, "test mean ± standard deviation") + markdown(header, rows)


def efficiency(results: pd.DataFrame, setting: str | None) -> str:
    header = ["model", "horizon", "parameters", "batch", "seconds an epoch", "MSE / MAE"]
    rows = []
    for run in _named(results).itertuples():
        cost = [f"{run.parameters:,}", run.batch_size, f"{run.epoch_seconds:.2f}"]
        rows.append([run.model, run.horizon, *cost, pair([run.mse, run.mae])])
    return _title(results, "size, training time and test error") + markdown(header, rows)


def _title(results: pd.DataFrame, text: str) -> str:
    return f"{results['dataset'].iloc[0]}: {text}\n\n"


def _named(results: pd.DataFrame) -> pd.DataFrame:
    """An ablation goes by its own name."""
    full = results["variant"] == "full"
    return results.assign(model=results["model"].where(full, results["variant"]))
