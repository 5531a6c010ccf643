import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from carnet.data import read_series, write_frame
from carnet.data.files.writing import check_size
from carnet.errors import CarnetError

INDEX = pd.date_range("2024-03-30", periods=40, freq="h", name="when")
FRAME = pd.DataFrame(np.arange(80).reshape(40, 2) / 4 - 5, INDEX, ["Zürich, HB", "b"])
FORMULAS = pd.DataFrame({"unique_id": ["=1+1", "@A1"], "-x": [-1.5, np.nan]})


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("ending", ["csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_what_is_written_reads_back(tmp_path, ending, zone):
    frame = FRAME.tz_localize("UTC").tz_convert(zone) if zone else FRAME
    write_frame(frame, tmp_path / f"out.{ending}")
    assert read_series(tmp_path / f"out.{ending}").to_csv() == frame.to_csv()


def test_names_stay_text_in_csv_and_numbers_stay_numbers():
    write_frame(FORMULAS, stream := io.StringIO())
    assert stream.getvalue() == "unique_id,'-x\n'=1+1,-1.5\n'@A1,\n"
    assert FORMULAS["unique_id"][0] == "=1+1"


def test_names_stay_text_in_a_workbook(tmp_path):
    write_frame(FORMULAS, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells] == [("=1+1", "s"), (-1.5, "n")]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(CarnetError, match="parquet"):
        write_frame(FRAME, tmp_path / "out.doc")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_no_part_of_a_name_becomes_a_formula(dtype):
    names = pd.Series(["a;=1+1;", " +b", "c-d", "\te", None], dtype=dtype)
    write_frame(pd.DataFrame({"id": names, "y": -1}), stream := io.StringIO())
    assert stream.getvalue() == "id,y\na;'=1+1;,-1\n' +b,-1\nc-d,-1\n'\te,-1\n,-1\n"


def test_dates_before_1900_are_text_in_a_workbook(tmp_path):
    frame = FRAME.set_axis(pd.date_range("1880", periods=40, freq="YS", name="when"))
    write_frame(frame, tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"].value == "1880-01-01 00:00:00"
    assert read_series(tmp_path / "out.xlsx").to_csv() == frame.to_csv()


@pytest.mark.parametrize("size", [(1_048_576, 3), (24, 16_385)])
def test_a_result_too_large_for_a_sheet_is_known_in_advance(size):
    check_size("out.csv", *size)
    check_size("out.xlsx", 1_048_575, 16_384)
    with pytest.raises(CarnetError, match="CSV or Parquet"):
        check_size("out.xlsx", *size)
