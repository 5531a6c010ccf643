import gzip
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from carnet.data import read_series
from carnet.data.files import limits
from carnet.errors import CarnetError

ROWS = "a,b\n" + "1.5,2.5\n" * 300


def test_a_gzip_that_unpacks_past_memory(read):
    with pytest.raises(CarnetError, match="unpacks to more than 200 times"):
        read(gzip.compress(b"1,2\n" * 2_500_000) * 1000, "a.csv.gz")


def test_a_parquet_file_that_unpacks_past_memory(tmp_path):
    part = pa.table({"a": pa.nulls(1_000_000, pa.float64())})
    with pyarrow.parquet.ParquetWriter(tmp_path / "a.parquet", part.schema) as writer:
        for _ in range(20):
            writer.write_table(part)
    with pytest.raises(CarnetError, match="unpacks to more than 200 times"):
        read_series(tmp_path / "a.parquet")


def test_an_array_that_claims_more_than_it_holds(read):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**5)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    with pytest.raises(CarnetError, match="cannot be read"):
        read(file.getvalue(), "a.npy")


def test_a_file_too_large_for_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e9))
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(CarnetError, match="a fifth of the free memory"):
        read_series(tmp_path / "a.csv")


@pytest.mark.parametrize("above", ["", ROWS], ids=["first", "later"])
def test_a_line_of_ten_megabytes(read, above):
    with pytest.raises(CarnetError, match="longer than the limit"):
        read(above + "1.5," * 2_500_000 + "\n" + ROWS)


def test_too_many_columns(read):
    with pytest.raises(CarnetError, match="300,001 columns"):
        read("1," * 300_000 + "1\n")


def test_one_line_far_wider_than_the_rest(read):
    with pytest.raises(CarnetError, match="100,001 cells"):
        read(ROWS + "1," * 100_000 + "1\n")


def test_wide_files_within_the_limits(read):
    frame = pd.DataFrame(np.arange(3 * 5000).reshape(3, -1) / 8).add_prefix("s")
    assert read(frame).shape == read(frame.to_parquet(), "a.parquet").shape == frame.shape
