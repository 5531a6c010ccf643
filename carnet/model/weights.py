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

    @property
    def dtype(self) -> torch.dtype:
        """That of the products."""
        return self.embed.weight.dtype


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


def conditioning(layer: LayerWeights) -> tuple[Affine, Affine]:
    """The shares of the aggregation's first map for the cycle and for the channel."""
    whole = layer["condition"]
    return whole.inputs(0, len(whole.bias)), whole.inputs(len(whole.bias))


def redistribution(layer: LayerWeights) -> tuple[Affine, Affine, Affine]:
    """The redistribution's shares for the cycle, the channel and the core."""
    whole, d = layer["redistribute"], len(layer["redistribute"].bias)
    return whole.inputs(0, d), whole.inputs(d, 2 * d), whole.inputs(2 * d)
