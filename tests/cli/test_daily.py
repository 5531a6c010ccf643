"""The daily routine on a table with its own names, and what must not be lost or exposed in it."""

import io
import json
import os
from pathlib import Path

import pandas as pd
import pytest

from carnet import Forecaster
from carnet.cli.outputs import sole_writer
from carnet.forecasting import fitting

FIT = "sales.csv --horizon 4 --epochs 1 --id-column region,item --value-column units --known price"


def read(text):
    return pd.read_csv(io.StringIO(text), dtype={"item": str})


@pytest.fixture
def model(carnet, sales):
    assert carnet(f"fit {FIT} --out model")[0] == 0
    return Path("model")


def test_update_moves_the_forecast_on_and_keeps_the_model_private(carnet, model):
    model.chmod(0o600)
    assert carnet("update model new.csv")[0] == 0
    out = carnet("predict model --future prices.csv --quantiles 0.1,0.9")[1]
    result = read(out)
    assert list(result) == ["region", "item", "week", "units", "units-q0.1", "units-q0.9"]
    assert (result.week.min(), set(result["item"])) == ("2024-05-06", {"007", "tea, green"})
    assert result.units.equals(result.units.round(2))
    assert model.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["model", "new.csv", "prices.csv", "sales.csv"]


def test_a_refused_update_leaves_the_model_as_it_was(carnet, model):
    before = model.read_bytes()
    assert "no column 'units'" in carnet("update model prices.csv")[0]
    assert model.read_bytes() == before


def test_an_update_with_a_header_and_no_rows_leaves_the_model_alone(carnet, model, sales):
    before = model.stat()
    sales[:0].to_csv("none.csv", index=False)
    sales[:0].to_parquet("none.parquet")
    sales[:0].to_excel("none.xlsx", index=False, startrow=2)
    Path("unended.csv").write_text(";".join(sales))
    for name in ("none.csv", "none.parquet", "none.xlsx", "unended.csv", "none.csv --header 1"):
        status, _, err = carnet(f"update model {name}")
        assert status == 0
        assert "no rows, so the model is unchanged" in err
    for text, cause in [("", "empty"), ("Access denied\n", "'Access denied'")]:
        Path("failed.csv").write_text(text)
        assert cause in carnet("update model failed.csv")[0]
    assert (model.stat().st_ino, model.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_second_writer_of_a_model_is_refused_at_once(carnet, model):
    with sole_writer(model):
        for line in (f"fit {FIT} --out ./model", "update model new.csv"):
            status, _, err = carnet(line)
            assert status.startswith("error: Another carnet run is writing")
            assert err == ""


def test_start_from_needs_no_other_setting_and_may_replace_its_model(carnet, model):
    assert carnet("fit sales.csv --start-from model --out model --epochs 1")[0] == 0
    loaded = Forecaster.load(model)
    assert (loaded.horizon, loaded.known) == (4, ["price"])
    assert "--horizon" in carnet("fit sales.csv --out other")[2]


def test_a_backtest_prints_the_worst_series_first_and_draws_those_asked_for(carnet, sales):
    line = f"backtest {FIT} --n-windows 3"
    *series, total = json.loads(carnet(f"{line} --json")[1])["metrics"]
    out = carnet(f"{line} --plot plot.svg --series south/007")[1]
    names = [each["series"] for each in sorted(series, key=lambda each: -each["mase"])]
    assert sorted(names, key=out.index) == names
    assert f"{total['mae']:.3g} ({total['baseline_mae']:.3g})" in out.splitlines()[-3]
    assert "south/007" in Path("plot.svg").read_text()
    assert "north/007" not in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "'price' of 'north/007' has no value for 2024-04-22"),
        ("--future prices.csv --plot a.png --series east", "no series 'east'"),
        ("--future prices.csv --quantiles half", "--quantiles takes numbers"),
        ("--future prices.csv --out prices.csv", "already an input"),
        ("--horizon 300000 --out next.xlsx", "1,200,000 rows"),
    ],
)
def test_what_cannot_be_delivered_is_refused_before_training(
    carnet, sales, monkeypatch, options, cause
):
    monkeypatch.delattr(fitting, "fit")
    assert cause in carnet(f"forecast {FIT} {options}")[0]


@pytest.mark.parametrize("words", [[True, False], ["yes", "no"], ["flyer", "none at all"]])
def test_a_file_of_future_values_may_hold_no_number(carnet, sales, words):
    sales["price"] = sales.price.map(dict(zip([2.5, 3.0], words, strict=True)))
    sales = sales[sales["item"] != "007"].drop(columns="item")
    sales[sales.week < "2024-01-01"].to_csv("sales.csv", index=False)
    sales[sales.week >= "2024-01-01"].drop(columns="units").to_csv("prices.csv", index=False)
    result = read(carnet(f"forecast {FIT.replace(',item', '')} --future prices.csv")[1])
    assert result.week.min() == "2024-01-01"
