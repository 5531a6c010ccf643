import numpy as np
import pandas as pd
import pytest

from carnet import Forecaster


@pytest.fixture(scope="session")
def series():
    """Make hourly channels with a daily wave and a little noise."""

    def make(rows=600, start="2024-01-01", freq="h", tz=None, names=("a", "b", "c"), noise=0.1):
        time = pd.date_range(start, periods=rows, freq=freq, tz=tz, name="time")
        steps = time.hour.to_numpy() if freq == "h" else np.arange(rows)
        waves = np.sin(2 * np.pi * steps[:, None] / 24 + np.arange(len(names)))
        values = 10 + waves + noise * np.random.default_rng(0).normal(size=waves.shape)
        return pd.DataFrame(values, time, list(names))

    return make


@pytest.fixture(scope="session")
def tiny():
    """Make a forecaster that trains in a fraction of a second."""
    defaults = {"lookback": 24, "d_model": 16, "epochs": 3, "batch_size": 32, "recipe": "paper"}
    defaults |= {"learning_rate": 0.01, "device": "cpu"}
    return lambda horizon=6, **settings: Forecaster(horizon, **defaults | settings)


@pytest.fixture(scope="session")
def fitted(series, tiny):
    """An averaged model of `series()`. Tests must leave it as it is."""
    return tiny(recipe="auto").fit(series())


@pytest.fixture(scope="session")
def sales():
    """Daily sales of three shops, which a promotion doubles, in a table with its own names."""
    random = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [[11, 12, 13], pd.date_range("2024-01-01", periods=240)], names=["shop", "day"]
    )
    table = index.to_frame(index=False)
    table["promotion"] = random.random(len(table)) < 0.25
    level = (
        50 * (table.shop - 10) * (1 + table.promotion) * (1 + (table.day.dt.day_of_week == 5) / 2)
    )
    return table.assign(units=random.poisson(level))


@pytest.fixture(scope="session")
def shops(sales, tiny):
    """A model of `sales` up to July. Tests must leave it as it is."""
    columns = {"id_column": "shop", "time_column": "day", "value_column": "units"}
    model = tiny(7, recipe="auto", known="promotion", lookback=28, **columns)
    return model.fit(sales[sales.day < "2024-08-01"])
