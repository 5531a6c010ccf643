import json
from pathlib import Path

import pandas as pd
import pytest

from carnet.cli import main
from carnet.paper import runs
from carnet.paper.datasets import DATASETS


@pytest.fixture
def reproduce(capsys):
    def invoke(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["reproduce", *line.split()])
        out = capsys.readouterr().out
        if status is None:
            return stop.value.code
        assert stop.value.code == status
        return json.loads(out) if "--json" in line else out

    return invoke


def test_a_single_run_learns_repeats_and_always_trains(small, reproduce, scored):
    line = "etth1 --horizon 96 --epochs 3 --backend reference --device cpu --json"
    first = reproduce(line)
    assert not list(Path().glob("*.csv"))
    assert first["mse"] < 0.3  # the mean forecast scores 1
    assert (first["epochs"], first["backend"], first["device"]) == (3, "reference", "cpu")
    assert (first["authors_mse"], first["authors_mae"]) == (0.374, 0.397)
    for _ in range(2):
        assert reproduce(f"{line} --results r.csv")["mse"] == first["mse"]
    assert reproduce(f"{line} --seed 1")["mse"] != first["mse"]
    assert len(scored) == 4
    assert len(pd.read_csv("r.csv")) == 2


def test_an_interrupted_sweep_resumes(small, reproduce, scored, monkeypatch):
    fit = runs.recipes.fit

    def interrupted(config, *arguments, **options):
        if config.horizon == 336:
            raise KeyboardInterrupt
        return fit(config, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(runs.recipes, "fit", interrupted)
        reproduce("ETTh1", status=130)
    assert pd.read_csv("carnet-results.csv")["horizon"].tolist() == [96, 192]

    result = reproduce("ETTh1 --json")
    mean = sum(run["mse"] for run in result["runs"]) / 4
    assert result["means"]["ETTh1"]["mse"] == pytest.approx(mean)
    last = reproduce("ETTh1").strip().splitlines()[-1].split()
    assert (last[1], last[2], last[4]) == ("mean", f"{mean:.3f}", "0.434")
    assert scored == [96, 192, 336, 720]


def test_a_sweep_lists_the_datasets_that_it_could_not_get(small, reproduce):
    result = reproduce("all --horizon 96 --json")
    assert [run["dataset"] for run in result["runs"]] == ["ETTh1"]
    assert set(result["missing"]) == set(DATASETS) - {"ETTh1"}
    assert result["means"] == {}
    assert DATASETS["ECL"].address in reproduce("all --horizon 96")


def test_an_open_lookback_reaches_the_recipe(small, reproduce, monkeypatch):
    fit, calls = runs.recipes.fit, []
    monkeypatch.setattr(runs.recipes, "fit", lambda *a, **k: calls.append(k) or fit(*a, **k))
    result = reproduce("ETTh1 --horizon 96 --epochs 1 --recipe auto --lookback auto --json")
    assert [(c["recipe"], c["lookbacks"]) for c in calls] == [("auto", (336,))]
    assert (result["lookback"], result["other_lookback"]) == (96, 336)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("ETTh3", "Choose from ETTh1"),
        ("PEMS03 --horizon 192", "Choose from 12, 24, 48, 96"),
        ("all --horizon 5", "no run at horizon 5"),
        ("ETTh1 --lookback long", "whole number or auto"),
        ("ETTh1 --lookback 0", "at least 1"),
        ("ETTh1 --lookback auto", "--recipe auto"),
        ("ETTh1 --variant none", "no_mhca"),
        ("ETTh1", "ETT-small/ETTh1.csv"),
        ("all", "None of the datasets"),
    ],
)
def test_mistakes_get_a_sentence(reproduce, line, fault):
    assert fault in reproduce(line, status=None)
    assert not list(Path().glob("*.csv"))
