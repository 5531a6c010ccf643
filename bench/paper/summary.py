"""The headline tables, from the record of runs: each recipe beside what it is measured against."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from bench.paper.models import TQNET_BATCH, stated_settings
from bench.paper.tables import SCORES, markdown, pair
from carnet.cli.reproduce import LONG_LOOKBACK
from carnet.paper.datasets import DATASETS
from carnet.paper.settings import horizons, published

Rows = Sequence[dict[str, str]]
Scores = tuple[float, ...] | None

# Four-horizon mean MSE and MAE that `auto` aims for at look-back 96, and MSE with it left open.
TARGETS = {
    "ETTh1": (0.429, 0.427),
    "ETTh2": (0.370, 0.395),
    "ETTm1": (0.368, 0.378),
    "ETTm2": (0.269, 0.313),
    "Weather": (0.238, 0.262),
}
OPEN_TARGETS = {"ETTm1": (0.345,), "Weather": (0.225,)}

_MACHINE = ("backend", "precision", "device")


def summary(rows: Rows) -> str:
    """Markdown. Only runs on the published files, at the default seed and settings, count."""
    rows = [row for row in rows if row["dataset"] in DATASETS]
    rows = [row for row in rows if DATASETS[row["dataset"]].sha256 in (None, row["data_sha256"])]
    machines = {f"{r['hardware']}, {r['precision']}, threads: {r['threads']}" for r in rows}
    sections = {
        "The paper's recipe": _against_log(rows, "CARNet", DATASETS),
        "`auto` at look-back 96": _against_targets(rows, TARGETS),
        "`auto` with the look-back open": _against_targets(rows, OPEN_TARGETS, LONG_LOOKBACK),
        "TQNet": _against_log(rows, "TQNet", TQNET_BATCH),
    }
    lead = (
        "Test MSE / MAE at seed 2024. Targets are judged at three decimals, and the log's means "
        f"are of its rounded scores. Run on {'; '.join(sorted(machines)) or 'nothing yet'}.\n"
    )
    return lead + "".join(f"\n## {title}\n\n{table}" for title, table in sections.items())


def _against_log(rows: Rows, model: str, datasets: Iterable[str]) -> str:
    lines, absent = [], []
    for name in datasets:
        ours = _scores(rows, model, name)
        if not any(ours):
            absent.append(name)
            continue
        theirs = [published(name, horizon, model) for horizon in horizons(name)]
        labels = [*horizons(name), "**mean**"]
        for label, a, b in zip(labels, [*ours, _mean(ours)], [*theirs, _mean(theirs)], strict=True):
            gap = pair([x - y for x, y in zip(a, b, strict=True)], "+.3f") if a and b else ""
            lines.append([name, label, _cell(a), _cell(b, "none"), gap])
    header = ["Dataset", "Horizon", "Here", "Authors' log", "Difference"]
    return markdown(header, lines) + (f"\nNot run: {', '.join(absent)}.\n" if absent else "")


def _against_targets(rows: Rows, targets: dict[str, Any], other_lookback: int = 0) -> str:
    lines = []
    for name, target in targets.items():
        scores = _scores(rows, "CARNet", name, recipe="auto", other_lookback=other_lookback)
        mean = _mean(scores)
        goals = zip(SCORES, mean or (), target, strict=False)
        missed = [score.upper() for score, got, goal in goals if round(got, 3) > goal]
        verdict = f"missed {' and '.join(missed)}" if missed else "met" if mean else ""
        log = _mean([published(name, horizon) for horizon in horizons(name)])
        lines.append([name, *map(_cell, [*scores, mean, log, target]), verdict])
    columns = [f"H={horizon}" for horizon in horizons("ETTh1")]
    return markdown(["Dataset", *columns, "Mean", "Authors' log", "Target", "Result"], lines)


def _scores(rows: Rows, model: str, dataset: str, **changes: Any) -> list[Scores]:
    """At each horizon, the scores of the latest run of the usual settings with `changes`."""
    found: list[Scores] = []
    for horizon in horizons(dataset):
        settings = replace(stated_settings(model, DATASETS[dataset], horizon), **changes)
        wanted = {
            name: str(value) for name, value in asdict(settings).items() if name not in _MACHINE
        }
        runs = [row for row in rows if wanted.items() <= row.items()]
        found.append(tuple(float(runs[-1][score]) for score in SCORES) if runs else None)
    return found


def _mean(scores: Sequence[Scores]) -> Scores:
    known = [score for score in scores if score]
    return tuple(map(fmean, zip(*known, strict=True))) if len(known) == len(scores) else None


def _cell(scores: Scores, otherwise: str = "not run") -> str:
    return pair(scores) if scores else otherwise
