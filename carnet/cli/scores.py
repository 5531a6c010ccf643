"""A backtest's scores as a table for people, and as JSON for programs."""

import json
import math
from typing import Any

import numpy as np
import pandas as pd

from carnet.data.notes import counted, listed
from carnet.errors import CarnetError
from carnet.forecasting.backtesting import Backtest
from carnet.forecasting.presentation.reporting import compare, readable

_MOST_ROWS, _LONGEST_NAME = 20, 32
_HEADINGS = {
    "mae": "MAE",
    "rmse": "RMSE",
    "wape": "WAPE",
    "mase": "MASE",
    "bias": "bias",
    "quantile_loss": "quantile loss",
}


def check(result: Backtest) -> list[str]:
    """Notes on the series that could not be scored. It is an error if none could."""
    names = np.array(result.windows.panel.channels, object)
    unscored = names[result.errors[0].count.sum(1) == 0]
    cause = "no value to compare in the tested rows"
    if len(unscored) == len(names):
        raise CarnetError(
            f"Nothing can be scored: every target ({listed(names)}) has {cause}. Test other rows "
            "with --n-windows."
        )
    constant = names[result.windows.unit == 0]
    notes = {
        f"Left {{}} out of the scores: {cause}.": unscored,
        "No MASE or standardised error for {}: constant or empty in the fit.": constant,
    }
    return [text.format(listed(which)) for text, which in notes.items() if len(which)]


def as_text(result: Backtest, by_step: bool) -> str:
    """The worst series or each step, and the total. The baseline's figures are in brackets."""
    metrics, total = result.metrics, result.metrics.iloc[-1]
    shown = result.metrics_by_step if by_step else metrics.iloc[:-1].head(_MOST_ROWS)
    headings = _HEADINGS | {f"coverage_{each:g}": f"in {each:g}% band" for each in result.levels}
    rows = [["step" if by_step else "series", *headings.values()]]
    for label, scores in (*shown.iterrows(), ("all", total)):
        name = "".join(each if each.isprintable() else " " for each in _name(label))
        name = name if len(name) <= _LONGEST_NAME else f"{name[:15]}…{name[-16:]}"
        rows.append([name, *(_cell(scores, metric) for metric in headings)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]
    if not by_step and (more := len(metrics) - 1 - len(shown)):
        lines.insert(-1, f"and {more:,} series with a lower MASE, which --json lists")
    cutoffs = _cutoffs(result)
    return "\n".join(
        [
            f"{counted(cutoffs['n_windows'], 'window')}, with cutoffs from "
            f"{cutoffs['first_cutoff']} to {cutoffs['last_cutoff']}",
            f"In brackets is the baseline: {result.baseline}",
            "",
            *lines,
            "",
            f"By MAE, the model has {compare(total['mae'], total['baseline_mae'])}.",
        ]
    )


def as_json(result: Backtest) -> str:
    model, baseline = (each.standardised(result.windows.unit) for each in result.errors)
    state, total = result.first_fit, result.metrics.iloc[-1]
    standardised = zip(("mse", "mae", "naive_mse", "naive_mae"), (*model, *baseline), strict=True)
    summary = {
        "horizon": state.layout.horizon,
        "cycle": state.layout.cycle,
        **_cutoffs(result),
        **{name: _finite(value) for name, value in standardised},
        "naive_period": state.validation.naive_period,
        "coverage": {f"{n:g}": _finite(total[f"coverage_{n:g}"]) for n in result.asked.levels},
        "baseline": result.baseline,
        "metrics": _records(result.metrics, "series", [*map(_name, result.metrics.index)]),
        "metrics_by_step": _records(
            result.metrics_by_step, "step", [*result.metrics_by_step.index]
        ),
    }
    return json.dumps(summary)


def _cutoffs(result: Backtest) -> dict[str, Any]:
    run = result.windows
    used = run.origins[run.origins > run.panel.first]
    first, last = run.panel.stamps(np.array([used.min(), used.max()]) - 1)
    return {"n_windows": len(run.origins), "first_cutoff": str(first), "last_cutoff": str(last)}


def _cell(scores: pd.Series, metric: str) -> str:
    share = metric == "wape" or metric.startswith("coverage")
    ours, theirs = (
        "-" if math.isnan(value) else f"{value:.{int(value < 0.1)}%}" if share else readable(value)
        for value in (scores[metric], scores[f"baseline_{metric}"])
    )
    return f"{ours} ({theirs})"


def _records(table: pd.DataFrame, key: str, labels: list[Any]) -> list[dict[str, Any]]:
    columns = list(table)
    return [
        {key: label, **dict(zip(columns, map(_finite, row), strict=True))}
        for label, row in zip(labels, table.to_numpy().tolist(), strict=True)
    ]


def _name(label: Any) -> str:
    if isinstance(label, tuple):
        return "all" if set(label) == {"all"} else "/".join(map(str, label))
    return str(label)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
