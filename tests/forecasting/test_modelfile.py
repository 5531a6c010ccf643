import json
import os
import re
from datetime import timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from dateutil import tz
from pandas.testing import assert_frame_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from carnet import CarnetError, Forecaster
from carnet.forecasting.modelfile import VERSION
from tests.forecasting.fuzzing import opened, outcome, sealed

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


@pytest.fixture
def path(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    return tmp_path / "model"


def header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["carnet"])


def test_a_loaded_model_is_the_saved_one(fitted, path, series):
    loaded = Forecaster.load(path, device="cpu")
    for data in (None, series(700)):
        assert loaded.predict(data, [80, 95]).equals(fitted.predict(data, [80, 95]))
    assert loaded.as_dict() == fitted.as_dict()
    assert loaded.history_ == fitted.history_
    assert loaded.validation_ == fitted.validation_


@pytest.mark.parametrize(
    "shape",
    [
        lambda wide: wide.tz_localize("America/New_York").reset_index(),
        lambda wide: wide.to_period().set_axis([7, 8, 9], axis=1),
        lambda wide: wide.set_axis(pd.MultiIndex.from_product([["x"], [1, 2, 3]]), axis=1),
        lambda wide: wide.tz_localize(timezone(timedelta(hours=1), "works time")),
        lambda wide: wide.to_numpy(),
        lambda wide: wide["a"],
        lambda wide: (
            wide.rename_axis("ds").reset_index().melt("ds", var_name="unique_id", value_name="y")
        ).astype({"unique_id": "category"}),
    ],
)
def test_the_form_of_the_data_survives_saving(series, tiny, tmp_path, shape):
    data = shape(series(100))
    model = tiny(epochs=np.int64(1)).fit(data)
    model.save(tmp_path / "model")
    loaded = Forecaster.load(tmp_path / "model", device="cpu")
    assert_frame_equal(loaded.predict(level=80), model.predict(level=80))
    assert_frame_equal(loaded.predict(data, level=80), model.predict(level=80))


def test_names_and_targets_stay_out_of_the_header(series, tiny, tmp_path):
    data = series(100, names=["größe", "=1+1"])
    tiny(epochs=1, targets=["=1+1"]).fit(data).save(tmp_path / "model")
    assert "1+1" not in json.dumps(header(tmp_path / "model"))
    assert Forecaster.load(tmp_path / "model").targets == ["=1+1"]


def test_the_file_does_not_grow_with_the_history(series, tiny, tmp_path):
    sizes = []
    for rows in (300, 3000):
        tiny(epochs=1).fit(series(rows)).save(tmp_path / "model")
        sizes.append(sum(tensor.nbytes for tensor in load_file(tmp_path / "model").values()))
    assert sizes[0] == sizes[1]


def test_a_path_need_not_be_utf_8(fitted, tmp_path):
    fitted.save(path := tmp_path / os.fsdecode(b"caf\xe9"))
    assert Forecaster.load(path, "cpu").predict().equals(fitted.predict())


def test_settings_of_any_type_are_saved(series, tiny, tmp_path):
    data = series(100, tz="Europe/Berlin").set_axis([("x", 1), ("x", 2), ("y", 1)], axis=1)
    settings = {"targets": {("x", 2)}, "past": data.columns[2:], "timezone": tz.gettz("Asia/Tokyo")}
    model = tiny(recipe="auto", epochs=1, learning_rate=np.float32(0.01), **settings).fit(data)
    model.save(tmp_path / "model")
    assert_frame_equal(Forecaster.load(tmp_path / "model", "cpu").predict(data), model.predict())


def test_any_flipped_bit_of_the_metadata_is_refused(path):
    content = path.read_bytes()
    digits = [match.start() for match in re.finditer(rb"\d", content[: content.index(b'"},')])]
    assert len(digits) > 200
    for place in digits[::7]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(CarnetError):
            Forecaster.load(path)


@pytest.mark.parametrize(
    ("claim", "cause"), [({"layers": 10**6}, "1,000,000 layers"), ({"cycle": 10**8}, "cycle")]
)
def test_sizes_that_the_weights_do_not_bear_out_are_named(path, claim, cause):
    for source in (VERSION_1, path):
        fields, arrays = opened(source)
        if source == path:
            members = fields["model"]["members"]
            next(each for each in members if each["networks"])["networks"][0].update(claim)
        else:
            fields["members"][0].update(claim)
        sealed(path.with_name("claims"), fields, arrays)
        with pytest.raises(CarnetError, match=f"damaged.*{cause}"):
            Forecaster.load(path.with_name("claims"))


def test_a_cycle_past_the_limit_is_named(path):
    fields, arrays = opened(path)
    fields["model"]["layout"]["cycle"] = 10**8
    sealed(path, fields, arrays)
    with pytest.raises(CarnetError, match="a cycle of 100,000,000"):
        Forecaster.load(path)


def test_random_damage_ends_in_a_forecast_or_a_message(path):
    damaged = path.with_name("damaged")
    endings = {outcome(source, damaged, seed) for source in (VERSION_1, path) for seed in range(40)}
    assert endings == {"refused", "forecast"}


def test_a_version_1_file_still_gives_its_forecast():
    expected = pd.read_csv(VERSION_1.with_suffix(".csv"), index_col=0, parse_dates=True)
    result = Forecaster.load(VERSION_1).predict(level=[80])
    assert list(result.index) == list(expected.index)
    assert list(result) == list(expected)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_a_later_version_of_the_file_still_gives_its_forecast(version):
    path = VERSION_1.with_stem(f"version-{version}")
    expected = pd.read_csv(path.with_suffix(".csv"), parse_dates=["day"])
    result = Forecaster.load(path).predict(level=[80], quantiles=[0.5, 0.99])
    assert_frame_equal(result, expected, check_dtype=False, rtol=1e-4)


def test_a_version_1_model_can_be_updated_and_saved_anew(tmp_path):
    model = Forecaster.load(VERSION_1, "cpu")
    rows = model.predict()
    model.update(rows).save(tmp_path / "model")
    result = Forecaster.load(tmp_path / "model", "cpu").predict(level=80)
    assert result.index[0] > rows.index[-1]
    assert_frame_equal(result, model.predict(level=80))


@pytest.mark.parametrize("kept", [0, 4, 500, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CarnetError, match="truncated"):
        Forecaster.load(path)


def test_foreign_newer_and_incomplete_files_are_refused(path):
    tensors, fields = {name: each.clone() for name, each in load_file(path).items()}, header(path)
    save_file(tensors, path)
    with pytest.raises(CarnetError, match="not a carnet model"):
        Forecaster.load(path)
    save_file(tensors, path, {"carnet": json.dumps({**fields, "version": VERSION + 1})})
    with pytest.raises(CarnetError, match=f"version {VERSION + 1} .* Upgrade"):
        Forecaster.load(path)
    del tensors["model.scaler.mean"]
    save_file(tensors, path, {"carnet": json.dumps(fields)})
    with pytest.raises(CarnetError, match="damaged"):
        Forecaster.load(path)


def test_a_failed_save_leaves_the_old_file(fitted, path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fitted.save(path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_saved_on_a_gpu_agrees_on_a_cpu(series, tiny, tmp_path):
    model = tiny(device="cuda", recipe="auto").fit(series())
    model.save(tmp_path / "model")
    difference = Forecaster.load(tmp_path / "model", device="cpu").predict() - model.predict()
    assert (difference.abs() < 1e-3 * series().std()).all(axis=None)


def test_zeroed_bytes_and_an_empty_list_of_members_are_refused(path):
    fields, arrays = opened(path)
    content = bytearray(path.read_bytes())
    content[-8000:-7900] = bytes(100)
    path.write_bytes(content)
    with pytest.raises(CarnetError, match="damaged"):
        Forecaster.load(path)
    fields["model"]["members"] = []
    sealed(path, fields, arrays)
    with pytest.raises(CarnetError, match="damaged"):
        Forecaster.load(path)


def test_a_model_with_no_validation_score_has_none_after_loading(tiny, tmp_path):
    tiny(epochs=1).fit(np.full((100, 1), 3.0)).save(tmp_path / "model")
    assert header(tmp_path / "model")["model"]["validation"]["mse"] is None
    assert np.isnan(Forecaster.load(tmp_path / "model").validation_.mse)
