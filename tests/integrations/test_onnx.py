import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import carnet
from carnet import CarnetError, Forecaster
from carnet.cli import main
from carnet.data import Table, to_panel
from carnet.data.text.numerals import Spelling

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")

from carnet.integrations import onnx  # noqa: E402

TARGETS = ["huge", "steady", "tiny", "solar", "constant"]
CHANNELS = ["north", "south", *TARGETS]
SKIES = ["fog", "rain", "sun"]
ROWS = 48
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def frame(load):
    rng = np.random.default_rng(0)
    covariates = {"price": 5 + rng.random(400), "sky": rng.choice(SKIES, 400), "visits": load.south}
    wave = load["north"] - 10 + covariates["price"] - 5.5 + (covariates["sky"] == "sun")
    channels = {"huge": 1e9 + wave, "steady": 1000 + 0.001 * wave, "tiny": 1e-9 * (3 + wave)}
    return load.assign(**channels, solar=wave.clip(0), constant=7.0, **covariates)


@pytest.fixture(scope="module")
def forecaster(frame):
    """The default recipe, with covariates and with a CARNet among its members."""
    roles = {"targets": TARGETS, "known": ["price", "sky"], "past": "visits"}
    forecaster = Forecaster(6, **roles, lookback=ROWS, epochs=2, device="cpu")
    forecaster.fit(Table(frame, spelling=Spelling(missing=("-77", "none"))))
    assert "carnet" in [member.kind for member in forecaster.state_.pipeline.members]
    return forecaster


@pytest.fixture(scope="module")
def exported(forecaster, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    onnx.export(forecaster, path)
    return path


@pytest.fixture(scope="module")
def compare(exported, forecaster, frame):
    session = onnxruntime.InferenceSession(exported)
    unit = frame[TARGETS].std().replace(0, 1).to_numpy()

    def run(windows):
        """Hold one batch of `windows`, each with its 6 future rows, to `predict`."""
        coded = [each.assign(sky=each.sky.map(SKIES.index, na_action="ignore")) for each in windows]
        inputs = {
            "values": [each[CHANNELS][:ROWS].to_numpy() for each in coded],
            "phase": [each.index[ROWS].timestamp() // 3600 for each in coded],
            "known": [each[["price", "sky"]].to_numpy(float)[:, None] for each in coded],
            "past": [each[["visits"]][:ROWS].to_numpy()[:, None] for each in coded],
        }
        inputs = {k: np.array(v, np.int64 if k == "phase" else float) for k, v in inputs.items()}
        forecast = session.run(None, inputs)[0]
        expected = np.stack([forecaster.predict(w[:ROWS], future=w[ROWS:]) for w in windows])
        np.testing.assert_allclose((forecast - expected) / unit, 0 * expected, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(np.isnan(forecast), np.isnan(expected))
        return forecast

    return run


@pytest.mark.parametrize("batch", [1, 2, 25])
def test_agrees_with_predict_at_every_scale_with_covariates(compare, frame, batch):
    forecast = compare([frame[start : start + ROWS + 6] for start in range(batch)])
    assert np.isfinite(forecast).all()
    assert (forecast[..., TARGETS.index("constant")] == 7).all()
    assert forecast[..., TARGETS.index("solar")].min() >= 0


def test_missing_and_absurd_values_are_read_as_predict_reads_them(compare, frame):
    windows = [frame[: ROWS + 6].copy() for _ in range(5)]
    windows[0].iloc[1:40, 2] = windows[0].iloc[:5, 3] = np.nan
    windows[1].iloc[ROWS - 1, :6] = [np.nan, -999, -9999, np.inf, -200, 0]
    windows[2].iloc[:, 2] = np.nan
    windows[3].iloc[ROWS - 2, 2], windows[3].iloc[3, 0] = -77, 1e300
    windows[4].iloc[20:23, 7:], windows[4].iloc[30, 7] = np.nan, -9999
    forecast = compare(windows)
    assert np.argwhere(np.isnan(forecast).any(1)).tolist() == [[2, TARGETS.index("huge")]]


def test_a_version_1_file_is_exported(tmp_path):
    old = Forecaster.load(
        Path(__file__).parents[1] / "forecasting" / "version-1.safetensors", "cpu"
    )
    onnx.export(old, tmp_path / "old.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "old.onnx")
    meta = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    rows, expected = old.state_.recent.to_wide(), old.predict()
    phase = documented_position(meta["clock"], expected.index[0]) % meta["cycle"]
    forecast = session.run(None, {"values": [rows.to_numpy()], "phase": [phase]})[0][0]
    assert meta["cycle"] == old.cycle_
    np.testing.assert_allclose(forecast, expected[meta["targets"]], rtol=1e-5)


def test_the_file_describes_itself_and_not_the_machine(exported, capfd):
    session = onnxruntime.InferenceSession(exported)
    assert capfd.readouterr().err == ""
    meta = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (meta["channels"], meta["targets"]) == (CHANNELS, TARGETS)
    assert (meta["lookback"], meta["horizon"], meta["cycle"] % 24) == (ROWS, 6, 0)
    assert meta["known"] == [
        {"name": "price", "categories": None},
        {"name": "sky", "categories": SKIES},
    ]
    assert "1 hour from 1970-01-01T00:00:00" in meta["phase"]
    assert {each.name: each.shape for each in session.get_inputs()} == {
        "values": ["batch", ROWS, 7],
        "phase": ["batch"],
        "known": ["batch", ROWS + 6, 1, 2],
        "past": ["batch", ROWS, 1, 1],
    }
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
    if clock["unit"] == "business hour":
        steps = [step for first, stop in clock["hours"] for step in range(first, stop)]
        weeks, rest = divmod(t - origin, pd.Timedelta(weeks=1))
        return weeks * len(steps) + steps.index(rest // pd.Timedelta(microseconds=clock["size"]))
    if clock["unit"] == "month":
        return (12 * (t.year - origin.year) + t.month - origin.month) // clock["size"]
    return (t - origin) // pd.Timedelta(microseconds=clock["size"])


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "Asia/Kolkata"])
@pytest.mark.parametrize(
    "step", ["15min", "h", "6h", "24h", "D", "B", "bh", "W", "MS", "BME", "QE", 5]
)
def test_the_documented_phase_is_the_models(forecaster, step, zone):
    if isinstance(step, int):
        times = pd.RangeIndex(3, 303, step, name="step")
    else:
        times = pd.date_range("2024-03-30 20:10", periods=200, freq=step, tz=zone)
    panel = to_panel(pd.DataFrame({"a": 1.0}, times))
    recent = replace(forecaster.state_.recent, clock=panel.clock)
    clock = json.loads(onnx.metadata(replace(forecaster.state_, recent=recent))["clock"])
    assert [documented_position(clock, t) for t in times] == panel.positions(
        panel.values.ticks
    ).tolist()


def test_a_failed_export_keeps_the_old_file(forecaster, tmp_path, monkeypatch):
    def fail(program, path, **options):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", fail)
    monkeypatch.setattr(onnx.Graph, "forward", lambda self, values, phase, *_: values + phase[0])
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
