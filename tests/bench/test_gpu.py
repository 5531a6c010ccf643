import pytest

from bench import gpu


def test_each_part_runs_and_any_failure_shows(monkeypatch, capsys):
    parts = {"bad": "python -c 'raise SystemExit(3)'", "absent": "./absent", "good": "python -V"}
    monkeypatch.setattr(gpu, "PARTS", parts)
    assert gpu.main(["all"]) == 1
    endings = [line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert endings == ["exit status 3", "./absent is not on the PATH", "ok"]
    assert gpu.main(["good"]) == 0


def test_a_part_is_stopped_at_its_limit():
    assert gpu.run("python -c 'import time; time.sleep(600)'", limit=0).startswith("out of time")


def test_an_unknown_part_is_refused():
    with pytest.raises(SystemExit):
        gpu.main(["everything"])
