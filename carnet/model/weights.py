"""A CARNet's parameters, or their gradients, arranged for the fused passes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import precise
from carnet.kernels.fold import Affine
from carnet.model.config import CARNetConfig

LayerWeights = dict[str, Affine]


class Weights(NamedTuple):
    cycle: Tensor
    embed: Affine
    layers: list[LayerWeights]
    project: Affine


def arrange(named: Mapping[str, Tensor], config: CARNetConfig) -> Weights:
    """Group tensors named as in the state dict. Nothing is copied."""
    maps = {
        name[:-5]: Affine(named[name[:-4] + "weight"], bias)
        for name, bias in named.items()
        if name.endswith(".bias")
    }
    layers: list[LayerWeights] = [{} for _ in range(config.layers)]
    for name, affine in maps.items():
        if name.startswith("layers."):
            _, index, part = name.split(".")
            layers[int(index)][part] = affine
    return Weights(named["cycle"], maps["embed"], layers, maps["project"])


def is_matrix(name: str, tensor: Tensor) -> bool:
    """Whether products take this parameter, so that it follows the compute dtype."""
    return tensor.ndim == 2 and name != "cycle"


def cast(named: Mapping[str, Tensor], config: CARNetConfig, dtype: torch.dtype) -> Weights:
    """The weights for computing in `dtype`: matrices in it, the rest in at least fp32."""
    wide = precise(dtype)
    ready, sources, copies = dict(named), [], []
    for name, tensor in named.items():
        wanted = dtype if is_matrix(name, tensor) else wide
        if tensor.dtype != wanted or not tensor.is_contiguous():
            ready[name] = tensor.new_empty(tensor.shape, dtype=wanted)
            sources.append(tensor)
            copies.append(ready[name])
    if copies:
        torch._foreach_copy_(copies, sources)
    return arrange(ready, config)


def redistribution(layer: LayerWeights, config: CARNetConfig) -> tuple[Affine, Affine, Affine]:
    """The redistribution's shares for the cycle (empty in `no_cccr`), the channel and the core."""
    whole, core, own = layer["redistribute"], -config.d_core, -config.d_core - config.d_model
    return whole.inputs(0, own), whole.inputs(own, core), whole.inputs(core)


def by_head(layer: LayerWeights, config: CARNetConfig) -> Tensor:
    """The grouped weight as [heads, outputs, inputs]."""
    return layer["heads"].weight.unflatten(0, (config.heads, -1))
