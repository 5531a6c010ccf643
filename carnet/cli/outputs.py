"""Check where a command will write before it does any work, and keep other runs from there."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from carnet.errors import CarnetError


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output."""
    from carnet.training.atomic import scratch

    taken = [path.expanduser() for path in inputs if path]
    for path in filter(None, outputs):
        with suppress(FileNotFoundError):
            path.stat()  # a loop of links, or too long a name, gets the system's own error
        if any(_same(path, other) for other in taken):
            raise CarnetError(
                f"{path} is already an input or output of this run. Write to another path."
            )
        folder = path.resolve().parent
        if path.exists() and not path.is_file():
            raise CarnetError(f"{path} is a folder or a device. Give the name of a file.")
        if not folder.is_dir():
            raise CarnetError(f"{path} cannot be written: there is no folder {folder}. Create it.")
        if path.exists() and not os.access(path, os.W_OK):
            raise CarnetError(f"{path} cannot be written: no permission. Write to another path.")
        try:
            with scratch(folder) as trial:
                (trial / path.name).touch()
        except OSError as error:
            raise CarnetError(
                f"{path} cannot be written: its folder takes no new file ({error.strerror}). "
                "Write to another path."
            ) from error
        taken.append(path)


def sole_writer(model: Path) -> AbstractContextManager[None]:
    """Refuse to go on while another fit or update is going to write `model`."""
    from carnet.training.atomic import claiming

    path = model.resolve()
    busy = f"Another carnet run is writing {model}. Wait for it to end, or write to another path."
    return claiming(path.with_name(f".{path.name}.carnet-lock"), busy)


def _same(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)
