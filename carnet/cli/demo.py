"""`carnet demo`: the whole job on a generated series, with no file and no network."""

from typing import TYPE_CHECKING

from carnet.cli.options import Results, expanded
from carnet.forecasting.settings import Settings

if TYPE_CHECKING:
    import pandas as pd


@expanded
def demo(results: Results) -> None:
    """Forecast synthetic series, to see the whole job run."""
    from carnet.cli import inputs, report
    from carnet.cli.delivery import Delivery

    results.level = results.level or [80]
    delivery = Delivery(results, [])
    report.say("Demo", "this data is synthetic: generated here, not measured anywhere")
    forecaster = inputs.create(Settings(24, epochs=8))
    panel = inputs.to_panel(_synthetic(), forecaster, None)
    delivery.check(panel, None, forecaster.horizon, truth=False)
    delivery.forecast(forecaster.fit(panel).forecast(None, delivery.drawn))
    report.say("Next", "carnet forecast YOUR_FILE.csv --horizon 24 --level 80 --plot forecast.png")


def _synthetic() -> "pd.DataFrame":
    """Ten weeks of an office's hourly load, solar power and temperature."""
    import numpy as np
    import pandas as pd

    time = pd.date_range("2024-04-01", periods=10 * 168, freq="h", name="time")
    noise = np.random.default_rng(0).normal(size=(4, len(time)))
    weather = np.convolve(noise[3], 0.98 ** np.arange(200))[: len(time)] / 5
    daylight = np.sin(np.pi * (time.hour.to_numpy() - 6) / 12)
    occupied = (time.day_of_week < 5) * np.maximum(daylight + 0.3, 0)
    columns = {
        "load": 40 + 35 * occupied + 2 * weather + 2 * noise[0],
        "solar": np.maximum(daylight * (20 + 2 * weather + noise[1]), 0),
        "temperature": 14 + 4 * np.roll(daylight, 3) + 1.5 * weather + 0.3 * noise[2],
    }
    return pd.DataFrame(columns, time).round(2)
