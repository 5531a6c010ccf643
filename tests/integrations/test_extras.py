import importlib
import subprocess
import sys

import pytest

from carnet import CarnetError
from carnet.cli import main

PACKAGES = {"sktime": "sktime", "neuralforecast": "neuralforecast", "onnx": "onnxscript"}


def hide(monkeypatch, extra):
    """Make `extra` look as if it were not installed."""
    package = PACKAGES[extra]
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"carnet.integrations.{extra}", raising=False)
    monkeypatch.delattr(importlib.import_module("carnet.integrations"), extra, raising=False)


@pytest.mark.parametrize("extra", PACKAGES)
def test_a_missing_extra_gives_its_install_command(monkeypatch, extra):
    hide(monkeypatch, extra)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"') as raised:
        importlib.import_module(f"carnet.integrations.{extra}")
    assert isinstance(raised.value, CarnetError)


def test_export_without_its_extra_ends_in_a_sentence(monkeypatch, tmp_path):
    hide(monkeypatch, "onnx")
    with pytest.raises(SystemExit, match=r'^error: .*pip install "\.\[onnx\]"'):
        main(["export", str(tmp_path / "model"), "--out", str(tmp_path / "model.onnx")])


def test_carnet_imports_no_extra():
    code = "import sys, carnet.cli, carnet.forecasting.forecaster; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "carnet.forecasting.forecaster" in modules
    assert not {*PACKAGES.values(), "onnx", "onnxruntime", "polars"} & set(modules)
