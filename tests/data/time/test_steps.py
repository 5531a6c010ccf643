import json

import numpy as np
import pandas as pd
import pytest

from carnet.data.time.clock import Clock, to_instants
from carnet.data.time.steps import find_clock


def clock_of(index):
    return find_clock(to_instants(index), index.tz and str(index.tz))


def continued(clock, index, steps):
    return list(clock.stamps(clock.locate(to_instants(index[:1]))[0] + np.arange(steps)))


def shop(freq="h", zone=None):
    """Open from 9 to 18 with a lunch break, on Saturday mornings, and never on Sundays."""
    times = pd.date_range("2024-02-05", "2024-06-01", freq=freq, tz=zone)
    hour, day = times.hour, times.day_of_week
    return times[(hour >= 9) & (hour != 13) & (hour < np.where(day == 5, 13, 18)) & (day < 6)]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize(("freq", "week"), [("h", 44), ("15min", 176)])
def test_closed_hours_are_not_steps(freq, week, zone):
    index = shop(freq, zone)
    seen = index[: 5 * week]
    clock = clock_of(seen[(seen.day != 14) & (np.random.default_rng(0).random(5 * week) > 0.03)])
    assert continued(clock, index, len(index)) == list(index)
    assert clock.cycles() == [week]
    assert Clock.from_dict(json.loads(json.dumps(clock.to_dict()))) == clock


@pytest.mark.parametrize("start", ["2024-01-01 09:00", "2024-01-04 14:00", "1965-03-05 10:00"])
@pytest.mark.parametrize("rows", [24, 50, 400])
def test_business_hours_go_on_as_in_pandas(start, rows):
    index = pd.date_range(start, periods=rows + 90, freq="bh")
    clock = clock_of(index[:rows])
    assert continued(clock, index, len(index)) == list(index)
    assert (clock.step, clock.cycles()) == ("1 hour", [8, 40])


def test_one_late_evening_does_not_open_every_evening():
    index = pd.date_range("2024-01-01 09:00", periods=1000, freq="bh")
    assert clock_of(index.union([pd.Timestamp("2024-02-01 17:00")])) == clock_of(index)


@pytest.mark.parametrize("share", [0.02, 0.2, 0.5])
@pytest.mark.parametrize("days", [3, 9, 15, 30])
def test_gaps_at_random_are_not_closed_hours(days, share):
    index = pd.date_range("2024-01-01", periods=24 * days, freq="h")
    for seed in range(20):
        kept = index[np.random.default_rng(seed).random(len(index)) > share]
        assert clock_of(kept).unit == "microsecond"


def test_one_long_outage_is_not_closed_hours():
    index = pd.date_range("2024-01-01", periods=24 * 16, freq="h")
    assert clock_of(index.delete(slice(90, 290))).unit == "microsecond"


@pytest.mark.parametrize(("low", "high"), [(1, 4), (1, 12), (10, 21), (18, 28), (1, 28)])
@pytest.mark.parametrize("freq", ["MS", "QS"])
def test_rows_on_varying_days_keep_their_months(freq, low, high):
    months = pd.date_range("2019", periods=48, freq=freq)
    index = months + pd.to_timedelta(np.random.default_rng(0).integers(low - 1, high, 48), "D")
    clock = clock_of(index)
    ticks, on_grid = clock.locate(to_instants(index))
    assert on_grid.all()
    assert list(clock.stamps(ticks).to_period("M")) == list(months.to_period("M"))


def test_a_clock_saved_without_hours_loads():
    saved = {"unit": "business day", "size": 1, "offset": 0, "timezone": None, "wall": True}
    saved |= {"month": 0, "day": 1, "weekdays": "1111100", "slack": 0}
    assert Clock.from_dict(saved) == clock_of(pd.bdate_range("2024", periods=50))
