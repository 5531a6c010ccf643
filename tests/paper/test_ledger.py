import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import pytest

from carnet import CarnetError
from carnet.paper.datasets import DATASETS
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load
from carnet.paper.runs import Measurements, RunRecord, fit_carnet, resolved
from carnet.paper.settings import authors_settings


@pytest.fixture
def data(small):
    return load(DATASETS["ETTh1"])


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "new" / "runs.csv")


@pytest.fixture
def run(data, ledger):
    settings = replace(
        authors_settings("ETTh1", 96), backend="fused", precision="fp32", device="cpu"
    )
    measured = Measurements(1 / 3, 2 / 3, 0.7, 2, 1.5, 10, "a, b; c", "CPU", 1, "2.11")
    run = RunRecord(resolved(settings), data.sha256, measured)
    ledger.add(run)
    return run


def test_a_record_serves_only_its_own_settings_and_data(ledger, run, data):
    assert ledger.find(run.settings, data) == run
    assert ledger.find(run.settings, replace(data, sha256="other")) is None
    words = {"model": "SOFTS", "dataset": "ETTh2", "recipe": "auto", "variant": "no_mhca"}
    words |= {"backend": "reference", "precision": "bf16", "instance_norm": False, "dropout": 0.5}
    words["heads"] = 4
    for name, value in asdict(run.settings).items():
        if name != "device":
            other = words[name] if name in words else value * 2 or 336
            assert ledger.find(replace(run.settings, **{name: other}), data) is None, name


def test_a_record_from_another_device_or_version_is_not_used(ledger, run, data):
    text = ledger.path.read_text()
    for old, new in ((",cpu,", ",cuda,"), (f",{run.row()['carnet_version']},", ",0.0.1,")):
        ledger.path.write_text(text.replace(old, new))
        assert ledger.find(run.settings, data) is None


def test_a_foreign_or_damaged_file_is_left_alone(ledger, run):
    for text in ("date,load\n1,2\n", ledger.path.read_text()[:-8]):
        ledger.path.write_text(text)
        with pytest.raises(CarnetError, match="--results"):
            ledger.add(run)
        assert ledger.path.read_text() == text


def test_two_sweeps_share_out_their_jobs(ledger, data, scored):
    planned = [authors_settings("ETTh1", horizon) for horizon in (96, 192)]
    began, release = threading.Event(), threading.Event()

    def held(*arguments):
        began.set()
        release.wait(60)
        return fit_carnet(*arguments)

    other = threading.Thread(target=lambda: list(ledger.complete(planned[:1], data, held)))
    other.start()
    began.wait(60)
    ours = Ledger(ledger.path).complete(planned, data)
    first = next(ours)
    release.set()
    assert [first.settings.horizon, next(ours).settings.horizon] == scored == [192, 96]
    other.join()
    assert len(ledger.rows()) == 2


def test_a_file_of_the_first_release_is_resumed_whole(tmp_path, run):
    old = Path(__file__).with_name("results-0.1.0.csv")
    ledger = Ledger(Path(shutil.copy(old, tmp_path)))
    ledger.add(run)
    (written,) = pd.read_csv(old, dtype=str).to_dict("records")
    assert ledger.rows()[0] == written | {"steps_per_epoch": "0"}
    assert len(ledger.rows()) == 2
