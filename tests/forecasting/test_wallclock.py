"""Forecasts across a clock change."""

import numpy as np
import pandas as pd
import pytest

from carnet import Forecaster
from carnet.data import to_panel
from carnet.forecasting.inputs.wallclock import on_wall_clock, wall_steps

ZONE = "Europe/Berlin"  # whose clocks changed on 31 March and 27 October 2024


def peaks(first, days, zone):
    """Hourly rows in `ZONE`, with a peak at 08:00 in `zone`."""
    times = pd.date_range(first, periods=24 * days, freq="h", tz=ZONE)
    noise = np.random.default_rng(0).normal(0, 1, len(times))
    return pd.DataFrame({"riders": 20 + 100 * (times.tz_convert(zone).hour == 8) + noise}, times)


def errors(forecaster, frame, cutoffs):
    forecasts = [forecaster.predict(frame[:cutoff].iloc[:-1]) for cutoff in cutoffs]
    return [float((each - frame).abs().max().item()) for each in forecasts]


@pytest.mark.parametrize(
    ("first", "cutoffs"),
    [
        ("2024-02-20", ["2024-03-30 20:00", "2024-04-02 00:00"]),
        ("2024-09-15", ["2024-10-26 20:00", "2024-10-29 00:00"]),
    ],
)
def test_a_peak_stays_at_its_local_hour_over_and_after_a_change(first, cutoffs, tmp_path):
    frame = peaks(first, 50, ZONE)
    Forecaster(24, epochs=1).fit(frame.iloc[: 24 * 35]).save(tmp_path / "model")
    assert max(errors(Forecaster.load(tmp_path / "model"), frame, cutoffs)) < 15


@pytest.mark.parametrize("zone", [ZONE, "UTC"])
def test_the_fitted_rows_tell_commuters_from_sunshine(zone):
    frame = peaks("2024-03-01", 36, zone)
    forecaster = Forecaster(24, epochs=1).fit(frame.iloc[: 24 * 34])
    assert forecaster.state_.layout.wall_clock == (zone == ZONE)
    assert max(errors(forecaster, frame, ["2024-04-05 00:00"])) < 15


def test_a_repeated_hour_keeps_its_first_reading_and_a_skipped_one_is_missing():
    def read(first):
        times = pd.date_range(first, periods=8, freq="30min", tz=ZONE)
        panel = to_panel(pd.DataFrame({"a": np.arange(8.0)}, times))
        steps = wall_steps(panel, panel.first, 8)[:, 0].tolist()
        return np.nan_to_num(on_wall_clock(panel.values, panel).data[:, 0], nan=-1).tolist(), steps

    assert read("2024-10-27 01:00") == ([0, 1, 2, 3, 6, 7], [0, 1, 2, 3, 2, 3, 4, 5])
    assert read("2024-03-31 01:00") == ([0, 1, -1, -1, 2, 3, 4, 5, 6, 7], [0, 1, 4, 5, 6, 7, 7, 7])
