"""The tail of a frame, and new rows after it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import Columns, append, forecast_frame, frames, to_panel
from carnet.errors import CarnetError

FORMS = {
    "index": lambda d: d,
    "column": lambda d: d.reset_index(),
    "text": lambda d: d.reset_index().astype({"ds": str}),
    "long": lambda d: d.reset_index().melt("ds", var_name="unique_id", value_name="y"),
    "array": lambda d: d.to_numpy(),
}


def series(rng, freq="30min", end="2023-10-30", rows=1500):
    index = pd.date_range(end=end, periods=rows, freq=freq, tz="Europe/Berlin", name="ds")
    return pd.DataFrame(rng.normal(size=(rows, 3)), index.tz_localize(None), list("abc"))


def spoiled(frame, rng):
    rows = len(frame)
    frame = frame.mask(rng.random(frame.shape) < 0.05, rng.choice([np.nan, -9999, np.inf]))
    frame.iloc[-rng.choice([30, 200, rows]) : -rng.integers(1, 30), 0] = np.nan
    keep = rng.random(rows) > 0.05
    keep[-rng.integers(5, 150) : -rng.integers(1, 60)] = False
    frame = pd.concat([frame[keep], frame.iloc[-rng.integers(1, 60, 3)] + 1])
    order = rng.integers(3)
    return [frame, frame.sort_index(kind="stable"), frame.sample(frac=1, random_state=0)][order]


def assert_same(panel, expected):
    assert panel.channels == expected.channels
    for name in ("values", "known", "past"):
        ours, theirs = getattr(panel, name), getattr(expected, name)
        assert_array_equal(ours.data, theirs.data)
        assert_array_equal(ours.ticks, theirs.ticks)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(9))
def test_the_tail_is_the_end_of_the_whole(form, seed):
    rng = np.random.default_rng(seed)
    data = FORMS[form](spoiled(series(rng, ["30min", "B", "h"][seed % 3]), rng))
    timezone = "Europe/Berlin" if seed % 2 else None
    whole = to_panel(data, timezone=timezone)
    for rows in (1, 29, 45, 5000):
        assert_same(to_panel(data, timezone=timezone, like=whole, last=rows), whole.tail(rows))


@pytest.mark.parametrize("form", FORMS)
def test_only_recent_rows_are_put_on_the_grid(form, monkeypatch):
    data = FORMS[form](series(np.random.default_rng(0), rows=20_000).sort_index())
    whole = to_panel(data)
    sizes, place = [], frames.place_rows
    monkeypatch.setattr(
        frames, "place_rows", lambda r, *a, **k: sizes.append(len(r.frame)) or place(r, *a, **k)
    )
    assert len(to_panel(data, like=whole, last=96)) == 96
    assert sum(sizes) < 600


def test_faults_at_the_end_are_still_refused():
    frame = series(np.random.default_rng(0))
    whole = to_panel(frame)
    stray = pd.concat([frame, frame.iloc[:1].set_axis(pd.to_datetime(["2090"]))])
    for data, message in [(stray, "2090"), (frame[::2], "1 hour")]:
        with pytest.raises(CarnetError, match=message):
            to_panel(data, like=whole, last=24)
    later = frame.shift(1500, "30min")
    for data, message in [(stray[-1:], "2090"), (later[::2], "1 hour")]:
        with pytest.raises(CarnetError, match=message):
            append(whole, data)


@pytest.mark.parametrize("long", [False, True])
def test_appending_in_pieces_gives_the_whole(long):
    wide = series(np.random.default_rng(0), "D", rows=60)
    stale = wide.copy()
    stale.iloc[[20, 27, 34], 0] = 99

    def shaped(frame):
        frame = frame.assign(price=frame.index.day, visits=frame.index.month).reset_index()
        kept = ["ds", "price", "visits"]
        return frame.melt(kept, var_name="unique_id", value_name="y").dropna() if long else frame

    columns = Columns.of(known="price", past="visits", holidays="DE")
    panel = to_panel(shaped(stale[:40][["a", "b"]]), columns)
    for rows in (wide.iloc[[20, 27, 34], :1], wide[38:41][["b", "a"]], wide[["c"]][:41], wide[41:]):
        panel = append(panel, shaped(rows))
    assert_same(panel, to_panel(shaped(wide), columns))
    assert len(forecast_frame(panel, np.zeros((3, 2)))) == (6 if long else 2)


def sales(*rows):
    frame = pd.DataFrame(rows, columns=["unique_id", "ds", "y"])
    return frame.assign(ds=pd.Timestamp("2024") + pd.to_timedelta(frame.ds, "D"))


def test_absent_new_rows_are_zeros_and_erase_nothing():
    panel = to_panel(sales((1, 0, 5), (1, 1, 6), (1, 2, 7), (2, 0, 1)), Columns.of(absent="zero"))
    panel = append(panel, sales((1, 0, 4), (1, 2, np.nan), (1, 4, 8), (3, 3, 2)))
    expected = [[4, 6, 7, 0, 8], [1, 0, 0, 0, 0], [np.nan, np.nan, np.nan, 2, 0]]
    assert_array_equal(panel.dense().T, expected)
    assert forecast_frame(panel, np.zeros((3, 1))).unique_id.tolist() == [1, 2, 3]


def test_rows_without_timestamps_follow_the_last_one():
    array = np.arange(20.0).reshape(10, 2)
    assert_array_equal(append(to_panel(array[:7]).tail(3), array[7:]).dense(4), array[4:])


@pytest.mark.parametrize("absent", [None, "zero"])
def test_a_mistyped_year_is_refused_and_a_short_gap_is_named(absent):
    def table(days):
        return pd.DataFrame({"unique_id": "tea", "ds": pd.to_datetime(days), "y": 3.0})

    panel = to_panel(table(pd.date_range(end="2024-06-30", periods=120)), Columns(absent=absent))
    with pytest.raises(CarnetError, match=r"jump from 2024-07-01.* to 2025-07-02"):
        append(panel, table(["2024-07-01", "2025-07-02"]))
    assert not append(panel, table(["2024-07-01"])).notes
    (note,) = append(panel, table(["2024-07-03"])).notes
    assert "2 steps with no row" in note and (absent or "missing") in note
