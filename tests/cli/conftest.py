import numpy as np
import pandas as pd
import pytest

from carnet.cli import main


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Hourly data in load.csv, in a working directory of its own."""
    monkeypatch.chdir(tmp_path)
    time = pd.date_range("2024-01-01", periods=600, freq="h", name="time")
    waves = np.sin(2 * np.pi * np.arange(600)[:, None] / 24 + np.arange(2))
    values = 10 + waves + 0.1 * np.random.default_rng(0).normal(size=waves.shape)
    frame = pd.DataFrame(values, time, ["a", "b"]).round(3)
    frame.to_csv("load.csv")
    return frame


@pytest.fixture
def carnet(capsys):
    """Run a command line in this process, and return its status or error, stdout and stderr."""

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def sales(tmp_path, monkeypatch):
    """Weekly sales by region and item in sales.csv, then new.csv, and prices in prices.csv."""
    monkeypatch.chdir(tmp_path)
    weeks = pd.date_range("2022-01-03", periods=130, freq="W-MON")
    keys = [["north", "south"], ["007", "tea, green"], weeks]
    frame = pd.MultiIndex.from_product(keys, names=["region", "item", "week"]).to_frame(index=False)
    random = np.random.default_rng(0)
    frame["price"] = random.choice([2.5, 3.0], len(frame))
    frame["units"] = random.poisson(900 / frame.price**2)
    frame[frame.week < weeks[120]].to_csv("sales.csv", index=False)
    frame[frame.week.between(weeks[119], weeks[121])].to_csv("new.csv", index=False)
    frame[frame.week >= weeks[120]].drop(columns="units").to_csv("prices.csv", index=False)
    return frame
