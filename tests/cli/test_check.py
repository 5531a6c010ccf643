import pytest
import torch

from carnet import CARNetConfig
from carnet.cli import main
from carnet.kernels import dispatch, tiles
from carnet.kernels.adam import adam
from carnet.kernels.checking import selfcheck
from carnet.kernels.norm import residual_norm
from carnet.kernels.project import project_errors
from carnet.training import diagnosis

CPU = torch.device("cpu")
CHECK = ["check", "--device", "cpu", "--quick"]


def failures(capsys):
    with pytest.raises(SystemExit, match="disagrees"):
        main(CHECK)
    return [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]


@pytest.fixture
def one_trial(monkeypatch):
    trial = diagnosis.Trial(CPU, "fp32", 2, CARNetConfig(3, 8, 4, 4, 16, 8, 16, 2))
    monkeypatch.setattr(diagnosis, "trials", lambda device, quick: [trial])


def test_this_machine_passes(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["check", "--device", "cpu"])
    assert "prediction in fp32" in capsys.readouterr().out


def test_a_wrong_operation_fails_each_check_that_has_a_reference(monkeypatch, capsys, one_trial):
    twin = residual_norm.twin
    monkeypatch.setattr(
        residual_norm, "twin", lambda x, *args, **named: twin(2 * x, *args, **named)
    )
    assert {line.split()[0] for line in failures(capsys)} == {"gradients", "scoring", "prediction"}


@pytest.mark.parametrize("operation", [adam, project_errors], ids=["adam", "loss"])
def test_a_wrong_kernel_of_the_step_is_named(operation, monkeypatch, capsys, one_trial):
    monkeypatch.setattr(selfcheck, "_by_signature", {})
    monkeypatch.setattr(selfcheck, "_by_variants", {})
    monkeypatch.setattr(operation, "launches", lambda first: True)
    monkeypatch.setattr(dispatch, "_start", lambda *launch: None)  # so it writes nothing
    assert any(f"`{operation.name}` disagrees" in line for line in failures(capsys))


def test_steps_that_do_not_repeat_fail(monkeypatch, capsys, one_trial):
    twin = adam.twin

    def unsteady(weights, *args):
        return twin(weights.add_(torch.rand(()) * 1e-6), *args)

    monkeypatch.setattr(adam, "twin", unsteady)
    assert failures(capsys) == ["training in fp32, 6 rows: FAILED: the same steps gave other bits"]


def test_a_card_is_tried_with_every_class_of_tiles_in_both_precisions(monkeypatch):
    monkeypatch.setattr(dispatch, "implementation", lambda device: ("triton", ""))
    monkeypatch.setattr(diagnosis, "has_bf16", lambda device: True)
    trials = diagnosis.trials(torch.device("cuda"), quick=False)
    reached = {(t.precision, t.size_class) for t in trials}
    assert reached == {(p, i) for p in ("bf16", "fp32") for i in range(len(tiles.CLASSES))}


def test_a_card_that_runs_twins_fails(monkeypatch, one_trial):
    obstacles = diagnosis.obstacles
    monkeypatch.setattr(diagnosis, "obstacles", lambda device: obstacles(torch.device("cuda:0")))
    monkeypatch.setattr(diagnosis, "has_bf16", lambda device: True)
    monkeypatch.setattr(diagnosis.pool, "implementation", lambda device: ("cuda", ""))
    monkeypatch.setattr(dispatch, "implementation", lambda device: ("twin", "no C compiler"))
    with pytest.raises(SystemExit, match=r"should run the kernels.*no C compiler"):
        main(CHECK)


def test_a_missing_device_is_named():
    with pytest.raises(SystemExit, match="'cuda:63' is not available"):
        main(["check", "--device", "cuda:63"])
