"""SCINet (Liu et al., 2022), with one stack. `layers` is the depth of its tree."""

from math import ceil

import torch
from torch import Tensor, nn

from bench.paper.baselines import Baseline
from bench.paper.blocks import patches
from carnet import CARNetConfig


class SCITree(nn.Module):
    """Split [B, C, T] into even and odd steps, let each scale and shift the other, and recurse."""

    def __init__(self, config: CARNetConfig, depth: int) -> None:
        super().__init__()
        self.scale_odd, self.scale_even = _convolutions(config), _convolutions(config)
        self.shift_odd, self.shift_even = _convolutions(config), _convolutions(config)
        self.even, self.odd = (
            SCITree(config, depth - 1) if depth > 1 else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        even, odd = x[..., ::2], x[..., 1::2]
        even, odd = even * self.scale_even(odd).exp(), odd * self.scale_odd(even).exp()
        even, odd = even + self.shift_even(odd), odd - self.shift_odd(even)
        return torch.stack([self.even(even), self.odd(odd)], 3).flatten(2)


class SCINet(Baseline):
    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        self.tree, self.leaves = SCITree(config, config.layers), 2**config.layers
        steps = ceil(config.lookback / self.leaves) * self.leaves
        self.project = nn.Linear(steps, config.horizon, bias=False)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        x = patches(x, self.leaves).flatten(2)
        return self.project(x + self.tree(x))


def _convolutions(config: CARNetConfig) -> nn.Module:
    return nn.Sequential(
        nn.ReplicationPad1d(3),
        nn.Conv1d(config.channels, config.d_model, 5),
        nn.LeakyReLU(),
        nn.Dropout(config.dropout),
        nn.Conv1d(config.d_model, config.channels, 3),
        nn.Tanh(),
    )
