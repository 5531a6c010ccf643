"""Types come back as they went in, before and after saving."""

import json
import pickle
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from carnet.data import Columns, append, forecast_frame, pack, to_panel, unpack, unpack_v1

pl = pytest.importorskip("polars")

WORDS, NUMBERS = ["ü", "007", "a/b"], [30, 1, 2]
ARROW_IDS = [
    *(pa.array(WORDS, kind) for kind in (pa.string(), pa.large_string())),
    *(pa.array(NUMBERS, kind) for kind in (pa.int64(), pa.uint8())),
    pa.array(WORDS).dictionary_encode(),
    pa.array(NUMBERS).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.int64())),
    pa.array([date(2020, 1, day) for day in NUMBERS]),
]
IDS = {
    "pandas": [
        *(pd.Series(WORDS, dtype=d) for d in (None, object, "string[python]", "string[pyarrow]")),
        *(pd.Series(NUMBERS, dtype=d) for d in ("int32", "Int64", "UInt8", float, "category")),
        pd.Series(pd.Categorical(WORDS, ["z", *WORDS], ordered=True)),
        pd.Series([2**63 + n for n in NUMBERS]),
        pd.Series([1, "b", 2.5]),
        pd.Series([("a", n) for n in NUMBERS]),
        pd.Series([Decimal(n) for n in NUMBERS]),
        pd.Series(pd.period_range("2020", periods=3, freq="M")),
        pd.Series(pd.date_range("2020", periods=3, tz="Asia/Tokyo")),
        *(pd.Series(pd.arrays.ArrowExtensionArray(ids)) for ids in ARROW_IDS),
    ],
    "pyarrow": ARROW_IDS,
    "polars": [
        *(pl.Series(WORDS, dtype=d) for d in (pl.String, pl.Categorical, pl.Enum(["z", *WORDS]))),
        *(pl.Series(NUMBERS, dtype=d) for d in (pl.Int64, pl.UInt16)),
    ],
}
DAYS = pd.date_range("2024-03-25", periods=12)
ARROW_TIMES = [
    *(pa.array(DAYS).cast(pa.timestamp(unit)) for unit in ("ms", "ns")),
    pa.array(DAYS.tz_localize("Europe/Berlin")),
    pa.array(DAYS.date),
    pa.array(range(12), pa.int32()),
]
TIMES = {
    "pandas": [
        *map(pd.Series, (DAYS.as_unit("s"), DAYS.tz_localize("Europe/Berlin"), DAYS.to_period())),
        pd.Series(DAYS.date),
        pd.Series(range(12), dtype="Int64"),
        *(pd.Series(pd.arrays.ArrowExtensionArray(times)) for times in ARROW_TIMES),
    ],
    "pyarrow": [*ARROW_TIMES, pa.array(DAYS.as_unit("s")), pa.array(DAYS.date, pa.date64())],
    "polars": [pl.Series(times) for times in ARROW_TIMES],
}


def table(library, **columns):
    """Each column is a pair of cells and the positions to take from them."""
    if library == "pandas":
        return pd.DataFrame(
            {k: v.take(at).reset_index(drop=True) for k, (v, at) in columns.items()}
        )
    if library == "polars":
        return pl.DataFrame({name: cells.gather(at) for name, (cells, at) in columns.items()})
    return pa.table({name: cells.take(at) for name, (cells, at) in columns.items()})


def saved(panel):
    header, arrays = pack(panel)
    return unpack(
        json.loads(json.dumps(header)), safetensors.numpy.load(safetensors.numpy.save(arrays))
    )


def assert_equal(answer, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(answer, expected)
    else:
        assert answer.schema == expected.schema
        assert pa.table(answer).to_pylist() == pa.table(expected).to_pylist()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from(["pandas", "pandas", "pyarrow", "polars"]), st.integers(0, 2))
def test_a_forecast_joins_to_its_input(data, library, keys):
    ids = {f"id{i}": data.draw(st.sampled_from(IDS[library])) for i in range(keys)}
    times = data.draw(st.sampled_from(TIMES[library]))
    ones = {"pandas": pd.Series, "pyarrow": pa.array, "polars": pl.Series}[library]([1.5])

    def rows(series, steps):
        series = series if keys else [0]
        who, when = np.repeat(series, len(steps)), np.tile(steps, len(series))
        named = {name: (cells, who) for name, cells in ids.items()}
        return table(library, **named, when=(times, when), sales=(ones, 0 * when))

    columns = Columns.of(list(ids), "when")
    whole = to_panel(rows([0, 1, 2], range(10)), columns)
    grown = append(saved(to_panel(rows([0, 1], range(9)), columns)), rows([0, 1, 2], [8, 9]))
    for panel in (whole, saved(whole.tail(3)), pickle.loads(pickle.dumps(whole)), saved(grown)):
        answer = forecast_frame(panel, np.full((len(panel.channels), 2), 1.5))
        assert_equal(answer, rows([0, 1, 2], [10, 11]))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index([3, 7], name="n"),
        pd.Index([date(2020, 1, 1), date(2020, 1, 2)]),
        pd.Index(["a", "caf\udce9"], dtype=object),
        pd.CategoricalIndex(["a", "b"]),
        pd.MultiIndex.from_product([["x"], [1, 2]], names=["field", None]),
    ],
)
def test_a_wide_frames_labels_are_saved(labels):
    frame = pd.DataFrame(1.5, DAYS, labels)
    answer = forecast_frame(saved(to_panel(frame[:10])), np.full((2, 2), 1.5))
    pd.testing.assert_frame_equal(answer, frame[10:], check_freq=False)


def test_covariates_and_roles_are_saved():
    frame = pd.DataFrame({"a": 1.5, "sky": ["sun", "rain"] * 6, "visits": 3}, DAYS)
    panel = to_panel(frame, Columns.of(known="sky", past="visits", holidays="DE", absent="zero"))
    again = saved(panel)
    for name in ("columns", "known_columns", "past_columns", "clock", "channels"):
        assert getattr(again, name) == getattr(panel, name)
    np.testing.assert_array_equal(again.known.data, panel.known.data)


def test_arrays_that_do_not_fit_together_are_refused():
    header, arrays = pack(to_panel(np.ones((5, 2))))
    with pytest.raises(ValueError, match="do not fit"):
        unpack(header, arrays | {"values.offsets": np.array([0, 5, 10**12])})


@pytest.mark.parametrize("order", [["time", "day", "load"], ["day", "time", "load"]])
def test_an_hourly_polars_frame_with_a_date_column_keeps_its_hours(order):
    hours = pd.date_range("2024", periods=75, freq="h")
    frame = pl.DataFrame({"time": hours, "day": hours.date.tolist(), "load": 1.5})
    answer = forecast_frame(to_panel(frame[:72].select(order)), np.full((1, 3), 1.5))
    assert answer.equals(frame[72:].drop("day"))


@pytest.mark.parametrize("kind", ["wide", "long"])
def test_the_rows_of_a_version_1_file_are_read(kind):
    labels = {"data": [7, 3], "dtype": "int64", "names": [None]}
    names = json.dumps({"channels": ["7", "3"], "labels": labels}).encode()
    form = {"kind": kind, "flat": False, "library": "pandas", "labels": None, "time_name": "ds"}
    form |= {"time_in_index": kind == "wide", "time_dtype": "datetime64[s]", "time_style": None}
    clock = {"unit": "microsecond", "size": 86_400_000_000}
    header = {"form": form, "clock": clock, "first": 10, "missing": []}
    arrays = {"recent.filled": np.arange(4.0).reshape(2, 2), "recent.observed": np.eye(2) > 0}
    panel = saved(unpack_v1(header, arrays | {"names": np.frombuffer(names, np.uint8)}))
    np.testing.assert_array_equal(panel.dense(), [[0, np.nan], [np.nan, 3]])
    day = pd.DatetimeIndex(["1970-01-13"], name="ds").as_unit("s")
    expected = pd.DataFrame({"unique_id": [7, 3], "ds": day.repeat(2), "CARNet": 1.0})
    expected = pd.DataFrame(1.0, day, [7, 3]) if kind == "wide" else expected
    assert_equal(forecast_frame(panel, np.ones((2, 1))), expected)
