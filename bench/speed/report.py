"""Tables and plots, made from the CSV alone."""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench.speed.shapes import TUNED

COLOURS = {"fused": "C0", "yardstick": "C1", "eager": "C2", "attention": "C3"}
COLOURS |= {"fused-bf16": "C9", "module": "C4"}
RACES = {"step": "training step", "forward": "forward", "score": "scoring", "loop": "own loop"}


def latest(path: Path, *keys: str) -> pd.DataFrame:
    """The rows of the last run for each value of `keys`, so that no line mixes two runs."""
    rows = pd.read_csv(path, keep_default_na=False, na_values={"value": ["nan"]})
    return rows[rows["run"] == rows.groupby(list(keys))["run"].transform("max")]


def number(value: float) -> str:
    return "" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(rows: pd.DataFrame, *index: str) -> str:
    wide = rows.pivot_table("value", list(index), "metric", sort=False)
    lines = [[*index, *wide.columns], ["---"] * len(index) + ["---:"] * wide.shape[1]]
    lines += [[*key, *map(number, values)] for key, values in wide.iterrows()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _means(rows: pd.DataFrame) -> list[str]:
    ratios = rows[rows["metric"].str.startswith("speed") & rows["shape"].isin(list(TUNED))]
    return [
        f"{name}, {metric}: {geometric_mean(own['value']):.2f} in geometric mean over "
        f"{', '.join(own['shape'])}."
        for (name, metric), own in ratios.groupby(["contender", "metric"], sort=False)
    ]


def _bars(rows: pd.DataFrame, path: Path) -> None:
    groups = rows.groupby(["card", "part"], sort=False)
    figure = Figure(figsize=(11, 2.8 * len(groups)), layout="constrained")
    column = figure.subplots(len(groups), squeeze=False)[:, 0]
    for axes, ((card, part), own) in zip(column, groups, strict=True):
        times = own.pivot_table("value", "shape", "contender", sort=False)
        peer = next(name for name in ("yardstick", "eager", *times) if name in times)
        width, places = 0.8 / times.shape[1], np.arange(len(times))
        for index, name in enumerate(times):
            at = places - 0.4 + width * (index + 0.5)
            bars = axes.bar(at, times[peer] / times[name], width, label=name, color=COLOURS[name])
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.set_xticks(places, times.index, fontsize=9)
        axes.set(title=f"{RACES[part]} on {card}", ylabel=f"speed against {peer}")
        axes.margins(y=0.12)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def report(path: Path) -> list[Path]:
    """Write Markdown tables and a plot beside the CSV of `bench.speed`, and return their paths."""
    rows, blocks = latest(path, "card", "part", "shape"), []
    for (card, part), own in rows.groupby(["card", "part"], sort=False):
        last, totals, detail = own.iloc[-1], own[own["kernel"] == ""], own[own["kernel"] != ""]
        blocks += [
            f"## {part} on {card}",
            f"torch {last['torch']}, Triton {last['triton']}, Python {last['python']}",
            _table(totals, "shape", "contender"),
            *_means(totals),
        ]
        if len(detail):
            blocks.append(_table(detail, "shape", "contender", "kernel"))
    written = [path.with_suffix(".md")]
    written[0].write_text("\n\n".join(blocks) + "\n")
    times = rows[rows["part"].isin(list(RACES)) & (rows["metric"] == "ms")]
    if len(times):
        written.append(path.with_suffix(".png"))
        _bars(times, written[1])
    return written


def slope(points: pd.DataFrame, start: int) -> float:
    """The least-squares slope of log value against log C, from C = `start` up, or NaN."""
    tail = points[points["shape"] >= start]
    return (
        np.polyfit(np.log(tail["shape"]), np.log(tail["value"]), 1)[0] if len(tail) > 1 else np.nan
    )


def curves(rows: pd.DataFrame, start: int, path: Path) -> None:
    """Log-log plots of time and memory against C, which the column `shape` holds."""
    figure = Figure(figsize=(11, 8), layout="constrained")
    figure.suptitle(f"{rows['card'].iloc[0]}. Slopes are fitted from C = {start:,} up.")
    for line, metric in zip(figure.subplots(2, 2), ("ms", "peak MiB"), strict=True):
        for axes, part in zip(line, ("forward", "step"), strict=True):
            own = rows[(rows["part"] == part) & (rows["metric"] == metric)]
            for name, points in own.groupby("contender", sort=False):
                fitted = slope(points, start)
                label = name if np.isnan(fitted) else f"{name}, slope {fitted:.2f}"
                axes.loglog(points["shape"], points["value"], "o-", label=label, c=COLOURS[name])
            axes.set(title=RACES[part], xlabel="channels", ylabel=metric)
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path)
