import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from carnet.data import Columns, read_series, to_panel, with_future
from carnet.errors import CarnetError

DAYS = pd.date_range("2024-04-20", periods=13, name="ds")
WIDE = pd.DataFrame(
    {
        "a": np.arange(13.0),
        "b": 2.0,
        "price": np.arange(13) / 4,
        "promo": np.arange(13) % 2 == 0,
        "sky": ["sun", "rain"] * 6 + ["hail"],
        "visits": np.arange(13) + 100,
    },
    DAYS,
)
LONG = WIDE.reset_index().melt(["ds", *WIDE.columns[2:]], var_name="unique_id", value_name="y")
LONG["price"] += LONG["unique_id"] == "b"
COLUMNS = Columns.of(known=["price", "promo", "sky"], past="visits")


def split(frame):
    early = frame.get("ds", frame.index) < DAYS[10]
    return frame[early], frame[~early]


def ahead(panel, horizon=3):
    series = np.arange(len(panel.channels))[:, None]
    return panel.known.at(series, panel.ends[:, None] + np.arange(horizon))


@pytest.mark.parametrize("frame", [WIDE, LONG], ids=["wide", "long"])
def test_the_future_comes_as_a_frame_or_as_last_rows(frame):
    history, future = split(frame)
    fitted = to_panel(history, COLUMNS)
    assert fitted.channels == ("a", "b")
    assert fitted.known.shared == (frame is WIDE)
    assert fitted.known_columns[2].categories == ("rain", "sun")
    future = future.drop(columns=["a", "b", "y", "visits"], errors="ignore")
    given = with_future(fitted, 3, future[::-1])
    appended = with_future(to_panel(pd.concat([history, future]), like=fitted, last=4), 3)
    expected = np.array([[[2.5, 1, 1], [2.75, 0, 0], [3, 1, 2]]] * 2)
    expected[1, :, 0] += frame is LONG
    for panel in (given, appended):
        assert_array_equal(panel.ends, fitted.ends)
        assert_array_equal(ahead(panel), expected)
        assert_array_equal(panel.past.at(1, panel.ends[1] + [-1, 0]), [[109], [np.nan]])
        assert "'hail'" in " ".join(panel.notes)


def test_one_future_can_serve_every_series_of_a_long_frame():
    panel = with_future(to_panel(split(LONG)[0], COLUMNS), 3, split(WIDE)[1])
    assert_array_equal(ahead(panel)[..., 0], [[2.5, 2.75, 3]] * 2)


def test_a_missing_future_value_is_named():
    history, future = split(LONG)
    panel = to_panel(history, COLUMNS)
    for given, message in [
        (None, "'price' of 'a' has no value for 2024-04-30"),
        (future[:-1], "'price' of 'b' has no value for 2024-05-02"),
        (future.assign(sky=future.sky.where(future.ds != DAYS[11])), "'sky' of 'a'.*2024-05-01"),
        (future.drop(columns="promo"), "no column 'promo'.*2024-04-30"),
        (future.assign(price="dear"), "'price' should hold numbers"),
    ]:
        with pytest.raises(CarnetError, match=message):
            with_future(panel, 3, given)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.drop(columns="region"), "The future frame has no column 'region'"),
        (lambda d: d.drop(columns=["region", "shop"]), "The future frame has no column 'region'"),
        (lambda d: d.drop(columns="promo"), "The future frame has no column 'promo'"),
        (lambda d: d.drop(columns="ds"), "the future frame has none"),
        (lambda d: d[:0], "The future frame is empty"),
        (lambda d: d.to_dict(), "The future frame is of type dict"),
    ],
)
def test_a_faulty_future_is_not_called_the_data(spoil, message):
    history, future = split(LONG.rename(columns={"unique_id": "shop"}).assign(region="north"))
    panel = to_panel(history, Columns.of(["region", "shop"], known=["price", "promo"]))
    with pytest.raises(CarnetError, match=message):
        with_future(panel, 3, spoil(future[["region", "shop", "ds", "price", "promo"]]))


def test_a_future_needs_no_ids_where_the_series_rows_agree():
    history, future = split(LONG)
    panel = to_panel(history, Columns.of(known="promo"))
    found = with_future(panel, 3, future[["ds", "promo"]])
    assert_array_equal(ahead(found)[..., 0], [[1, 0, 1]] * 2)


def test_without_timestamps_the_future_follows_the_last_row():
    frame = WIDE.reset_index(drop=True)
    panel = with_future(to_panel(frame[:10], COLUMNS), 3, frame[10:])
    assert_array_equal(ahead(panel)[0, :, 0], [2.5, 2.75, 3])


@pytest.mark.parametrize("frame", [WIDE, LONG], ids=["wide", "long"])
def test_a_file_keeps_its_covariates_and_future_rows(frame, tmp_path):
    history, future = split(frame)
    frame = pd.concat([history, future.drop(columns=["a", "b", "y", "visits"], errors="ignore")])
    frame.to_csv(tmp_path / "data.csv", index="ds" not in frame)
    read = read_series(tmp_path / "data.csv", known=COLUMNS.known, past="visits")
    assert (read["promo"].dtype, read["sky"].dtype) == ("boolean", "category")
    panel, expected = to_panel(read, COLUMNS), to_panel(frame, COLUMNS)
    assert panel.known_columns == expected.known_columns
    for tracks in ("values", "known", "past"):
        assert_array_equal(getattr(panel, tracks).data, getattr(expected, tracks).data)


def test_codes_that_are_mostly_zero_and_events_that_are_mostly_blank_are_categories():
    frame = WIDE[["a"]].assign(state=["0"] * 11 + ["a", "b"], event=[None] * 12 + ["fair"])
    panel = to_panel(frame, Columns.of(known=["state", "event"]))
    assert [each.categories for each in panel.known_columns] == [("0", "a", "b"), ("", "fair")]
    assert not np.isnan(panel.known.data).any()


def test_a_marker_in_a_covariate_is_missing():
    frame = WIDE.assign(price=WIDE.price.mask(DAYS[3] == DAYS, -9999))
    assert np.argwhere(np.isnan(to_panel(frame, COLUMNS).known.data)).tolist() == [[3, 0]]


def test_holidays_are_known_columns_that_need_no_future():
    panel = with_future(to_panel(WIDE[["a"]][:10], Columns.of(holidays="DE")), 3)
    assert_array_equal(ahead(panel)[0], [[0, 1, 0], [1, 0, 0], [0, 0, 1]])  # around 1 May


@pytest.mark.parametrize(
    ("freq", "place", "count"),
    [("h", "DE", 24), ("h", "de-by", 48), ("W", "DE-BY", 2), ("ME", "DE-BY", 2)],
)
def test_holidays_follow_the_place_the_zone_and_the_step(freq, place, count):
    index = pd.date_range("2023-12-31", "2024-03-10", freq=freq, tz="Europe/Berlin")[freq == "ME" :]
    panel = to_panel(pd.Series(1.5, index), Columns.of(holidays=place))
    assert panel.known.data[:, 0].sum() == count
    if freq == "h":
        assert index[panel.known.data[:, 0].argmax()].isoformat() == "2024-01-01T00:00:00+01:00"


@pytest.mark.parametrize(("place", "message"), [("XX", "country's code"), ("DE-XX", "BY")])
def test_an_unknown_place_is_refused(place, message):
    with pytest.raises(CarnetError, match=message):
        to_panel(WIDE, Columns.of(holidays=place))
