"""The state of an unfinished run on disk, in a form that no split among ranks changes."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from carnet.errors import CarnetError
from carnet.training import ranks
from carnet.training.atomic import replacing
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
            self.path.parent.mkdir(parents=True, exist_ok=True)
            apart = {name: tensor.to("cpu", copy=True) for name, tensor in whole.items()}
            with replacing(self.path) as temporary:
                save_file(apart, temporary, {"job": self.job, "history": json.dumps(history)})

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
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("job") != self.job:
                    raise CarnetError(
                        f"{self.path.parent} is from a run with other data or settings. Resume "
                        "with the same ones, or start afresh."
                    )
                saved = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CarnetError(f"{self.path} is damaged. Start the run afresh.") from error
        return saved, json.loads(metadata["history"])
