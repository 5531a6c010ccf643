"""Several models of one size as one reference pass, whose batch axis runs over the models.

For one small window on a CPU the time goes on calls, so three members cost about what one does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from carnet.model.reference import GroupedLinear, Reference


class _Linears(nn.Module):
    def __init__(self, weights: list[Tensor], bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = torch.stack(weights).mT.contiguous(), bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class _Norms(nn.Module):
    def __init__(self, weights: list[Tensor], bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = torch.stack(weights)[:, None], bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[2:]), self.weight)


def _stack(parts: list[Any]) -> nn.Module:
    weights, bias = [part.weight for part in parts], torch.stack([part.bias for part in parts])
    if isinstance(parts[0], GroupedLinear):
        weights = [torch.block_diag(*weight.chunk(parts[0].heads)) for weight in weights]
    return (_Norms if isinstance(parts[0], nn.LayerNorm) else _Linears)(weights, bias[:, None])


class Stacked(Reference):
    """`stacked(x [1, T, C], phase [1])` is each member's forecast, [members, H, C]."""

    @torch.no_grad()
    def __init__(self, members: Sequence[Reference]) -> None:
        with torch.device("meta"):
            super().__init__(members[0].config)
        self.tables = torch.stack([member.cycle for member in members])
        for name, part in members[0].named_modules():
            if isinstance(part, nn.Linear | nn.LayerNorm):
                self.set_submodule(name, _stack([member.get_submodule(name) for member in members]))

    def cycle_at(self, positions: Tensor) -> Tensor:
        return self.tables.index_select(1, positions[0])

    @torch.inference_mode()
    def forward(self, x: Tensor, phase: Tensor) -> Tensor:
        return self.reference(x.expand(len(self.tables), -1, -1), phase, None)
