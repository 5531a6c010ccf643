import os
import stat
import subprocess
import sys

import pytest
import torch

from carnet import CarnetError
from carnet.training import checkpoint
from carnet.training.atomic import claiming, replacing
from carnet.training.parallel import Parallel


def write(path, text="new"):
    with replacing(path) as temporary:
        temporary.write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode_and_gets_a_new_date(tmp_path, permissions):
    write(path := tmp_path / "model", "old")
    path.chmod(permissions)
    os.utime(path, (0, 0))
    write(path)
    assert (path.read_text(), mode(path)) == ("new", permissions)
    assert path.stat().st_mtime > 0


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    code = """if True:
        import os, sys
        from carnet.training.atomic import replacing
        with replacing(sys.argv[1]) as temporary:
            temporary.write_text("half")
            os._exit(9)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "monday"])
    assert len(os.listdir(tmp_path)) == 1
    write(tmp_path / "tuesday")
    assert os.listdir(tmp_path) == ["tuesday"]


def test_a_save_spares_a_live_one_and_a_folder_of_the_users(tmp_path):
    (mine := tmp_path / ".carnet-settings").mkdir()
    write(mine / "notes")
    os.utime(mine, (0, 0))
    with replacing(tmp_path / "slow") as temporary:
        temporary.write_text("slow")
        write(tmp_path / "quick")
    assert sorted(os.listdir(tmp_path)) == [mine.name, "quick", "slow"]
    assert os.listdir(mine) == ["notes"]


def test_a_claim_refuses_a_second_and_leaves_no_file(tmp_path):
    lock = tmp_path / "lock"
    with claiming(lock, "first"):
        with pytest.raises(CarnetError, match="second"), claiming(lock, "second"):
            pass
        assert lock.exists()
    assert not os.listdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9") / "run.safetensors"
    saved = checkpoint.Checkpoint(path, "settings", {}, Parallel())
    saved.write({"weight": torch.ones(2)}, [1])
    return saved


def test_a_checkpoint_is_private(saved):
    assert (mode(saved.path.parent), mode(saved.path)) == (0o700, 0o600)


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    state = {"weight": torch.zeros(2)}
    with pytest.raises(CarnetError, match="No space left"):
        saved.write(state, [1, 2])
    assert saved.restore(state) == [1]
    assert state["weight"].tolist() == [1, 1]


def test_clearing_deletes_only_checkpoints(saved):
    write(saved.path.with_name("mine.safetensors"))
    checkpoint.clear(saved.path.parent)
    assert os.listdir(saved.path.parent) == ["mine.safetensors"]
