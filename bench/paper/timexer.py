"""TimeXer (Wang et al., 2024), with every channel both a target and a covariate of the others."""

from math import ceil

import torch
from torch import Tensor, nn

from bench.paper.baselines import Baseline
from bench.paper.blocks import AddAndNorm, Attention, mlp, patches
from carnet import CARNetConfig

PATCH = 16


class TimeXerLayer(nn.Module):
    """A channel's tokens attend to each other. Only its last, global token reads other channels."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.within, self.across = Attention(config), Attention(config)
        self.feed_forward = mlp(config.d_model, config.d_ff, config.d_model)
        self.first, self.second, self.third = (AddAndNorm(config) for _ in range(3))

    def forward(self, tokens: Tensor, channels: Tensor) -> Tensor:
        """`tokens` is [B, C, patches + 1, d], and `channels` [B, C, d]."""
        own = tokens.flatten(0, 1)
        tokens = self.first(own, self.within.read(own, own)).view_as(tokens)
        summary = self.second(tokens[:, :, -1], self.across.read(tokens[:, :, -1], channels))
        tokens = torch.cat([tokens[:, :, :-1], summary[:, :, None]], 2)
        return self.third(tokens, self.feed_forward(tokens))


class TimeXer(Baseline):
    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        d, count = config.d_model, ceil(config.lookback / PATCH)
        self.embed_patch, self.embed_channel = nn.Linear(PATCH, d), nn.Linear(config.lookback, d)
        self.position = nn.Parameter(torch.randn(count, d) / 2)
        self.global_token = nn.Parameter(torch.randn(config.channels, 1, d))
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(TimeXerLayer(config) for _ in range(config.layers))
        self.norm, self.project = nn.LayerNorm(d), nn.Linear((count + 1) * d, config.horizon)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        tokens = self.embed_patch(patches(x, PATCH)) + self.position
        tokens = torch.cat([tokens, self.global_token.expand(len(x), -1, -1, -1)], 2)
        tokens, channels = self.dropout(tokens), self.dropout(self.embed_channel(x))
        for layer in self.layers:
            tokens = layer(tokens, channels)
        return self.project(self.norm(tokens).flatten(2))
