import numpy as np
import pandas as pd
import pytest

from bench.suite.__main__ import main
from bench.suite.tasks import read_tasks


@pytest.fixture
def folder(tmp_path):
    months = pd.date_range("2020-01-01", periods=20, freq="MS")
    rows = pd.concat(
        pd.DataFrame({"unique_id": name, "ds": months, "y": slope * np.arange(20.0)})
        for name, slope in {"b": 1, "a": 10}.items()
    )
    rows.assign(offer=np.arange(40) % 3).to_parquet(tmp_path / "lines.parquet")
    task = {"name": "lines", "horizon": 2, "season": 1, "windows": 2, "step": 3}
    pd.DataFrame([task | {"known": "offer", "past": ""}]).to_csv(tmp_path / "tasks.csv")
    (tmp_path / "peers.csv").write_text("task,model,sql,held_80\nlines,chronos-2,5,0.8\n")
    return tmp_path


def test_errors_are_scaled_by_each_series_own_change(folder):
    (task,) = read_tasks(folder)
    assert task.after(task.cutoffs[0]).y.tolist() == [150, 160, 15, 16]
    truth = np.stack([task.after(cutoff).y for cutoff in task.cutoffs])
    offsets = np.array([10, 10, 1, 1])[:, None] * np.array([-1, 1, 1, 1, 1, 1, 1, 1, 1])
    assert task.score(truth[..., None] + offsets) == pytest.approx((1, (0.2 + 7.2) / 9, 1))


def test_a_folder_is_scored_beside_its_peers(folder, capsys):
    main(folder, ablations=True, out=folder / "out.csv")
    losses = pd.read_csv(folder / "out.csv", index_col="model").sql
    assert losses["carnet"] < 1.5  # the last value's
    assert {"only seasonal", "only carnet", "untrained", "uncalibrated"} < set(losses.index)
    assert "loss / chronos-2" in capsys.readouterr().out
