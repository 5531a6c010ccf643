import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

from bench import scale_channels
from bench.speed.results import Result

POWERS = {"fused": 1, "yardstick": 1, "eager": 1, "attention": 2}


def test_slopes_are_fitted_and_running_out_of_memory_ends_one_curve(tmp_path, monkeypatch, capsys):
    def race(task, shape, names, device):
        channels = shape.config.channels
        if channels > 256 and "eager" in names:
            raise torch.OutOfMemoryError
        for name in names:
            yield Result(name, "ms", channels ** POWERS[name])
            yield Result(name, "peak MiB", channels)

    monkeypatch.setattr(scale_channels, "race", race)
    monkeypatch.setattr(scale_channels, "release", lambda: None)
    scale_channels.main(["--device", "cpu", "--ahead", "skip", "--out", str(tmp_path)])
    rows = pd.read_csv(tmp_path / "scale_channels.csv").query("part == 'step'")
    sizes = rows[rows["metric"] == "ms"].groupby("contender")["shape"]
    assert sizes.max().to_dict() == dict.fromkeys(POWERS, 2048) | {"eager": 256}
    assert sizes.count()["yardstick"] == 4
    assert rows.loc[rows["metric"] == "out of memory", "shape"].tolist() == [512]
    slopes = rows[rows["metric"].str.startswith("slope of ms")].set_index("contender")["value"]
    assert slopes.to_dict() == pytest.approx({"fused": 1, "yardstick": 1, "attention": 2}, abs=1e-4)
    assert (tmp_path / "scale_channels.png").exists()
    *_, last, slopes, _ = capsys.readouterr().out.splitlines()
    assert " ".join(last.split()) == "step 2048 2,048 2,048 2,048 2,048 4,194,300 2,048"
    assert slopes.split() == ["step", "slope", "1.00", "1.00", "1.00", "1.00", "2.00", "1.00"]


def test_the_script_prints_a_bar_and_one_table(tmp_path):
    options = ["--most=16", "--contenders=fused", "--device=cpu", f"--out={tmp_path}"]
    command = [sys.executable, scale_channels.__file__, *options]
    env = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    (bar,) = done.stderr.splitlines()
    assert "100%" in bar
    labels = [line.split()[0] for line in done.stdout.splitlines()]
    assert labels == ["C", "ms", *["forward"] * 3, *["step"] * 3, "Slopes"]
