"""Files that are encoded, cut off or stacked in ways that could be misread."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from carnet.data import read_series
from carnet.errors import CarnetError

INDEX = pd.date_range("2024-01-01", periods=40, name="Date")
CLEAN = pd.DataFrame(np.random.default_rng(0).uniform(100, 130, (40, 4)).round(2), INDEX, [*"abcd"])
CSV = CLEAN.to_csv(lineterminator="\n", float_format="%.2f")
BODY = CSV.split("\n", 1)[1]


@pytest.mark.parametrize("name", ["Δp", "°C", "µg/m³", "Ã©", "전력", "负荷"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_as_it_is(read, name, encoding):
    content = CLEAN.rename(columns={"a": name}).to_csv().encode(encoding)
    for frame in (read(content), read(content, encoding=encoding)):
        assert (frame.index.name, frame.columns[0]) == ("Date", name)


@pytest.mark.parametrize(("ending", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
def test_compressed_text(tmp_path, ending, codec):
    with pa.output_stream(tmp_path / f"a.csv.{ending}", compression=codec) as stream:
        stream.write(CSV.encode())
    assert_array_equal(read_series(tmp_path / f"a.csv.{ending}"), CLEAN)


def test_a_folder_of_parquet_parts(tmp_path):
    long = CLEAN.reset_index().melt("Date", var_name="shop", value_name="sales")
    long.to_parquet(tmp_path / "sales", partition_cols=["shop"], index=False)
    (tmp_path / "sales" / "_SUCCESS").touch()
    assert read_series(tmp_path / "sales").to_dict("list") == CLEAN.to_dict("list")
    (tmp_path / "a.csv").write_text(CSV)
    with pytest.raises(CarnetError, match="is a folder"):
        read_series(tmp_path)


@pytest.mark.parametrize("lost", [*range(2, 7), *range(8, 39)])
def test_a_cut_last_line_gives_no_wrong_value(read, lost):
    frame = read(CSV[:-lost])
    assert list(frame.index) == list(INDEX[: len(frame)]) and len(frame) >= 39
    assert not ((frame - CLEAN).abs() >= 1).any(axis=None)  # at worst, decimals are lost
    if frame.count().sum() < CLEAN.size:
        assert frame.attrs["notes"]


def test_a_whole_last_line_needs_no_line_break(read):
    assert_array_equal(read(CSV[:-1]), CLEAN)
    assert read(CSV + "2024-02-10,101.5,102.5,103.5,0").iloc[-1, -1] == 0
    assert read(CSV + "2024-02-10,101.5,102.5,103.5,99").iloc[-1, -1] == 99


@pytest.mark.parametrize(
    "header",
    [
        "Price,Close,Close,Open,Open\nTicker,A,B,A,B\nDate,,,,\n",
        "Prices\n\n,Close,Close,Open,Open\nDate,A,B,A,B\n",
        ",Close,,Open,\nDate,A,B,A,B\n",
        "Date,Close,,Open,\n,A,B,A,B\n",
    ],
)
def test_two_header_rows_are_joined(read, header):
    frame = read(header + BODY)
    assert (frame.index.name, *frame) == ("Date", "Close A", "Close B", "Open A", "Open B")
    assert_array_equal(frame, CLEAN)


def test_a_title_does_not_join_the_names(read):
    assert list(read("Report,for,May\nDate,a,b,c,d\n" + BODY)) == [*"abcd"]
