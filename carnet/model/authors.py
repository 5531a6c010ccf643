"""Checkpoints of the authors' code (github.com/adib3552/carnet)."""

import pickle
from collections.abc import Mapping
from os import PathLike

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet

_TOP = {"embed": "enc_embedding.value_embedding", "project": "projection"}
_LAYER = {
    "cycle_projection": "proj",
    "condition": "gen4",
    "mix": "core_extract.gen2",
    "heads": "core_extract.gen3",
    "score": "core_extract.gen4",
    "redistribute": "gen5",
    "update": "gen6",
    "update_norm": "norm1",
    "expand": "conv1",
    "contract": "conv2",
    "output_norm": "norm2",
}
_WITHOUT_HEADS = _LAYER | {"mix": "core_extract.gen1", "score": "core_extract.gen2"}


def authors_key(name: str, variant: str) -> str:
    """The authors' key for our parameter `name`."""
    match name.split("."):
        case ["layers", index, part, leaf]:
            parts = _WITHOUT_HEADS if variant == "no_mhca" else _LAYER
            return f"encoder.layers.{index}.{parts[part]}.{leaf}"
        case [part, leaf]:
            return f"{_TOP[part]}.{leaf}"
    return "data"


def from_authors_state(
    state: Mapping[str, Tensor], *, instance_norm: bool, variant: str, backend: str
) -> CARNet:
    """The model, in evaluation mode, whose sizes and weights are those in `state`."""

    def find(name: str) -> Tensor:
        key = authors_key(name, variant)
        if not isinstance(state.get(key), Tensor):
            raise CarnetError(
                f"The checkpoint has no {key!r}, so it is not the authors' {variant!r} CARNet. "
                "Check the file and `variant`."
            )
        return state[key].squeeze(2) if state[key].ndim == 3 else state[key]

    cycle, channels = find("cycle").shape
    d_model, lookback = find("embed.weight").shape
    config = CARNetConfig(
        channels=channels,
        lookback=lookback,
        horizon=len(find("project.weight")),
        cycle=cycle,
        d_model=d_model,
        d_core=len(find("layers.0.score.weight")),
        d_ff=len(find("layers.0.expand.weight")),
        heads=1 if variant == "no_mhca" else d_model // find("layers.0.heads.weight").shape[1],
        layers=len({key.split(".")[2] for key in state if key.startswith("encoder.layers.")}),
        instance_norm=instance_norm,
        variant=variant,
    )
    with torch.random.fork_rng(devices=[]):
        model = CARNet(config, backend)
    for name, parameter in model.state_dict().items():
        if (found := find(name)).shape != parameter.shape:
            raise CarnetError(
                f"The checkpoint's {authors_key(name, variant)!r} has shape {list(found.shape)}, "
                f"where the {variant!r} variant has {list(parameter.shape)}. Check `variant`."
            )
        parameter.copy_(found)
    return model.eval()


def load_authors_checkpoint(
    path: str | PathLike[str], *, instance_norm: bool, variant: str = "full", backend: str = "auto"
) -> CARNet:
    """Read a `checkpoint.pth` of the authors' code into a model on the CPU, in evaluation mode.

    The file does not record `instance_norm`, and a wrong guess would give
    wrong forecasts silently, so it has no default. Nothing in the file is executed.
    """
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise CarnetError(
                f"{path} is damaged, or is not a PyTorch checkpoint of plain weights."
            ) from error
    if not isinstance(state, Mapping):
        raise CarnetError(f"{path} holds a {type(state).__name__}, not a state dict.")
    state = {str(key).removeprefix("module."): value for key, value in state.items()}
    return from_authors_state(state, instance_norm=instance_norm, variant=variant, backend=backend)
