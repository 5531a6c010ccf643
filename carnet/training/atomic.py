"""Writing a file so that it is never seen half written, more widely shared, or by two writers."""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from carnet.errors import CarnetError

_PREFIX, _LOCK, _DRAFTS = ".carnet-", "writer.lock", "draft"


@contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds.

    The new file has the old one's permissions, or with `private` is for its owner alone.
    """
    target = Path(path).resolve()
    with scratch(target.parent) as folder:
        temporary = folder / Path(path).name
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if private:
            temporary.chmod(0o600)
        elif target.exists():
            _copy_permissions(target, temporary)
        temporary.replace(target)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A private folder within `parent`. If its process is killed, the next one there removes it."""
    sweep(parent)
    # Once it is unlocked, another writer's sweep may be removing it too.
    temporary = TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
    with temporary as folder, FileLock(Path(folder, _LOCK)):
        (drafts := Path(folder, _DRAFTS)).mkdir()
        yield drafts


def sweep(parent: Path, seconds_to_lock: float = 60) -> None:
    """Remove the scratch folders in `parent` whose writers are dead."""
    for folder in parent.glob(f"{_PREFIX}{'?' * 8}"):
        with suppress(OSError):  # a live writer's lock, or another user's folder
            held = set(os.listdir(folder))
            # A writer makes its folder first, then locks it, and only then begins its draft.
            starting = time.time() - folder.stat().st_mtime < seconds_to_lock
            if held <= {_LOCK, _DRAFTS} and (_DRAFTS in held or not starting):
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)


@contextmanager
def claiming(lock: Path, busy: str) -> Iterator[None]:
    """Hold the file `lock`, which a kill releases, or refuse with `busy` if another does."""
    claim = FileLock(lock, timeout=0)
    try:
        claim.acquire()
    except Timeout:
        raise CarnetError(busy) from None
    try:
        yield
    finally:
        with suppress(OSError):  # while still held, so that it is never the next writer's
            lock.unlink()
        claim.release()


def _copy_permissions(old: Path, new: Path) -> None:
    before = old.stat()
    if hasattr(os, "chown"):
        for owner in (-1, before.st_uid):  # only root may give a file away
            with suppress(OSError):
                os.chown(new, owner, before.st_gid)
    shutil.copystat(old, new)  # with the access control list
    new.touch()
    if new.stat().st_gid != before.st_gid:
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
