"""Crossformer (Zhang and Yan, 2023). Its tokens are [B, C, segments, d]."""

from math import ceil

import torch
from torch import Tensor, nn

from bench.paper.baselines import Baseline
from bench.paper.blocks import Attention, AttentionBlock, patches
from carnet import CARNetConfig

SEGMENT = 12
ROUTERS = 10


class TwoStageAttention(nn.Module):
    """Attention along time within a channel, then across channels through a few routers."""

    def __init__(self, config: CARNetConfig, segments: int) -> None:
        super().__init__()
        self.in_time, self.from_routers = AttentionBlock(config), AttentionBlock(config)
        self.to_routers = Attention(config)
        self.routers = nn.Parameter(torch.randn(segments, ROUTERS, config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        by_channel = x.flatten(0, 1)
        by_segment = self.in_time(by_channel, by_channel).view_as(x).transpose(1, 2).flatten(0, 1)
        gathered = self.to_routers.read(self.routers.repeat(len(x), 1, 1), by_segment)
        return self.from_routers(by_segment, gathered).unflatten(0, (len(x), -1)).transpose(1, 2)


class MergePairs(nn.Module):
    """Halve the number of segments. An odd last one is paired with itself."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.merge = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        even = torch.cat([x, x[:, :, -1:]], 2) if x.shape[2] % 2 else x
        return self.merge(even.unflatten(2, (-1, 2)).flatten(3))


class DecoderLayer(nn.Module):
    """Read one scale of the encoder. Return the new tokens, and its part of the forecast."""

    def __init__(self, config: CARNetConfig, segments: int) -> None:
        super().__init__()
        self.mix, self.read = TwoStageAttention(config, segments), AttentionBlock(config)
        self.project = nn.Linear(config.d_model, SEGMENT)

    def forward(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        x = self.read(self.mix(x).flatten(0, 1), scale.flatten(0, 1)).view_as(x)
        return x, self.project(x).flatten(2)


class Crossformer(Baseline):
    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        d, past, future = config.d_model, config.lookback / SEGMENT, ceil(config.horizon / SEGMENT)
        self.embed, self.norm = nn.Linear(SEGMENT, d), nn.LayerNorm(d)
        self.position = nn.Parameter(torch.randn(config.channels, ceil(past), d))
        self.queries = nn.Parameter(torch.randn(config.channels, future, d))
        self.encoder = nn.ModuleList(
            nn.Sequential(
                MergePairs(d) if level else nn.Identity(),
                TwoStageAttention(config, ceil(past / 2**level)),
            )
            for level in range(config.layers)
        )
        self.decoder = nn.ModuleList(DecoderLayer(config, future) for _ in range(config.layers + 1))

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        scales = [self.norm(self.embed(patches(x, SEGMENT)) + self.position)]
        for layer in self.encoder:
            scales.append(layer(scales[-1]))
        tokens, parts = self.queries.repeat(len(x), 1, 1, 1), []
        for layer, scale in zip(self.decoder, scales, strict=True):
            tokens, part = layer(tokens, scale)
            parts.append(part)
        return torch.stack(parts).sum(0)[:, :, : self.config.horizon]
