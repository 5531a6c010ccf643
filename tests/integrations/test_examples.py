"""Run the examples of docs/ecosystem.md as they are written."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from carnet import Forecaster
from carnet.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "ecosystem.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load.to_csv("load.csv")


def example(heading, language="python"):
    return re.search(rf"\n## {heading}\n.*?```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def run(heading):
    exec(example(heading), names := {})
    return names


def test_polars_and_pyarrow():
    pl = pytest.importorskip("polars")
    names = run("polars and pyarrow")
    assert isinstance(names["forecast"], pl.DataFrame) and isinstance(names["table"], pa.Table)
    assert names["forecast"]["north"].to_list() == names["table"]["north"].to_pylist()


def test_sktime():
    pytest.importorskip("sktime")
    names = run("sktime")
    assert names["forecast"].shape == (24, 2)
    assert (names["intervals"]["north", 0.8, "lower"] < names["forecast"]["north"]).all()


@pytest.mark.filterwarnings("ignore")
def test_neuralforecast():
    pytest.importorskip("neuralforecast")
    means = run("neuralforecast")["forecast"].groupby("unique_id")["CARNet"].mean()
    np.testing.assert_allclose(means, [10, 50], atol=1)


def test_onnx_where_torch_cannot_be_imported(load):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    for line in example("ONNX", "sh").splitlines():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line)[1:])
    before = "import sys; sys.modules.update(torch=None, carnet=None)"
    code = f"{before}\n{example('ONNX')}\nprint(json.dumps(forecast.tolist()))"
    forecast = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    expected = Forecaster.load("load.safetensors").predict()
    assert ((expected - np.array(forecast)).abs() < 1e-4 * load.std()).all(axis=None)
