"""The paper's studies. Each yields the rows of its CSV, and names what presents them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from bench.paper import figures, tables
from bench.paper.models import ABLATIONS, BASELINES, build, fit
from bench.paper.runner import StudyRunner
from carnet.model.config import VARIANTS
from carnet.paper.datasets import DatasetSpec
from carnet.paper.runs import TrainedModels, execute, splits_for
from carnet.paper.settings import RunSettings
from carnet.paper.sweep import announce
from carnet.training.scoring import forecasts
from carnet.training.trainer import train
from carnet.training.windows import Windows

Rows = list[dict[str, Any]]
Measure = Callable[..., Rows]  # takes the runner, a model, a horizon and the changed setting

PLOTTED_WINDOWS = 3
SEEDS = (2024, 2025, 2026)


def scores(runner: StudyRunner, model: str, horizon: int, **changes: Any) -> Rows:
    run = runner.run(model, horizon, **changes)
    announce(run)
    return [run.row()]


def timed_scores(runner: StudyRunner, model: str, horizon: int) -> Rows:
    """Time an epoch afresh, since recorded runs may have shared the machine. The first warms up."""
    (row,) = scores(runner, model, horizon)
    settings = runner.settings(model, horizon)
    training, validation, _ = splits_for(settings, runner.data)
    network = build(settings).to(training.values.device)
    history = train(network, training, validation, replace(settings.plan(), epochs=2))
    return [row | {"epoch_seconds": round(history[-1].seconds, 3)}]


def curves(runner: StudyRunner, model: str, horizon: int) -> Rows:
    """The last channel's forecasts at evenly spaced test windows, with history and truth.

    The record keeps no weights, so this always trains. Its runs then serve the other studies.
    """
    settings, rows = runner.settings(model, horizon), []
    test = splits_for(settings, runner.data).test
    spacing = len(test.origins) // (PLOTTED_WINDOWS + 1)
    shown = test.at(test.origins[spacing::spacing][:PLOTTED_WINDOWS].contiguous())

    def fit_and_forecast(
        settings: RunSettings, training: Windows, validation: Windows
    ) -> TrainedModels:
        trained = fit(settings, training, validation)
        for positions, batch in forecasts(trained.members, shown):
            for origin, y in zip(shown.origins[positions].tolist(), batch, strict=True):
                forecast = [None] * settings.lookback + y[:, -1].tolist()
                window = {"model": model, "dataset": settings.dataset, "horizon": horizon}
                for step, value in enumerate(forecast, start=-settings.lookback):
                    truth = runner.data.values[origin + step, -1]
                    point = {"origin": origin, "step": step, "truth": truth, "forecast": value}
                    rows.append(window | point)
        return trained

    run = execute(settings, runner.data, fit_and_forecast)
    if runner.ledger.find(settings, runner.data) is None:
        runner.ledger.add(run)
    announce(run)
    return rows


@dataclass(frozen=True)
class Study:
    """Each of `models`, at each of the `values` of one `setting`, at each horizon.

    `horizons` is how many of a benchmark's four it takes by default, from the shortest.
    """

    about: str
    models: Sequence[str] = ("CARNet",)
    setting: str | None = None
    values: Callable[[DatasetSpec], Sequence[Any]] = lambda _: [None]
    horizons: int = 4
    measure: Measure = scores
    table: Callable[[pd.DataFrame, str | None], str] | None = tables.comparison
    figure: Callable[[pd.DataFrame, Path], None] | None = None

    def results(
        self, runner: StudyRunner, horizons: Sequence[int], values: Sequence[Any]
    ) -> Iterator[Rows]:
        for horizon, model, value in product(horizons, self.models, values):
            changes = {self.setting: value} if self.setting else {}
            yield self.measure(runner, model, horizon, **changes)


STUDIES = {
    "components": Study("CARNet without each part", setting="variant", values=lambda _: VARIANTS),
    "lookback": Study(
        "error against the look-back",
        setting="lookback",
        values=lambda _: (48, 96, 192, 336, 720),
        figure=figures.lookback,
    ),
    "cycle": Study(
        "a cycle of a day less one step, a day, a week and two weeks",
        models=("CARNet", "TQNet"),
        setting="cycle",
        values=lambda data: (data.day - 1, data.day, 7 * data.day, 14 * data.day),
        figure=figures.cycle,
    ),
    "seeds": Study(
        "mean and spread over three seeds",
        setting="seed",
        values=lambda _: SEEDS,
        table=tables.spread,
    ),
    "channels": Study(
        "what mixing channels is worth: ablations, no other channel and rivals, over three seeds",
        models=("CARNet", *ABLATIONS, "isolated", "SOFTS", "TQNet", "iTransformer"),
        setting="seed",
        values=lambda _: SEEDS,
        horizons=1,
        table=tables.spread,
    ),
    "budget": Study(
        "at most 10 epochs",
        models=("CARNet", "TQNet", "SOFTS"),
        setting="max_epochs",
        values=lambda _: (10,),
    ),
    "rcf": Study("CARNet against RCF+SOFTS", models=("CARNet", "RCF+SOFTS")),
    "baselines": Study("CARNet against every baseline", models=("CARNet", *BASELINES)),
    "efficiency": Study(
        "parameters, epoch time and error",
        models=("CARNet", *BASELINES),
        horizons=1,
        measure=timed_scores,
        table=tables.efficiency,
        figure=figures.efficiency,
    ),
    "forecasts": Study(
        "forecasts beside the truth",
        models=("CARNet", "TQNet"),
        horizons=1,
        measure=curves,
        table=None,
        figure=figures.forecasts,
    ),
}
