import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from carnet import Forecaster
from carnet.forecasting import fitting

SIZES = "--horizon 6 --lookback 24 --d-model 16 --batch-size 32 --learning-rate 0.01 --device cpu"
TINY = f"{SIZES} --epochs 2"


def read(text):
    return pd.read_csv(io.StringIO(text), index_col=0)


def fail_to_train(monkeypatch, error):
    def fit(*arguments):
        raise error

    monkeypatch.setattr(fitting, "fit", fit)


def test_forecast_prints_only_csv_and_reports_what_it_understood(carnet, table):
    table.iloc[9, 0] = -9999
    table.drop(table.index[50]).to_csv("load.csv")
    status, out, err = carnet(f"forecast load.csv {TINY} --level 80 --plot plot.png")
    assert status == 0
    assert list(read(out)) == ["a", "a-lo-80", "a-hi-80", "b", "b-lo-80", "b-hi-80"]
    assert read(out).index[0] == "2024-01-26 00:00:00"
    for fact in ("'time'", "1 hour", "'a', 'b'", "day", "-9999", "than the baseline"):
        assert fact in err
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_fit_then_predict_is_forecast_and_is_the_python_result(carnet, table):
    direct = carnet(f"forecast load.csv {TINY} --targets b,a")[1]
    assert carnet(f"fit load.csv {TINY} --targets b --targets a --out model")[:2] == (0, "")
    assert carnet("predict model load.csv --device cpu --out next.csv")[:2] == (0, "")
    assert Path("next.csv").read_text() == direct
    np.testing.assert_allclose(Forecaster.load("model", "cpu").predict(table), read(direct), 1e-6)
    assert sorted(os.listdir()) == ["load.csv", "model", "next.csv"]


def test_predict_places_and_recalibrates_a_file_with_no_time_column(carnet, table):
    table[:400].to_csv("old.csv", index=False)
    (table[450:] + np.random.default_rng(1).normal(size=(150, 2))).to_csv("new.csv", index=False)
    carnet(f"fit old.csv {TINY} --out model")
    assert "Give start" in carnet("predict model new.csv")[0]
    kept, renewed = (
        read(carnet(f"predict model new.csv --start 450 --level 80 {flag}")[1])
        for flag in ("", "--recalibrate")
    )
    assert kept.index[0] == 600
    assert (renewed["a-hi-80"] > kept["a-hi-80"]).all()


def test_reading_options_override_the_guesses(carnet, table):
    table.iloc[-30:, 1] = 777
    table.to_csv("load.csv", sep=";", decimal=",")
    options = "--separator ; --decimal , --time-column time --missing 777 --timezone Asia/Tokyo"
    result = read(carnet(f"forecast load.csv {TINY} {options}")[1])
    assert result.index[0] == "2024-01-26 00:00:00+09:00"
    assert result.isna().all().tolist() == [False, True]


def test_backtest_scores_are_those_of_its_own_forecasts(carnet, table):
    line = f"backtest load.csv {TINY} --recipe paper --json --level 80 --out all.parquet"
    summary, result = json.loads(carnet(line)[1]), pd.read_parquet("all.parquet")
    deviation = table[:408].std(ddof=0)  # 120 rows are tested and 72 validate
    errors = [(result[name] - result[f"{name}-truth"]) / deviation[name] for name in "ab"]
    naive = {each["series"]: each["baseline_rmse"] for each in summary["metrics"]}
    inside = [
        result[f"{n}-truth"].between(result[f"{n}-lo-80"], result[f"{n}-hi-80"]) for n in "ab"
    ]
    assert summary["n_windows"] == 20
    assert summary["mse"] == pytest.approx(np.square(errors).mean())
    assert summary["naive_mse"] == pytest.approx((pd.Series(naive) / deviation).pow(2).mean())
    assert summary["coverage"]["80"] == pytest.approx(np.mean(inside))


def test_the_demo_says_that_it_is_synthetic_and_writes_no_file(carnet, table):
    status, out, err = carnet("demo")
    assert (status, len(read(out)), os.listdir()) == (0, 48, ["load.csv"])
    assert "synthetic" in err
    assert "day and week" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("forecast load.csv --out load.csv", "already an input"),
        ("forecast load.csv --out link.csv", "already an input"),
        ("fit load.csv --out ./load.csv", "already an input"),
        ("backtest load.csv --out load.csv", "already an input"),
        ("fit load.csv --out nowhere/model", "no folder"),
        ("forecast load.csv --out /proc/next.csv", "cannot be written"),
        ("fit load.csv --out .", "is a folder"),
        ("forecast load.csv --plot nowhere/plot.png", "no folder"),
        ("forecast load.csv --plot plot.csv", "image format"),
        ("forecast load.csv --out next.doc", "no known format"),
        ("forecast load.csv --level 100", "percentage"),
        ("forecast load.csv --cycle 100000000", "longer than the data"),
        ("forecast load.csv --device cuda:99", "not available"),
        ("forecast absent.csv", "absent.csv"),
    ],
)
def test_a_doomed_run_fails_before_training(carnet, table, monkeypatch, line, cause):
    fail_to_train(monkeypatch, AssertionError("training began"))
    os.link("load.csv", "link.csv")
    status, out, _ = carnet(f"{line} --horizon 6")
    assert status.startswith("error: ")
    assert cause in status
    assert (out, sorted(os.listdir())) == ("", ["link.csv", "load.csv"])


def test_predict_names_a_missing_model_and_never_overwrites_one(carnet, table):
    assert carnet("predict model load.csv")[0] == "error: model: No such file or directory."
    assert "already an input" in carnet("predict model.csv load.csv --out model.csv")[0]


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")])
def test_running_out_of_memory_is_one_line(carnet, table, monkeypatch, error):
    fail_to_train(monkeypatch, error)
    assert carnet(f"forecast load.csv {TINY}")[0].startswith("error: Ran out of memory.")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "carnet", "forecast", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--horizon" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "rich"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_fit_resumes_to_the_weights_of_an_unbroken_one(carnet, table, stop):
    line = f"fit load.csv {SIZES} --epochs 6 --patience 6 --out"
    command = [sys.executable, "-m", "carnet", *line.split(), "model"]
    checkpoint = Path("model.carnet-checkpoint")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and len(list(checkpoint.glob("*.safetensors"))) < 2:
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert not Path("model").exists()

    assert "other data or settings" in carnet(f"{line} model --resume --seed 1")[0]
    assert carnet(f"{line} model --resume")[0] == 0
    assert carnet(f"{line} unbroken")[0] == 0
    torch.testing.assert_close(load_file("model"), load_file("unbroken"), rtol=0, atol=0)
    assert not checkpoint.exists()


def test_a_backtest_names_what_it_cannot_score_and_never_scores_nothing(carnet, table):
    table.iloc[:500, 0] = 0
    table.to_csv("load.csv")
    status, _, err = carnet(f"backtest load.csv {TINY}")
    assert status == 0
    assert "No MASE or standardised error for 'a'" in err
    status, out, _ = carnet(f"backtest load.csv {TINY} --json --targets a")
    assert (status, json.loads(out)["mse"]) == (0, None)
    table.iloc[-120:-1, 1] = np.nan
    table.to_csv("load.csv")
    status, out, _ = carnet(f"backtest load.csv {TINY} --json --targets b --recipe paper")
    assert status.startswith("error: Nothing can be scored: every target ('b')")
    assert out == ""


def test_a_model_keeps_the_markers_it_was_fitted_with(carnet, table):
    carnet(f"fit load.csv {TINY} --missing -1 --out model")
    table.iloc[-4:, 0] = -1
    table.to_csv("load.csv")
    model = Forecaster.load("model", "cpu")
    expected = model.predict(table.replace(-1, np.nan))
    assert model.predict(table).equals(expected)
    np.testing.assert_allclose(
        read(carnet("predict model load.csv --device cpu")[1]), expected, 1e-6
    )


def test_fit_deletes_only_its_own_checkpoints(carnet, table):
    (folder := Path("model.carnet-checkpoint")).mkdir()
    table.to_csv(folder / "load.csv")
    (folder / "mine.safetensors").write_text("old")
    assert carnet(f"fit {folder}/load.csv {TINY} --out model")[0] == 0
    assert sorted(os.listdir(folder)) == ["load.csv", "mine.safetensors"]


def test_a_loop_of_links_is_one_line(carnet, table):
    os.symlink("loop.csv", "loop.csv")
    assert carnet("forecast load.csv --horizon 6 --out loop.csv")[0].startswith("error: loop.csv")


@pytest.mark.parametrize("size", [0.2, 120])
def test_val_size_is_a_share_or_a_count(carnet, table, size):
    assert (
        "validating on the last 120 rows"
        in carnet(f"forecast load.csv {TINY} --val-size {size}")[2]
    )


def test_names_and_paths_need_not_be_ascii_in_an_ascii_locale(table):
    table.rename(columns={"a": "温度"}).to_csv("é.csv.gz")
    lines = [
        f"fit é.csv.gz {TINY} --out é.model",
        "predict é.model é.csv.gz",
        f"backtest é.csv.gz {TINY} --out é.parquet",
    ]
    code = """if True:
        import contextlib, sys, carnet, carnet.cli
        for line in sys.argv[1:]:
            with contextlib.suppress(SystemExit):
                carnet.cli.main(line.split())
        carnet.read_series(line.split()[-1])
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, *lines]
    done = subprocess.run(command, capture_output=True, env=os.environ | locale)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.startswith("time,温度,b".encode()), done.stderr.decode()
