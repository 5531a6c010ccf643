import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import carnet
from carnet import CARNet, CarnetError, Forecaster
from carnet.cli import main
from carnet.data import to_panel
from carnet.training.trainer import seeded

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")

from carnet.integrations import onnx  # noqa: E402

TARGETS = ["tiny", "huge", "steady", "solar", "constant"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def frame(load):
    wave = load["north"] - 10
    channels = {"huge": 1e9 + wave, "steady": 1000 + 0.001 * wave, "tiny": 1e-9 * (3 + wave)}
    return load.assign(**channels, solar=wave.clip(0), constant=7.0)


@pytest.fixture(scope="module")
def forecaster(frame, small):
    """Two members that differ in look-back, depth and norm, with a cycle that matters."""
    forecaster = Forecaster(6, targets=TARGETS, cycle=24, **small).fit(frame)
    state = forecaster.state_
    first = state.model.members[0]
    config = replace(first.config, lookback=10, layers=2, instance_norm=False)
    members = [first, seeded(lambda: CARNet(config), 0).eval()]
    for member in members:
        member.cycle.data.normal_(generator=torch.Generator().manual_seed(0))
    state = replace(state, recent=replace(state.recent, missing=("-77", "none")))
    return forecaster._adopt(replace(state, model=replace(state.model, members=members)))


@pytest.fixture(scope="module")
def exported(forecaster, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    onnx.export(forecaster, path)
    return path


def compare(path, forecaster, windows):
    """Run `windows` as one batch, hold the result to `predict`, and return it."""
    values = np.stack([window.to_numpy() for window in windows])
    phase = np.array([window.index[-1].hour + 1 for window in windows])
    forecast = onnxruntime.InferenceSession(path).run(None, {"values": values, "phase": phase})[0]
    expected = np.stack([forecaster.predict(window).to_numpy() for window in windows])
    unit = forecaster.state_.model.unit
    np.testing.assert_allclose((forecast - expected) / unit, 0 * expected, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(np.isnan(forecast), np.isnan(expected))
    return forecast


@pytest.mark.parametrize("batch", [1, 2, 25])
def test_agrees_with_predict_at_every_scale(exported, forecaster, frame, batch):
    windows = [frame[start : start + 24].assign(constant=start) for start in range(batch)]
    forecast = compare(exported, forecaster, windows)
    assert np.isfinite(forecast).all()
    assert forecast[-1, :, TARGETS.index("constant")].tolist() == [batch - 1] * 6


def test_a_floor_holds_until_a_value_is_clearly_negative(exported, forecaster, frame):
    lowest = []
    for value in (-0.001, -0.1):
        windows = [frame[:24].assign(solar=[value, *100 * spike]) for spike in np.eye(23)]
        lowest.append(compare(exported, forecaster, windows)[..., TARGETS.index("solar")].min())
    assert lowest[1] < lowest[0] == 0


def test_missing_and_absurd_values_are_read_as_predict_reads_them(exported, forecaster, frame):
    windows = [frame[:24].copy() for _ in range(4)]
    windows[0].iloc[1:23, 2] = np.nan
    windows[0].iloc[:5, 3] = np.nan
    windows[1].iloc[-1] = [np.nan, -999, -9999, np.inf, -200, -np.inf, np.nan]
    windows[2].iloc[-10:, 2] = np.nan
    windows[3].iloc[-2, 2] = -77
    windows[3].iloc[3, 0] = 1e300
    forecast = compare(exported, forecaster, windows)
    assert np.argwhere(np.isnan(forecast).any(1)).tolist() == [[2, TARGETS.index("huge")]]


def test_the_file_describes_itself_and_not_the_machine(exported, frame, capfd):
    session = onnxruntime.InferenceSession(exported)
    assert capfd.readouterr().err == ""
    meta = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (meta["channels"], meta["targets"]) == (list(frame), TARGETS)
    assert (meta["lookback"], meta["horizon"], meta["cycle"]) == (24, 6, 24)
    assert "1 hour from 1970-01-01T00:00:00" in meta["phase"]
    assert [each.shape for each in session.get_inputs()] == [["batch", 24, 7], ["batch"]]
    assert session.get_outputs()[0].shape == ["batch", 6, 5]
    assert str(Path(carnet.__file__).parent).encode() not in exported.read_bytes()
    assert list(exported.parent.iterdir()) == [exported]


def documented_position(clock, t):
    if clock["unit"] == "count":
        return (t - clock["origin"]) // clock["size"]
    origin = pd.Timestamp(clock["origin"])
    t = t.tz_convert(clock["timezone"]).tz_localize(None) if clock["timezone"] else t
    if clock["unit"] == "business day":
        return np.busday_count(origin.date(), t.date(), clock["weekdays"])
    if clock["unit"] == "month":
        return (12 * (t.year - origin.year) + t.month - origin.month) // clock["size"]
    return (t - origin) // pd.Timedelta(microseconds=clock["size"])


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "Asia/Kolkata"])
@pytest.mark.parametrize("step", ["15min", "h", "6h", "24h", "D", "B", "W", "MS", "BME", "QE", 5])
def test_the_documented_phase_is_the_models(forecaster, step, zone):
    if isinstance(step, int):
        times = pd.RangeIndex(3, 303, step, name="step")
    else:
        times = pd.date_range("2024-03-30 20:10", periods=60, freq=step, tz=zone)
    panel = to_panel(pd.DataFrame({"a": 1.0}, times))
    recent = replace(forecaster.state_.recent, clock=panel.clock)
    clock = json.loads(onnx.metadata(replace(forecaster.state_, recent=recent))["clock"])
    assert [documented_position(clock, t) for t in times] == panel.positions().tolist()


def test_a_failed_export_keeps_the_old_file(forecaster, tmp_path, monkeypatch):
    def fail(program, path, **options):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", fail)
    monkeypatch.setattr(onnx.Graph, "forward", lambda self, values, phase: values + phase[0])
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        onnx.export(forecaster, path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


def test_the_model_file_is_never_overwritten(forecaster, tmp_path):
    forecaster.save(model := tmp_path / "model")
    before = model.read_bytes()
    (link := tmp_path / "link.onnx").symlink_to(model)
    for out in (model, link):
        with pytest.raises(SystemExit, match="already an input"):
            main(["export", str(model), "--out", str(out)])
    assert model.read_bytes() == before


def test_a_model_too_large_for_one_file_is_refused(forecaster, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_BYTES", 1000)
    with pytest.raises(CarnetError, match="an ONNX file holds"):
        onnx.export(forecaster, tmp_path / "model.onnx")
