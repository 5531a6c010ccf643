"""The state of an unfinished run on disk, in a form that no split among ranks changes."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.training import ranks, tensorfile
from carnet.training.atomic import claiming, sweep
from carnet.training.parallel import Parallel


def _has_channels(name: str) -> bool:
    """Whether the last axis of the tensor of this name is a rank's channels."""
    return name in ("values", "truth") or name.endswith("/cycle")


class Checkpoint:
    """One file for one job, which `settings` and `tensors` (its data and first weights) name.

    Only the leading rank touches the file.
    """

    def __init__(
        self, path: Path, settings: object, tensors: dict[str, Tensor], parallel: Parallel
    ) -> None:
        digest = hashlib.sha256(repr(settings).encode())
        for name, tensor in tensors.items():
            if _has_channels(name):
                channels = tensor.cpu().reshape(-1, tensor.shape[-1]).T.contiguous().numpy()
                tensor = parallel.whole(torch.tensor([zlib.crc32(each) for each in channels]))
            digest.update(tensor.cpu().contiguous().numpy().data)
        self.path, self.job, self.parallel = path, digest.hexdigest(), parallel

    def write(self, state: dict[str, Tensor], history: list[Any]) -> None:
        whole = {
            name: self.parallel.whole(tensor) if _has_channels(name) else tensor
            for name, tensor in state.items()
        }
        if self.parallel.leads:
            apart = {name: tensor.to("cpu", copy=True) for name, tensor in whole.items()}
            metadata = {"job": self.job, "history": json.dumps(history)}
            try:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                tensorfile.write(self.path, apart, metadata, private=True)
            except OSError as error:
                raise CarnetError(
                    f"The checkpoint in {self.path.parent} cannot be written: {error.strerror}. "
                    "Mend that and resume: the epochs saved so far are intact."
                ) from error

    def restore(self, state: dict[str, Tensor]) -> list[Any]:
        """Fill `state` in place and return the history, which is empty if there is no file."""
        saved, history = ranks.from_first(self._read) if self.parallel.count > 1 else self._read()
        for name, tensor in saved.items():
            state[name].copy_(tensor[..., self.parallel.columns] if _has_channels(name) else tensor)
        return history

    def _read(self) -> tuple[dict[str, Tensor], list[Any]]:
        if not self.path.exists():
            return {}, []
        try:
            metadata, saved = (
                tensorfile.read_metadata(self.path),
                tensorfile.read_tensors(self.path),
            )
        except ValueError as error:
            raise CarnetError(f"{self.path} is damaged. Delete it, and run again.") from error
        if metadata.get("job") != self.job:
            raise CarnetError(
                f"{self.path.parent} is from a run with other data or settings. Resume with the "
                "same ones, or start afresh."
            )
        return saved, json.loads(metadata["history"])


@contextmanager
def occupying(folder: Path) -> Iterator[None]:
    """Keep other fits out of the checkpoint `folder`, and leave none behind that is empty."""
    made = not folder.exists()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    busy = f"Another fit is using the checkpoint {folder}. Wait for it, or use another folder."
    try:
        with claiming(folder / "carnet.lock", busy):
            yield
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()


def clear(folder: Path) -> None:
    """Delete the checkpoints in `folder`, and the folder too if it holds nothing else."""
    sweep(folder, seconds_to_lock=0)
    for file in folder.glob("*.safetensors"):
        with suppress(ValueError):
            if tensorfile.read_metadata(file).keys() == {"job", "history"}:
                file.unlink()
    with suppress(OSError):
        folder.rmdir()
