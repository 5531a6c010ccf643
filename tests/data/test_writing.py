import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from carnet.data import read_series, write_frame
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
