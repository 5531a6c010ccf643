import os
from pathlib import Path

import pytest

from carnet.data import read_series

FOLDER = Path(os.environ.get("CARNET_DATA", "."))


def read(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not in CARNET_DATA")
    return read_series(FOLDER / name)


@pytest.mark.parametrize(
    ("name", "shape", "start"),
    [
        ("ETTh1.csv.gz", (17420, 7), "2016-07-01 00:00:00"),
        ("weather.csv.gz", (52704, 21), "2020-01-01 00:10:00"),
        ("solar_74_days.parquet", (10608, 137), "2018-10-19 08:00:00"),
        ("nyc_taxi_od.csv.gz", (1464, 900), "0"),
        ("hangzhou_metro.csv.gz", (2700, 80), "0"),
        ("messy/uci_air_quality.csv", (9357, 13), "2004-03-10 18:00:00"),
        ("messy/montreal_bikes_2012.csv", (310, 7), "2012-01-01 00:00:00"),
        ("messy/open_meteo_berlin_daily.csv", (3654, 18), "2014-10-28 00:00:00"),
        ("messy/nixtla_long_pjm.csv", (4388, 5), "2023-10-01 04:00:00+00:00"),
    ],
)
def test_real_files(name, shape, start):
    frame = read(name)
    assert (frame.shape, str(frame.index[0])) == (shape, start)
    assert not frame.isin([-200, -9999]).any(axis=None)


def test_series_that_share_no_dates_stay_long():
    starts = read("messy/nixtla_long_prices.csv").groupby("unique_id")["ds"].min()
    assert (starts["BE"].year, starts["NP"].year) == (2016, 2018)
