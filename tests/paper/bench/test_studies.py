import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from bench.paper import models
from bench.paper.__main__ import main
from bench.paper.models import BASELINES, stated_settings
from bench.paper.runner import StudyRunner, descend
from bench.paper.summary import summary
from carnet import cli
from carnet.paper.datasets import DATASETS
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load
from carnet.paper.runs import Measurements, RunRecord, execute


@pytest.fixture
def study(small, monkeypatch):
    for model, sizes in models._OWN_SETTINGS.items():
        monkeypatch.setitem(
            models._OWN_SETTINGS, model, sizes | {"d_model": 16, "max_epochs": 2, "layers": 1}
        )

    def conduct(name, options=""):
        main([name, "ETTh1", "--horizons", "96", "--out", "out", *options.split()])
        return pd.read_csv(f"out/{name}_ETTh1.csv")

    return conduct


def test_studies_and_the_sweep_train_their_common_run_once(study, scored):
    with pytest.raises(SystemExit):
        cli.main(["reproduce", "ETTh1", "--horizon", "96", "--results", "out/runs.csv"])
    assert study("components")["mse"].nunique() == 4
    seeds = study("seeds")
    assert len(scored) == 1 + 3 + 2
    assert f"{seeds['mse'].mean():.4f} ± " in Path("out/seeds_ETTh1.md").read_text("utf-8")


@pytest.mark.parametrize(("name", "values"), [("lookback", [48, 192]), ("cycle", [23, 168])])
def test_a_varied_setting_reaches_the_model(study, name, values):
    results = study(name, f"--values {values[0]} {values[1]}")
    assert results[name].unique().tolist() == values
    assert results["parameters"].is_unique
    assert Path(f"out/{name}_ETTh1.png").stat().st_size


def test_every_baseline_trains_at_the_rate_that_validation_prefers(study, scored):
    results = study("efficiency", "--set steps_per_epoch=1 batch_size=4 d_ff=8").set_index("model")
    assert tuple(results.index) == ("CARNet", *BASELINES)
    assert (results["epoch_seconds"] > 0).all()
    trials = pd.read_csv("out/runs.csv").groupby("model")["val_mse"]
    published = dict.fromkeys(["CARNet", "TQNet", "TimeXer", "Crossformer"], 1)
    assert trials.size().to_dict() == dict.fromkeys(BASELINES, 3) | published
    assert results["val_mse"].to_dict() == pytest.approx(trials.min().to_dict())
    scored.clear()
    assert study("rcf", "--set steps_per_epoch=1 batch_size=4 d_ff=8")["model"].tolist() == [
        "CARNet",
        "RCF+SOFTS",
    ]
    assert not scored


def test_plotted_forecasts_line_up_with_the_truth(study):
    points = study("forecasts", "--models CARNet --epochs 4").dropna()
    assert len(points) == 3 * 96
    truth = points["truth"]
    errors = [(points["forecast"] - truth.shift(lag)).abs().mean() for lag in (-1, 0, 1)]
    assert min(errors) == errors[1]
    assert Path("out/forecasts_ETTh1.png").stat().st_size


def test_a_budget_borrows_only_a_run_that_stopped_within_it(small, scored):
    data = load(DATASETS["ETTh1"])
    runner = StudyRunner(
        data, Ledger(Path("runs.csv")), {"max_epochs": 30, "patience": 1, "learning_rate": 0.1}
    )
    stopped = runner.run("CARNet", 96).measured
    assert stopped.epochs < 30
    borrowed = runner.run("CARNet", 96, max_epochs=stopped.epochs)
    assert len(scored) == 1
    assert execute(borrowed.settings, data).measured.mse == stopped.mse
    assert runner.run("CARNet", 96, max_epochs=1).measured.epochs == 1


@pytest.mark.parametrize(("best", "tried"), [(1, {1, 2, 3, 4}), (3, {2, 3, 4}), (4, {2, 3, 4})])
def test_the_search_for_a_rate_goes_on_while_it_gains(best, tried):
    seen = set()
    assert descend((1, 2, 3, 4), lambda rate: seen.add(rate) or abs(rate - best)) == best
    assert seen == tried


def test_the_summary_counts_only_standard_runs_and_marks_the_rest():
    def rows(name, mse, mae, horizons=(96, 192, 336, 720), sha256=None, **changes):
        measured = Measurements(mse, mae, 0, 1, 1, 1, "", "CPU", 1, "")
        for horizon in horizons:
            settings = replace(stated_settings("CARNet", DATASETS[name], horizon), **changes)
            row = RunRecord(settings, sha256 or DATASETS[name].sha256, measured).row()
            yield {column: str(value) for column, value in row.items()}

    text = summary(
        [
            *rows("ETTh1", 0.444, 0.4),
            *rows("ETTh1", 0.9, 0.9, seed=1),
            *rows("ETTh1", 0.9, 0.9, sha256="generated"),
            *rows("ETTh2", 0.3, 0.3, horizons=[96]),
            *rows("ETTh1", 0.42, 0.43, recipe="auto"),
            *rows("ETTm1", 0.34, 0.37, recipe="auto", other_lookback=336),
        ]
    )
    assert "| ETTh1 | **mean** | 0.444 / 0.400 | 0.434 / 0.434 | +0.010 / -0.034 |" in text
    assert "| ETTh2 | **mean** | not run |" in text
    assert "Not run: ETTm1, ETTm2, Weather, ECL" in text
    assert "| 0.429 / 0.427 | missed MAE |" in text
    assert "| 0.368 / 0.378 |  |" in text
    assert "| 0.345 | met |" in text
    assert "0.900" not in text


def test_the_channels_study_gives_every_model_one_budget_on_a_file(generate, data_folder):
    generate("ETTh1", 400)
    small = "--set lookback=24 d_model=8 steps_per_epoch=2 instance_norm=false --epochs 1"
    main(["channels", str(data_folder / "ETTh1.csv"), *f"--horizons 12 --out out {small}".split()])
    runs = pd.read_csv("out/runs.csv")
    shared = runs[["cycle", "d_model", "batch_size", "steps_per_epoch", "instance_norm"]]
    assert shared.drop_duplicates().to_numpy().tolist() == [[24, 8, 32, 2, False]]
    assert runs.groupby(["model", "variant"])["seed"].nunique().tolist() == [3] * 8
    trials = runs[runs["seed"] == 2024].set_index("learning_rate").groupby(["model", "variant"])
    results = pd.read_csv("out/channels_ETTh1_csv.csv").groupby(["model", "variant"])
    assert results["learning_rate"].mean().to_dict() == pytest.approx(
        trials["val_mse"].idxmin().to_dict()
    )
    mse = results.get_group(("CARNet", "no_ccca"))["mse"]
    table = Path("out/channels_ETTh1_csv.md").read_text("utf-8")
    assert re.search(rf"no_ccca .* 3 \| {mse.mean():.4f} ± {mse.std():.4f}", table)
    assert "Not run: ETTh1," in summary(Ledger(Path("out/runs.csv")).rows())


@pytest.mark.parametrize(
    ("setting", "fault"),
    [("width=8", "not one of"), ("layers=1.5", "a whole number"), ("instance_norm=0", "true or")],
)
def test_a_bad_setting_is_named(setting, fault, capsys):
    with pytest.raises(SystemExit):
        main(["seeds", "ETTh1", "--set", setting])
    assert fault in capsys.readouterr().err
