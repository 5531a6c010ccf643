"""`carnet demo`: the whole job on a generated series, with no file and no network."""

from typing import TYPE_CHECKING

from carnet.cli.options import Results, expanded
from carnet.forecasting.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

HORIZON = 48


@expanded
def demo(results: Results) -> None:
    """Forecast synthetic series, to see the whole job run."""
    from carnet.cli import inputs, report
    from carnet.cli.delivery import Delivery

    results.level = results.level or [80]
    delivery = Delivery(results, [])
    report.say("Demo", "this data is synthetic: generated here, not measured anywhere")
    forecaster = inputs.create(Settings(HORIZON, known=["sunshine", "open"], epochs=8))
    panel = inputs.to_panel(_synthetic(), forecaster, None)
    delivery.check(panel, None, forecaster.horizon, truth=False)
    delivery.forecast(forecaster.fit(panel).predict_arrays(None, delivery.drawn))
    report.say("Next", "carnet forecast YOUR_FILE.csv --horizon 24 --level 80 --plot forecast.png")


def _synthetic() -> "pd.DataFrame":
    """Ten weeks of an office's hourly load and solar power, and two more days of what is known."""
    import numpy as np
    import pandas as pd

    time = pd.date_range("2024-04-04", periods=10 * 168 + HORIZON, freq="h", name="time")
    random, hour = np.random.default_rng(0), time.hour.to_numpy()
    noise, days = random.normal(size=(3, len(time))), len(time) // 24
    drift = np.convolve(noise[2], 0.95 ** np.arange(100))[: len(time)] / 3
    clear = random.uniform(0.15, 1, days).repeat(24)
    sunshine = clear * np.maximum(np.sin(np.pi * (hour - 5) / 15), 0)
    is_open = (time.day_of_week < 5) & (random.random(days) > 0.15).repeat(24)
    at_work = is_open * np.exp(-(((hour - 13) / 5) ** 4))
    columns = {
        "load, kW": (40 + 35 * at_work + 12 * sunshine) * (1 + 0.04 * drift + 0.04 * noise[0]),
        "solar power, kW": 30 * sunshine * np.exp(0.12 * noise[1]),
    }
    frame = pd.DataFrame(columns, time)[:-HORIZON].reindex(time)
    return frame.assign(sunshine=sunshine, open=is_open).round(2)
