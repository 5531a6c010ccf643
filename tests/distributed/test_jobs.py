"""`Forecaster` and the commands on several ranks, each in a folder that no other can see."""

import io
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

from bench.launch import LOOPBACK, PATIENCE, launch
from carnet import CarnetError, Forecaster
from carnet.cli import main
from carnet.forecasting.recipes import learning
from carnet.training import ranks
from carnet.training.step import Step
from carnet.training.trainer import Run

TINY = {"horizon": 4, "lookback": 8, "cycle": 12, "d_model": 8, "heads": 2, "batch_size": 20}
TINY |= {"epochs": 3, "learning_rate": 0.003, "precision": "fp32", "device": "cpu"}
OPTIONS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
# How each recipe begins an epoch.
EPOCHS = {"paper": (Run, "begin"), "auto": (learning._Step, "run")}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def series():
    time = pd.date_range("2024-01-01", periods=150, freq="h", name="time")
    waves = np.sin(2 * np.pi * np.arange(150)[:, None] / 6 + np.arange(5))
    values = 10 + waves + 0.2 * np.random.default_rng(0).normal(size=waves.shape)
    values[20:30, 4] = values[-3:, 0] = np.nan
    return pd.DataFrame(values, time, list("abcde"))


def tiny(**settings):
    return Forecaster(**TINY | {"recipe": "paper"} | settings)


def assert_close(found, wanted):
    pd.testing.assert_frame_equal(found, wanted, rtol=0, atol=1e-4)


def enter(folder):
    """Make this rank's own folder the working one, with the data in it."""
    os.makedirs(own := folder / str(ranks.rank()), exist_ok=True)
    os.chdir(own)
    series().to_csv("load.csv")


def carnet(line):
    """A command's status or error, stdout and stderr."""
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        main(line.split())
    return stop.value.code, out.getvalue(), err.getvalue()


def read(text):
    return pd.read_csv(io.StringIO(text), index_col=0, parse_dates=True)


def refusal(call):
    with pytest.raises(CarnetError) as caught:
        call()
    return str(caught.value)


def whole_api(mode, recipe, folder):
    # Of 3 ranks that split channels, the middle one has no target.
    data, settings = series(), {"parallel": mode, "recipe": recipe, "epochs": 1}
    settings |= {"targets": ["e", "a", "b"]}
    if recipe == "auto":
        settings |= {"past": "d", "holidays": "DE", "batch_size": 2}  # a rank sits the steps out
    fitted = tiny(**settings).fit(data[:-10])
    fitted.save(path := folder / f"{mode}-{recipe}-{ranks.rank()}")
    frames = [fitted.predict(level=80), Forecaster.load(path, parallel=mode).predict(data[:-5])]
    copy = pickle.dumps(fitted)
    frames += [
        tiny(**settings).fit(data, start_from=fitted).predict(),
        fitted.update(data[-12:-5]).predict(level=50),
        fitted.recalibrate(data + np.random.default_rng(1).normal(size=(150, 5))).predict(level=50),
        tiny(**settings).cross_validation(data, 2, level=50),
        pd.DataFrame(fitted.history_).drop(columns=["seconds", "train_loss"]),
        pd.DataFrame([vars(fitted.validation_)]),
    ]
    return fitted, frames, copy


def both_recipes(mode, folder):
    results = {recipe: whole_api(mode, recipe, folder) for recipe in EPOCHS}
    if mode != "off":
        dist.destroy_process_group()
    return {k: ([*frames, fitted.predict()], copy) for k, (fitted, frames, copy) in results.items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return both_recipes("off", tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize(("mode", "count"), [("batch", 2), ("channel", 3)])
def test_every_rank_gets_the_answers_of_one_process(alone, mode, count, tmp_path):
    for results in launch(count, both_recipes, mode, tmp_path):
        for recipe, (frames, copy) in results.items():
            expected = alone[recipe][0]
            for found, wanted in zip(frames, expected, strict=True):
                assert_close(found, wanted)
            for model in (pickle.loads(copy), Forecaster.load(tmp_path / f"{mode}-{recipe}-0")):
                assert_close(model.predict(level=80), expected[0])


def failures(folder):
    """One group meets each kind of failure in turn, and still works after all of them."""
    data, odd = series(), ranks.rank() == 1
    changed = data.copy()
    changed.iloc[-1, 2] += odd
    said = {
        "differ in their data": refusal(lambda: tiny().fit(changed)),
        "in their data.": refusal(lambda: tiny().cross_validation(changed)),
        "differ in their seed": refusal(lambda: tiny(seed=int(odd)).fit(data)),
        "use of a checkpoint": refusal(
            lambda: tiny().fit(data, checkpoint=folder if odd else None)
        ),
        "no channel 'z'": refusal(lambda: tiny(targets="z" if odd else "a").fit(data)),
        "Use fewer ranks": refusal(lambda: tiny(parallel="channel").fit(data[["a", "b"]])),
        "Only the fused": refusal(lambda: tiny(backend="reference").fit(data)),
    }
    with (
        patch.object(
            Step, "_fused", side_effect=MemoryError if odd else Step._fused, autospec=True
        ),
        pytest.raises(MemoryError if odd else CarnetError, match=None if odd else "Rank 1.*Memory"),
    ):
        tiny(parallel="channel").fit(data)
    dist.barrier()  # the caller's own group is unharmed

    fitted = tiny(parallel="channel", epochs=1).fit(data)
    said["their data. Give"] = refusal(lambda: fitted.predict(changed))
    own = tiny(parallel="off", epochs=1, seed=int(odd)).fit(data)
    own.save(path := folder / str(ranks.rank()))
    said["differ in their model"] = refusal(Forecaster.load(path, parallel="channel").predict)
    chosen = [tiny(epochs=1, batch_size=n).fit(data[:40]).state_.parallel for n in (2, 3)]
    return said, [parallel.mode for parallel in chosen]


def test_what_goes_wrong_on_one_rank_is_an_error_on_all(tmp_path):
    for said, modes in launch(3, failures, tmp_path):
        assert [cause for cause, message in said.items() if cause not in message] == []
        assert modes == ["channel", "batch"]


def killed_in_epoch_3(folder, recipe):
    enter(folder)
    begin, calls = getattr(*EPOCHS[recipe]), []

    def fatal(*arguments):
        calls.append(arguments)
        if ranks.rank() == 1 and len(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        begin(*arguments)

    with patch.object(*EPOCHS[recipe], fatal):
        return carnet(f"fit load.csv {OPTIONS} --recipe {recipe} --parallel channel --out model")


def counted_epochs(recipe, line):
    with patch.object(
        *EPOCHS[recipe], side_effect=getattr(*EPOCHS[recipe]), autospec=True
    ) as begin:
        result = carnet(line)
    return begin.call_count, result


def resumed(folder, mode, recipe):
    enter(folder)
    options = f"{OPTIONS} --recipe {recipe} --parallel {mode}"
    epochs, fit = counted_epochs(recipe, f"fit load.csv {options} --out model --resume")
    predict = carnet("predict model load.csv --parallel channel --level 80 --plot plot.svg")
    backtest = carnet(f"backtest load.csv {options} --json --out all.csv")
    return epochs, [fit, predict, backtest], sorted(os.listdir())


@pytest.mark.parametrize(("mode", "recipe"), [("batch", "auto"), ("channel", "paper")])
def test_a_killed_rank_ends_the_job_and_fewer_ranks_resume_it(mode, recipe, tmp_path, monkeypatch):
    first, killed, last = launch(3, killed_in_epoch_3, tmp_path, recipe)
    assert killed is None
    for status, *_ in (first, last):
        assert status.startswith("error: Another rank was killed")
        assert "--resume" in status

    (epochs, commands, files), other = launch(2, resumed, tmp_path, mode, recipe)
    assert other == (epochs, [(0, "", "")] * 3, ["load.csv"])
    assert files == ["all.csv", "load.csv", "model", "plot.svg"]
    assert f"2, split by {mode}" in commands[0][2]
    monkeypatch.chdir(tmp_path / "0")
    options = f"{OPTIONS} --recipe {recipe}"
    all_epochs, unbroken = counted_epochs(recipe, f"forecast load.csv {options} --level 80")
    assert epochs == all_epochs - 2
    assert_close(read(commands[1][1]), read(unbroken[1]))
    scores = json.loads(carnet(f"backtest load.csv {options} --json")[1])
    assert json.loads(commands[2][1])["mse"] == pytest.approx(scores["mse"], rel=1e-5)


@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", "channel"), ("cuda", "batch"), ("cuda", "channel")]
)
def test_torchrun_prints_one_forecast_and_one_report(device, mode, tmp_path, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    monkeypatch.chdir(tmp_path)
    series().to_csv("load.csv")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"forecast load.csv {OPTIONS} --device {device} --parallel {mode}"
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, *f"{torchrun} -m carnet {line}".split()],
        env=os.environ | LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Training:") == done.stderr.count(f"2, split by {mode}") == 1
    assert_close(read(done.stdout), read(carnet(line)[1]))
