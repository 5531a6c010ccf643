"""TiDE (Das et al., 2023). Its covariates here are waves of the cycle, in place of the date."""

import torch
from torch import Tensor, nn

from bench.paper.baselines import Baseline
from carnet import CARNetConfig

COVARIATES = 4  # a sine and a cosine of the cycle and of its half, projected to as many features
DECODED = 8  # features for each forecast step
TEMPORAL_WIDTH = 128


class ResidualBlock(nn.Module):
    """A single output is not normalised: LayerNorm would turn it into a constant."""

    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.dense = nn.Sequential(
            nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs), nn.Dropout(dropout)
        )
        self.skip = nn.Linear(inputs, outputs)
        self.norm = nn.LayerNorm(outputs) if outputs > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dense(x) + self.skip(x))


class TiDE(Baseline):
    """An encoder and a decoder of `layers` blocks each, beside a linear map of the look-back."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config)
        d, rate = config.d_model, config.dropout
        inputs = config.lookback + COVARIATES * (config.lookback + config.horizon)
        self.project_covariates = ResidualBlock(COVARIATES, d, COVARIATES, rate)
        self.dense = nn.Sequential(
            ResidualBlock(inputs, d, d, rate),
            *(ResidualBlock(d, d, d, rate) for _ in range(2 * config.layers - 2)),
            ResidualBlock(d, d, DECODED * config.horizon, rate),
        )
        self.temporal = ResidualBlock(DECODED + COVARIATES, TEMPORAL_WIDTH, 1, rate)
        self.linear = nn.Linear(config.lookback, config.horizon)

    def forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        config = self.config
        steps = phase[:, None] + torch.arange(-config.lookback, config.horizon, device=x.device)
        angle = 2 * torch.pi / config.cycle * (steps % config.cycle)
        waves = torch.stack([angle.sin(), angle.cos(), (2 * angle).sin(), (2 * angle).cos()], 2)
        covariates = self.project_covariates(waves)[:, None].expand(-1, config.channels, -1, -1)
        decoded = self.dense(torch.cat([x, covariates.flatten(2)], 2)).unflatten(2, (-1, DECODED))
        by_step = torch.cat([decoded, covariates[:, :, config.lookback :]], 3)
        return self.temporal(by_step)[..., 0] + self.linear(x)
