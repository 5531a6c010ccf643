"""The paper's model as a member: what `recipe="paper"` trains and a version-1 file holds."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import Batch, Seen, silent_rows
from carnet.forecasting.members.smoothing import constant
from carnet.model.forward import Shard
from carnet.model.module import CARNet
from carnet.model.reference import standardise
from carnet.training.parallel import Parallel

LEVELS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)  # of the bands kept; 1 is the largest error
_STRAYED = 2.0  # deviations from the fitted mean, beyond which a window lies at a level of its own


class Plain(nn.Module):
    """The mean of some CARNets, with symmetric bands for each step and series.

    It reads values in deviations from each series' mean, and knows the series by their position.
    """

    kind = "plain"
    words = "the paper's CARNet"
    knots = (
        *(0.5 - level / 2 for level in LEVELS[::-1]),
        0.5,
        *(0.5 + level / 2 for level in LEVELS),
    )

    def __init__(self, networks: Sequence[CARNet]) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList(networks)
        self.configs = [each.config for each in networks]
        config = self.configs[0]
        self.widths = nn.Buffer(torch.zeros(len(LEVELS), config.horizon, config.channels))
        normal = [NormalDist().inv_cdf(0.5 + min(level, 0.999) / 2) for level in LEVELS]
        self.normal = constant(np.array(normal)[:, None, None, None])

    def forward(self, batch: Batch, parallel: Parallel) -> Tensor:
        samples, horizon = batch.position.shape, self.configs[0].horizon
        filled = _filled(batch.window).unflatten(1, samples)
        steady = batch.steady.view(samples)
        x = (filled * (1 - steady)).transpose(0, 1)
        parallel = (
            replace(parallel, channels=x.shape[2]) if parallel.count <= x.shape[2] else Parallel()
        )
        own = x[..., parallel.columns], batch.position[:, 0], batch.columns[parallel.columns]
        shard = Shard(0, parallel.columns.start, parallel.exchange) if parallel.by_channel else None
        point = torch.stack([_forecast(each, *own, shard) for each in self.networks]).mean(0)
        point = parallel.whole(point).to(x.device) if shard else point
        point = torch.lerp(point.transpose(0, 1), filled[-1], steady)

        silent = silent_rows(batch.window.seen).view(samples)
        # Over a long gap the network reads only a flat line, and knows no more than the deviation.
        least = self.normal * ((silent - 1) / max(horizon, 8)).clamp(0, 1)
        widths = self.widths[:, :, None, batch.columns].maximum(least) + 0 / (1 - steady)
        quantiles = torch.cat([point - widths.flip(0), point[None], point + widths]).flatten(2)
        shortest = min(config.lookback for config in self.configs)
        return quantiles + 0 / (silent.flatten() < shortest)


def _forecast(
    network: CARNet, x: Tensor, phase: Tensor, columns: Tensor, shard: Shard | None
) -> Tensor:
    x = x[:, -network.config.lookback :]
    _, level, scale = standardise(x)
    if not network.config.instance_norm:
        # Such a network has learned one level, and would forecast it whatever it was shown.
        level, scale = level * (level.abs() > _STRAYED), torch.ones_like(scale)
        x = x - level
    tokens = network.tokens(x.contiguous(), phase, None, columns, shard)
    return network.project(tokens).mT * scale + level


def _filled(window: Seen) -> Tensor:
    """Values carried over the gaps, twice as far in each pass. Before the first they are 0."""
    values, seen = window
    for power in range((values.shape[0] - 1).bit_length()):
        earlier, there = (
            nn.functional.pad(each, (0, 0, 2**power, -(2**power))) for each in (values, seen)
        )
        values, seen = values + (1 - seen) * earlier, seen.maximum(there)
    return values
