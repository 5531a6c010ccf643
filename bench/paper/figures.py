"""Figures of a study's CSV."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

METRICS = ("mse", "mae")


def lookback(results: pd.DataFrame, path: Path) -> None:
    figure = _figure(results, "error against look-back")
    for axes, metric in zip(figure.subplots(1, 2), METRICS, strict=True):
        for (model, horizon), runs in results.sort_values("lookback").groupby(["model", "horizon"]):
            axes.plot(runs["lookback"], runs[metric], "o-", label=f"{model}, H={horizon}")
        axes.set(xlabel="look-back (steps)", ylabel=f"test {metric.upper()}")
        axes.set_xticks(results["lookback"].unique())
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def cycle(results: pd.DataFrame, path: Path) -> None:
    horizons = results["horizon"].unique()
    figure = _figure(results, f"error against cycle length, mean of H={_listed(horizons)}")
    for axes, metric in zip(figure.subplots(1, 2), METRICS, strict=True):
        for model, runs in results.groupby("model"):
            means = runs.groupby("cycle")[metric].mean()
            axes.plot(means.index.astype(str), means.to_numpy(), "o-", label=model)
        axes.set(xlabel="cycle length (steps)", ylabel=f"test {metric.upper()}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def efficiency(results: pd.DataFrame, path: Path) -> None:
    horizons = results["horizon"].unique()
    figure = _figure(results, f"error against cost, H={_listed(horizons)}")
    costs = {"parameters": "parameters", "epoch_seconds": "seconds an epoch"}
    means = results.groupby("model", sort=False)[[*costs, "mse"]].mean()
    for axes, cost in zip(figure.subplots(1, 2), costs, strict=True):
        for model, run in means.iterrows():
            axes.plot(run[cost], run["mse"], "*" if model == "CARNet" else "o", ms=10, label=model)
        axes.set(xlabel=costs[cost], ylabel="test MSE", xlim=(0, 1.1 * means[cost].max()))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def forecasts(results: pd.DataFrame, path: Path) -> None:
    windows = results.groupby(["horizon", "origin"])
    figure = _figure(results, "last channel, standardised", height=2.2 * len(windows))
    column = figure.subplots(len(windows), squeeze=False)[:, 0]
    for axes, ((_, origin), window) in zip(column, windows, strict=True):
        truth = window.drop_duplicates("step")
        axes.plot(truth["step"], truth["truth"], color="black", linewidth=1, label="truth")
        for model, points in window.groupby("model"):
            axes.plot(points["step"], points["forecast"], label=model)
        axes.axvline(0, color="grey", linestyle=":")
        axes.set(xlabel=f"steps from row {origin}")
    column[0].legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def _figure(results: pd.DataFrame, title: str, height: float = 3.6) -> Figure:
    figure = Figure(figsize=(10, height), layout="constrained")
    figure.suptitle(f"{results['dataset'].iloc[0]}: {title}")
    return figure


def _listed(horizons: pd.Series) -> str:
    return ", ".join(map(str, horizons))
