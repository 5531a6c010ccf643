import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import find_markers, forward_fill, mask_markers, tail, to_panel, to_tail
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


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(12))
def test_the_tail_is_the_end_of_the_whole(form, seed):
    rng = np.random.default_rng(seed)
    data = FORMS[form](spoiled(series(rng, ["30min", "B", "h"][seed % 3]), rng))
    timezone = "Europe/Berlin" if seed % 2 else None
    whole = to_panel(data, timezone=timezone)
    markers = find_markers(whole.values)
    values, _ = mask_markers(whole.values, markers, whole.channels)
    for rows in (1, 24, 29, 45, 5000):
        end, filled = to_tail(
            data,
            rows,
            timezone=timezone,
            clock=whole.clock,
            channels=whole.channels,
            markers=markers,
        )
        assert_array_equal(end.values, values[-rows:])
        assert_array_equal(filled, forward_fill(values)[-rows:])
        assert_array_equal(end.positions(), whole.positions()[-rows:])


@pytest.mark.parametrize("form", FORMS)
def test_only_recent_rows_are_put_on_the_grid(form, monkeypatch):
    data = FORMS[form](series(np.random.default_rng(0), rows=20_000))
    whole = to_panel(data)
    sizes, convert = [], tail.frame_to_panel
    monkeypatch.setattr(
        tail, "frame_to_panel", lambda f, *a, **k: sizes.append(len(f)) or convert(f, *a, **k)
    )
    to_tail(data, 96, clock=whole.clock, channels=whole.channels)
    assert 96 <= sum(sizes) < 500


def test_faults_at_the_end_are_still_refused():
    frame = series(np.random.default_rng(0))
    whole = to_panel(frame)
    stray = pd.concat([frame, frame.iloc[:1].set_axis(pd.to_datetime(["2090"]))])
    for data, message in [(stray, "2090"), (frame[["a", "b"]], "'c'"), (frame[::2], "1 hour")]:
        with pytest.raises(CarnetError, match=message):
            to_tail(data, 24, clock=whole.clock, channels=whole.channels)
