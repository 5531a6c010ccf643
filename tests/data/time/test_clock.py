import json

import numpy as np
import pandas as pd
import pytest

from carnet.data import Clock, to_panel
from carnet.errors import CarnetError

STEPS = {
    "250ms": "250 milliseconds",
    "s": "1 second",
    "7min": "7 minutes",
    "h": "1 hour",
    "6h": "6 hours",
    "D": "1 day",
    "B": "1 business day",
    "W-TUE": "1 week",
    "28D": "4 weeks",
    "MS": "1 month",
    "ME": "1 month",
    "BME": "1 month",
    "BMS": "1 month",
    "QS-FEB": "1 quarter",
    "QE": "1 quarter",
    "YE": "1 year",
}


def positions(panel):
    return panel.positions(np.arange(panel.first[0], panel.ends[0]))


def on(index):
    return pd.DataFrame({"a": np.arange(len(index), dtype=float)}, index)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("freq", STEPS)
def test_the_future_continues_the_calendar(freq, zone):
    index = pd.date_range("1967-04-20", periods=90, freq=freq, tz=zone)
    panel = to_panel(on(index[:60]))
    assert (panel.clock.step, panel.notes) == (STEPS[freq], ())
    assert list(panel.stamps(panel.first[0] + np.arange(90))) == list(index)
    assert Clock.from_dict(json.loads(json.dumps(panel.clock.to_dict()))) == panel.clock


@pytest.mark.parametrize("freq", STEPS)
def test_positions_ignore_where_the_data_starts_and_what_it_lacks(freq):
    frame = on(pd.date_range("2001-01-01", periods=60, freq=freq))
    whole, part = to_panel(frame), to_panel(frame.drop(frame.index[[0, 1, 2, 20]]))
    assert (np.diff(positions(whole)) == 1).all()
    np.testing.assert_array_equal(positions(part), positions(whole)[3:])
    assert np.flatnonzero(np.isnan(part.dense())).tolist() == [17]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Adelaide", "Asia/Kolkata"])
def test_positions_follow_the_wall_clock(zone):
    index = pd.date_range("2023-01-01", "2024-01-01", freq="h", tz=zone)
    np.testing.assert_array_equal(positions(to_panel(on(index))) % 24, index.hour)


@pytest.mark.parametrize(
    ("freq", "cycles"), [("h", [24, 168]), ("D", [7, 365]), ("B", [5]), ("W", [52]), ("QS", [4])]
)
def test_calendar_cycles(freq, cycles):
    assert to_panel(on(pd.date_range("2020", periods=40, freq=freq))).clock.cycles() == cycles


def test_steps_by_the_wall_clock_survive_a_clock_change():
    index = pd.date_range("2023-03-20", periods=60, freq="6h").tz_localize("Europe/Berlin")
    panel = to_panel(on(index))
    assert list(panel.to_wide().index) == list(index)


def test_a_day_whose_midnight_is_skipped():
    frame = on(pd.date_range("2018-10-25", periods=20))
    panel = to_panel(frame, timezone="America/Sao_Paulo")
    np.testing.assert_array_equal(panel.dense(), frame)


def test_a_shop_closed_on_sundays_has_a_week_of_six_rows():
    days = pd.date_range("2024-01-01", periods=70)
    panel = to_panel(on(days[days.day_of_week < 6]))
    assert (len(panel), panel.clock.cycles()) == (60, [6])
    assert panel.stamps(panel.ends)[0] == pd.Timestamp("2024-03-11")


def test_wavering_stamps_are_moved_to_the_grid():
    index = pd.date_range("2024", periods=200, freq="10min")
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 200), "s")
    panel = to_panel(on(index + jitter))
    assert list(panel.to_wide().index) == list(index)
    assert "nearest step" in panel.notes[0]


def test_stamps_at_random_times_are_refused():
    seconds = np.random.default_rng(0).exponential(3600, 300).cumsum().round()
    with pytest.raises(CarnetError, match="Resample"):
        to_panel(on(pd.to_datetime(seconds, unit="s")))


@pytest.mark.parametrize(
    ("start", "freq", "message"),
    [
        ("2024", "D", "step of 1 day"),
        ("2024", "15min", "step of 15 minutes"),
        ("2024-01-01 00:30", "h", "off the model's regular grid"),
    ],
)
def test_new_data_must_lie_on_the_models_grid(start, freq, message):
    like = to_panel(on(pd.date_range("2023", periods=50, freq="h")))
    with pytest.raises(CarnetError, match=message):
        to_panel(on(pd.date_range(start, periods=50, freq=freq)), like=like)


def test_new_data_takes_the_models_zone():
    frame = on(pd.date_range("2023-06-01", periods=50, freq="h", tz="Europe/Berlin"))
    naive = frame.tz_localize(None)
    zoned_model, naive_model = to_panel(frame), to_panel(naive)
    for data, timezone, model in [
        (frame.tz_convert("Asia/Tokyo"), None, zoned_model),
        (frame.tz_convert("UTC").tz_localize(None), "UTC", zoned_model),
        (frame.tz_convert("UTC"), "Europe/Berlin", naive_model),
    ]:
        panel = to_panel(data, timezone=timezone, like=model)
        pd.testing.assert_index_equal(panel.to_wide().index, model.to_wide().index)
    for data, model in [(naive, zoned_model), (frame, naive_model)]:
        with pytest.raises(CarnetError, match="Set timezone"):
            to_panel(data, like=model)
    with pytest.raises(CarnetError, match="not a known time zone"):
        to_panel(naive, timezone="Berlin")


@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize("strays", [["2024-06-01"], ["2024-06-01", "2024-06-02"]])
def test_a_stray_weekend_does_not_change_business_days(zone, strays):
    days = pd.bdate_range("2024-01-01", periods=300, tz=zone)
    panel = to_panel(on(days.union(pd.DatetimeIndex(strays, tz=zone))))
    assert list(panel.to_wide().index) == list(days)
    assert "first 2024-06-01" in panel.notes[0]


@pytest.mark.parametrize(
    ("fitted", "zone", "refused"),
    [
        ("+02:00", "Europe/Berlin", True),
        ("+02:00", "+01:00", True),
        ("UTC", "Europe/London", False),  # still on the model's offset
        ("+02:00", "UTC", False),
        ("+02:00", "Asia/Tokyo", False),
        ("UTC", "Europe/Berlin", False),
        ("Europe/Berlin", "+02:00", False),
    ],
)
def test_a_fixed_offset_refuses_stamps_from_after_a_clock_change(fitted, zone, refused):
    data = on(pd.date_range("2024-10-01", periods=900, freq="h", tz=fitted))
    like, later = to_panel(data[:400]), data.tz_convert(zone)
    if refused:
        with pytest.raises(CarnetError, match="Fit again with timezone"):
            to_panel(later, like=like)
    panel = to_panel(later, like=like, timezone=fitted if refused else None)
    assert list(panel.to_wide().index) == list(data.index)


@pytest.mark.parametrize("zone", ["Europe/London", "Asia/Jerusalem"])
def test_offsets_in_text_that_change_after_the_fit_are_refused(zone):
    data = on(pd.date_range("2024-03-01", periods=900, freq="h", tz=zone).astype(str))
    with pytest.raises(CarnetError, match="after a clock change"):
        to_panel(data, like=to_panel(data[:400]))
