"""Run docs/tutorial.md as it is written."""

import re
import shlex
from pathlib import Path

import pandas as pd

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_tutorial_runs_and_both_ways_give_one_forecast(carnet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("python")), names := {})
    total = names["backtest"].metrics.loc["all"]
    assert total.mae < 0.7 * total.baseline_mae
    assert 0.7 < total.coverage_80 < 0.9
    assert names["forecast"].date.min() == pd.Timestamp("2025-01-02")

    assignment, *lines = blocks("sh")[0].splitlines()
    variable, options = shlex.split(assignment)[0].split("=")
    for line in lines:
        assert carnet(line.removeprefix("carnet").replace(f"${variable}", options))[0] == 0
    written = pd.read_excel("next.xlsx", engine="openpyxl")
    pd.testing.assert_frame_equal(written, names["forecast"], check_dtype=False, atol=0.01)
