"""safetensors files under any path. The library itself opens only paths that are UTF-8."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from carnet.training.atomic import replacing

_LONGEST_HEADER = 2**24


def write(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], *, private: bool = False
) -> None:
    """Write the file whole or not at all."""
    with replacing(path, private=private) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def read_metadata(path: Path) -> dict[str, str]:
    """The header's metadata, or a ValueError if the file has no safetensors header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _LONGEST_HEADER else b""
    try:
        return dict(json.loads(text).get("__metadata__", {}))
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("The header is not a JSON object.") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Tensors that outlive any change to the file, or a ValueError if it is damaged."""
    try:
        return load(path.read_bytes())
    except (SafetensorError, KeyError) as error:  # the key of a type that torch lacks
        raise ValueError(str(error)) from error
