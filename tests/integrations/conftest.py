import os

import numpy as np
import pandas as pd
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported


@pytest.fixture(scope="session")
def load():
    """Hourly channels with a daily wave. Tests must leave the frame as it is."""
    time = pd.date_range("2024-01-01 05:00", periods=400, freq="h", name="time")
    waves = np.sin(2 * np.pi * time.hour.to_numpy()[:, None] / 24 + np.arange(2))
    values = [10, 50] + waves + 0.1 * np.random.default_rng(0).normal(size=waves.shape)
    return pd.DataFrame(values, time, ["north", "south"])


@pytest.fixture(scope="session")
def small():
    """Settings that train in a fraction of a second."""
    sizes = {"lookback": 24, "d_model": 16, "batch_size": 64}
    return {**sizes, "epochs": 1, "recipe": "paper", "device": "cpu"}
