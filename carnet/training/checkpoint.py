"""The state of an unfinished run on disk."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from carnet.errors import CarnetError
from carnet.training.atomic import replacing


class Checkpoint:
    """One file for one job, which `settings` and `tensors` (its data and first weights) name."""

    def __init__(self, path: Path, settings: object, tensors: list[Tensor]) -> None:
        digest = hashlib.sha256(repr(settings).encode())
        for tensor in tensors:
            digest.update(tensor.cpu().contiguous().numpy().data)
        self.path, self.job = path, digest.hexdigest()

    def write(self, state: dict[str, Tensor], history: list[Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as temporary:
            save_file(state, temporary, {"job": self.job, "history": json.dumps(history)})

    def restore(self, state: dict[str, Tensor]) -> list[Any]:
        """Fill `state` in place and return the history, which is empty if there is no file."""
        if not self.path.exists():
            return []
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("job") != self.job:
                    raise CarnetError(
                        f"{self.path.parent} is from a run with other data or settings. Resume "
                        "with the same ones, or start afresh."
                    )
                for name, tensor in state.items():
                    tensor.copy_(file.get_tensor(name))
        except SafetensorError as error:
            raise CarnetError(f"{self.path} is damaged. Start the run afresh.") from error
        return list(json.loads(metadata["history"]))
