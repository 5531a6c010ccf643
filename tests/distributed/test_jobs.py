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
from carnet.model.stacked import Stacked
from carnet.training import effort, ranks
from carnet.training.step import Step
from carnet.training.trainer import Run

TINY = {"horizon": 4, "lookback": 8, "cycle": 12, "d_model": 8, "heads": 2, "batch_size": 20}
TINY |= {"epochs": 3, "learning_rate": 0.003, "precision": "fp32", "device": "cpu"}
OPTIONS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
OPTIONS += " --recipe paper"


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


def whole_api(mode, folder):
    # Of 3 ranks that split channels, the middle one has no target.
    data, settings = series(), {"parallel": mode, "targets": ["e", "a", "b"]}
    fitted = tiny(**settings, recipe="auto", epochs=1).fit(data)
    fitted.save(path := folder / f"{mode}-{ranks.rank()}")
    frames = [fitted.predict(level=80), Forecaster.load(path, parallel=mode).predict(data[:-5])]
    tables = [
        m.tables if isinstance(m, Stacked) else [m.model.cycle] for m, _ in fitted._engine.members
    ]
    held = [table.shape[1] for each in tables for table in each]
    copy = pickle.dumps(fitted)
    frames += [
        fitted.recalibrate(data + np.random.default_rng(1).normal(size=(150, 5))).predict(level=50),
        tiny(**settings, epochs=1).cross_validation(data, 2, level=50),
        pd.DataFrame(fitted.history_).drop(columns="seconds"),
        pd.DataFrame([vars(fitted.validation_)]),
    ]
    if mode != "off":
        dist.destroy_process_group()
    return [*frames, fitted.predict()], set(held), copy


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return whole_api("off", tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.parametrize(("mode", "held"), [("batch", [5, 5]), ("channel", [2, 2, 1])])
def test_every_rank_gets_the_answers_of_one_process(alone, mode, held, tmp_path):
    results = launch(len(held), whole_api, mode, tmp_path)
    assert len(alone[4]) == 4  # every candidate of the auto recipe
    for (frames, channels, copy), expected in zip(results, held, strict=True):
        assert channels == {expected}
        for found, wanted in zip(frames, alone, strict=True):
            assert_close(found, wanted)
        assert_close(pickle.loads(copy).predict(level=80), alone[0])
    assert_close(Forecaster.load(tmp_path / f"{mode}-0").predict(level=80), alone[0])


def capped(mode):
    with patch.object(effort, "BUDGET", 6 * effort.OVERHEAD), patch.object(effort, "LEAST", 3):
        history = tiny(parallel=mode, recipe="auto").fit(series()).history_
    return pd.DataFrame(history).drop(columns="seconds")


def test_a_capped_effort_is_that_of_one_process():
    wanted = capped("off")
    assert set(wanted["candidate"]) == {"mse-ema-8"}
    for found in launch(2, capped, "channel"):
        assert_close(found, wanted)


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
    chosen = [tiny(epochs=1, batch_size=n).fit(data[:40]).state_.model.parallel for n in (2, 3)]
    return said, [parallel.mode for parallel in chosen]


def test_what_goes_wrong_on_one_rank_is_an_error_on_all(tmp_path):
    for said, modes in launch(3, failures, tmp_path):
        assert [cause for cause, message in said.items() if cause not in message] == []
        assert modes == ["channel", "batch"]


def killed_in_epoch_3(folder):
    enter(folder)
    begin = Run.begin

    def fatal(run):
        if ranks.rank() == 1 and len(run.history) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        begin(run)

    with patch.object(Run, "begin", fatal):
        return carnet(f"fit load.csv {OPTIONS} --parallel channel --out model")


def resumed(folder, mode):
    enter(folder)
    with patch.object(Run, "begin", side_effect=Run.begin, autospec=True) as begin:
        fit = carnet(f"fit load.csv {OPTIONS} --parallel {mode} --out model --resume")
    predict = carnet("predict model load.csv --parallel channel --level 80 --plot plot.svg")
    backtest = carnet(f"backtest load.csv {OPTIONS} --parallel {mode} --json --out all.csv")
    return begin.call_count, [fit, predict, backtest], sorted(os.listdir())


@pytest.mark.parametrize("mode", ["batch", "channel"])
def test_a_killed_rank_ends_the_job_and_fewer_ranks_resume_it(mode, tmp_path, monkeypatch):
    first, killed, last = launch(3, killed_in_epoch_3, tmp_path)
    assert killed is None
    for status, *_ in (first, last):
        assert status.startswith("error: Another rank was killed")
        assert "--resume" in status

    (epochs, commands, files), other = launch(2, resumed, tmp_path, mode)
    assert other == (1, [(0, "", "")] * 3, ["load.csv"])
    assert (epochs, files) == (1, ["all.csv", "load.csv", "model", "plot.svg"])
    assert f"2, split by {mode}" in commands[0][2]
    monkeypatch.chdir(tmp_path / "0")
    unbroken = carnet(f"forecast load.csv {OPTIONS} --level 80")[1]
    assert_close(read(commands[1][1]), read(unbroken))
    scores = json.loads(carnet(f"backtest load.csv {OPTIONS} --json")[1])
    assert json.loads(commands[2][1])["mse"] == pytest.approx(scores["mse"], rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchrun_prints_one_forecast_and_one_report(device, tmp_path, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    monkeypatch.chdir(tmp_path)
    series().to_csv("load.csv")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"forecast load.csv {OPTIONS} --device {device} --parallel channel"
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
    assert done.stderr.count("Validation:") == done.stderr.count("2, split by channel") == 1
    assert_close(read(done.stdout), read(carnet(line)[1]))
