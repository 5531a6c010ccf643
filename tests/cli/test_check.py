import pytest

from carnet.cli import main
from carnet.kernels.sums import sample_sums


def test_a_wrong_operation_fails_the_check(monkeypatch, capsys):
    twin = sample_sums.twin
    monkeypatch.setattr(sample_sums, "twin", lambda x, batch: 2 * twin(x, batch))
    with pytest.raises(SystemExit, match="disagrees"):
        main(["check", "--device", "cpu"])
    assert "FAILED" in capsys.readouterr().out


def test_a_missing_device_is_named():
    with pytest.raises(SystemExit, match="'cuda:63' is not available"):
        main(["check", "--device", "cuda:63"])
