"""Check where a command will write before it does any work."""

import os
from collections.abc import Sequence
from pathlib import Path

from carnet.errors import CarnetError


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path]) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output."""
    taken = [path.expanduser() for path in inputs]
    for path in filter(None, outputs):
        if any(_same(path, other) for other in taken):
            raise CarnetError(
                f"{path} is already an input or output of this run. Write to another path."
            )
        folder = path.resolve().parent
        if path.exists() and not path.is_file():
            raise CarnetError(f"{path} is a folder or a device. Give the name of a file.")
        if not folder.is_dir():
            raise CarnetError(f"{path} cannot be written: there is no folder {folder}. Create it.")
        if not all(os.access(each, os.W_OK) for each in (folder, path) if each.exists()):
            raise CarnetError(f"{path} cannot be written: no permission. Write to another path.")
        taken.append(path)


def _same(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return path.resolve() == other.resolve()
