"""The simpler baselines. Like CARNet, each maps x [B, T, C] and phase [B] to y [B, H, C].

Each reads the sizes that it needs from a `CARNetConfig`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.paper.blocks import mlp
from carnet import CARNetConfig, CarnetError


class Baseline(nn.Module):
    """Instance norm around `forecast`, which maps [B, C, T] and the phase to [B, C, H]."""

    capturable = True  # the trainer may replay a step as a CUDA graph

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.config = config

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, phase: Tensor) -> Tensor:
        if not self.config.instance_norm:
            return self.forecast(x.mT, phase).mT
        variance, mean = torch.var_mean(x, dim=1, keepdim=True, correction=0)
        std = (variance + 1e-5).sqrt()
        return self.forecast(((x - mean) / std).mT, phase).mT * std + mean


class Cycle(nn.Module):
    """A learned periodic pattern, read as [B, C, steps] from each position in `start` [B]."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.pattern = nn.Parameter(torch.zeros(config.cycle, config.channels))

    def forward(self, start: Tensor, steps: int) -> Tensor:
        rows = start[:, None] + torch.arange(steps, device=start.device)
        return functional.embedding(rows % len(self.pattern), self.pattern).mT


class ResidualCycle(Baseline):
    """Residual cycle forecasting (RCF): `inner` forecasts what a learned cycle leaves over."""

    def __init__(self, inner: Baseline) -> None:
        super().__init__(inner.config)
        self.inner, self.cycle = inner, Cycle(inner.config)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        lookback, horizon = self.config.lookback, self.config.horizon
        rest = self.inner.forecast(x - self.cycle(phase - lookback, lookback), phase)
        return rest + self.cycle(phase, horizon)


class Channelwise(Baseline):
    """A stack of layers over [B, C, features] that has no use for the phase."""

    def __init__(self, config: CARNetConfig, *layers: nn.Module) -> None:
        super().__init__(config)
        self.layers = nn.Sequential(*layers)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        return self.layers(x)


class StarLayer(nn.Module):
    """A layer of SOFTS: pool the channels into one core, and hand the core back to each."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        d = config.d_model
        self.aggregate = mlp(d, d, config.d_core)
        self.redistribute = mlp(d + config.d_core, d, d)
        self.feed_forward = mlp(d, config.d_ff, d)
        self.first_norm, self.second_norm = nn.LayerNorm(d), nn.LayerNorm(d)

    def forward(self, x: Tensor) -> Tensor:
        theta = self.aggregate(x).float()
        if self.training:  # Gumbel noise makes the argmax a draw from the softmax
            noisy = theta - torch.empty_like(theta).exponential_().log()
            core = theta.gather(1, noisy.argmax(1, keepdim=True))
        else:
            core = (theta.softmax(1) * theta).sum(1, keepdim=True)
        both = torch.cat([x, core.expand_as(theta)], dim=2)
        x = self.first_norm(x + self.redistribute(both))
        return self.second_norm(x + self.feed_forward(x))


class TQNet(Baseline):
    """Attention over channels whose queries are a learned cycle, then a residual MLP."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        if config.lookback % config.heads:
            raise CarnetError(f"TQNet's look-back must be a multiple of its {config.heads} heads.")
        d = config.d_model
        self.cycle = Cycle(config)
        self.attention = nn.MultiheadAttention(config.lookback, config.heads, 0.5, batch_first=True)
        self.embed = nn.Linear(config.lookback, d)
        self.mlp = nn.Sequential(mlp(d, d, d), nn.GELU())
        self.project = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(d, config.horizon))

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        query = self.cycle(phase, self.config.lookback)
        hidden = self.embed(x + self.attention(query, x, x, need_weights=False)[0])
        return self.project(hidden + self.mlp(hidden))


class DLinear(Baseline):
    """One linear map for a moving average of 25 steps, and another for the remainder."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        self.trend = nn.Linear(config.lookback, config.horizon)
        self.remainder = nn.Linear(config.lookback, config.horizon)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        trend = functional.avg_pool1d(functional.pad(x, (12, 12), "replicate"), 25, stride=1)
        return self.trend(trend) + self.remainder(x - trend)


def softs(config: CARNetConfig) -> Baseline:
    return _encoder(config, *(StarLayer(config) for _ in range(config.layers)))


def itransformer(config: CARNetConfig) -> Baseline:
    sizes = (config.d_model, config.heads, config.d_ff, config.dropout)
    layers = [
        nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
        for _ in range(config.layers)
    ]
    return _encoder(config, *layers, nn.LayerNorm(config.d_model))


def cyclenet(config: CARNetConfig) -> Baseline:
    """The MLP form, with `d_model` hidden units."""
    hidden = nn.Linear(config.lookback, config.d_model)
    output = nn.Linear(config.d_model, config.horizon)
    return ResidualCycle(Channelwise(config, hidden, nn.ReLU(), output))


def _encoder(config: CARNetConfig, *layers: nn.Module) -> Baseline:
    embed = nn.Linear(config.lookback, config.d_model), nn.Dropout(config.embedding_dropout)
    return Channelwise(config, *embed, *layers, nn.Linear(config.d_model, config.horizon))
