import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from carnet.paper import runs, settings
from carnet.paper.datasets import DATASETS

REAL_DATA = Path(os.environ.get("CARNET_DATA") or Path(__file__).parents[3] / "shared/data")


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    """An empty CARNET_DATA, which also rules out downloads, and a cache of the test's own."""
    folder = tmp_path / "data"
    folder.mkdir()
    monkeypatch.setenv("CARNET_DATA", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def real_data(monkeypatch):
    if not (REAL_DATA / "ETTh1.csv.gz").exists():
        pytest.skip("the benchmark files are absent")
    monkeypatch.setenv("CARNET_DATA", str(REAL_DATA))


@pytest.fixture
def generate(data_folder):
    """Write noisy daily waves in a dataset's own format, and return them."""

    def write(name, rows, suffix="", seed=0):
        dataset = DATASETS[name]
        rng = np.random.default_rng(seed)
        angles = 2 * np.pi * np.arange(rows)[:, None] / dataset.day + np.arange(dataset.channels)
        values = (50 + 30 * np.sin(angles) + rng.normal(0, 3, angles.shape)).astype(int)
        path = data_folder / (dataset.file + suffix)
        if path.suffix == ".npz":
            np.savez(path, data=np.stack([values, -values], axis=2))
        elif name == "Solar":
            pd.DataFrame(values).to_csv(path, header=False, index=False)
        else:
            dates = pd.date_range("2016-07-01", periods=rows, freq="h", name="date")
            pd.DataFrame(values, dates).to_csv(path)
        return values

    return write


@pytest.fixture
def small(generate, monkeypatch):
    """A short generated ETTh1, with the authors' models narrowed to train in a moment."""
    split = (range(1100), range(1100, 1830), range(1830, 2560))
    monkeypatch.setitem(DATASETS, "ETTh1", replace(DATASETS["ETTh1"], split=lambda _: split))
    generate("ETTh1", 2560)
    tables = {name: settings._table(name) for name in ("settings.csv", "published.csv")}
    narrow = {"d": "16", "d_core": "8", "d_ff": "16", "batch": "128", "lr": "0.01", "epochs": "2"}
    tables["settings.csv"] = [row | narrow for row in tables["settings.csv"]]
    monkeypatch.setattr(settings, "_table", tables.get)


@pytest.fixture
def scored(monkeypatch):
    """The horizon of each run that gets as far as its test split."""
    horizons, score = [], runs.score

    def counting(models, windows):
        horizons.append(windows.horizon)
        return score(models, windows)

    monkeypatch.setattr(runs, "score", counting)
    return horizons
