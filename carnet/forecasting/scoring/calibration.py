"""Stretch the members' quantiles about their median by what errors on unseen rows have shown.

For each of a grid of stretches, a table sums the quantile loss that it would have had. Sums can
be added to and faded, so renewing them costs only the new rows. A series with few errors of its
own gets the stretch of all series together, and with few errors in all that is the prior one.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from carnet.forecasting.members.quantiles import pinball

GRID = np.arange(-7, 12) * 0.2  # logarithms of the stretches
_POOLED_DOUBT, _OWN_DOUBT = 10.0, 30.0  # in horizons of errors: with so many, half is believed
_DRIFT = 0.1  # by which the best stretch differs from one period to the next
_BLOCK = 2**14  # cells at a time


@dataclass(frozen=True)
class Calibration:
    pooled: np.ndarray  # [bands, GRID], the outermost band first
    own: np.ndarray  # [S, GRID], over all bands
    horizons: np.ndarray  # [S]: how many horizons of rows each series' errors stand for
    memory: float  # the horizons of new errors that halve the weight of the old
    prior: float = 0.0  # the logarithm of the stretch that is expected before any error is seen

    @classmethod
    def empty(cls, knots: int, series: int, memory: float) -> "Calibration":
        own = np.zeros((series, len(GRID)), np.float32)
        return cls(np.zeros((knots // 2, len(GRID))), own, np.zeros(series), memory)

    def take(self, series: np.ndarray) -> "Calibration":
        """For these `series`, of which -1 is a new one. What was pooled stays."""
        there = series >= 0
        return replace(
            self, own=self.own[series] * there[:, None], horizons=self.horizons[series] * there
        )

    def renewed(
        self, knots: Tensor, quantiles: Tensor, floor: Tensor, truth: Tensor, worth: float
    ) -> "Calibration":
        """With the errors of `quantiles` [Q, H, W, S], each window `worth` so many horizons.

        `floor` is [W, S], and `truth` [H, W, S] is NaN where it does not count.
        """
        pooled, own = np.zeros_like(self.pooled), np.zeros_like(self.own)
        horizons = np.zeros(len(self.horizons))
        size = max(_BLOCK // truth[..., 0].numel(), 1)
        for first in range(0, truth.shape[-1], size):
            part = slice(first, first + size)
            table, share = _losses(knots, quantiles[..., part], floor[:, part], truth[..., part])
            pooled += worth * table.sum(2).T.numpy()
            own[part], horizons[part] = worth * table.sum(1).T.numpy(), worth * share.numpy()
        fading = np.exp2(-horizons / self.memory)
        return replace(
            self,
            pooled=self.pooled * np.exp2(-horizons.mean() / self.memory) + pooled,
            own=(self.own * fading[:, None] + own).astype(np.float32),
            horizons=self.horizons * fading + horizons,
        )

    @cached_property
    def stretch(self) -> np.ndarray:
        """[bands, S]"""
        # Series err together, so many of them count for less than their number.
        evidence = self.horizons.sum() / max(int(np.count_nonzero(self.horizons)), 1) ** 0.75
        overall, by_band = _best(self.pooled.sum(0)[None]), _best(self.pooled)
        pooled = self.prior + _believed(overall - self.prior, evidence / _POOLED_DOUBT)
        pooled = pooled + _believed(by_band - overall, evidence / _OWN_DOUBT)
        own = _believed(_best(self.own) - overall, self.horizons / _OWN_DOUBT)
        return np.exp(pooled[:, None] + own).astype(np.float32)


def _believed(logarithm: np.ndarray, evidence: np.ndarray | float) -> np.ndarray:
    """A stretch, shrunk towards none.

    A small one will not last. A large one is no chance, unless one shock among few errors made it.
    """
    evidence = evidence * (1 + 8 * np.minimum(logarithm**4, 2) * np.minimum(evidence, 1) ** 2)
    return logarithm * evidence / (evidence + 1) * logarithm**2 / (logarithm**2 + _DRIFT**2)


def stretched(quantiles: Tensor, stretch: Tensor) -> Tensor:
    """`quantiles` [Q, ..., S] with each band stretched by its `stretch` [bands, S], uncrossed."""
    bands = len(stretch)
    median, stretch = quantiles[bands], stretch.view(bands, *[1] * (quantiles.ndim - 2), -1)
    reach = [
        (side - median).abs() * stretch
        for side in (quantiles[:bands], quantiles[bands + 1 :].flip(0))
    ]
    for side in reach:
        for band in range(bands - 2, -1, -1):
            torch.maximum(side[band], side[band + 1], out=side[band])
    return torch.cat([median - reach[0], median[None], median + reach[1].flip(0)])


def _losses(
    knots: Tensor, quantiles: Tensor, floor: Tensor, truth: Tensor
) -> tuple[Tensor, Tensor]:
    """The table [GRID, bands, S], and how many whole windows of each series it holds."""
    bands, knots = len(knots) // 2, knots.view(-1, 1, 1, 1)
    counted = (truth + quantiles[0]).isfinite()
    quantiles, truth = quantiles.nan_to_num(0.0), truth.nan_to_num(0.0)
    median = quantiles[bands]
    # In units of its own band every error counts alike, as it does in a share that a band holds.
    width = quantiles[bands + 3] - quantiles[bands - 3]
    usual = width.mean(0)
    weight = (counted & (usual > 0)) / (width + 0.3 * usual + 1e-30) / len(truth)
    rows = []
    for stretch in np.exp(GRID):
        error = truth - torch.lerp(median, quantiles, stretch).maximum(floor)
        loss = (pinball(error, knots) * weight).sum((1, 2))
        rows.append(loss[:bands] + loss[bands + 1 :].flip(0))
    return torch.stack(rows), (weight > 0).sum((0, 1)) / len(truth)


def _best(losses: np.ndarray) -> np.ndarray:
    """Where on `GRID` each row is least, by a parabola through its lowest points. Flat gives 0."""
    losses = losses / (losses.min(1, keepdims=True) + 1e-30) + 1e-3 * GRID**2
    middle = losses.argmin(1).clip(1, len(GRID) - 2)
    left, centre, right = (losses[np.arange(len(losses)), middle + side] for side in (-1, 0, 1))
    offset = (left - right) / np.maximum(2 * (left - 2 * centre + right), 1e-30)
    return GRID[middle] + (GRID[1] - GRID[0]) * offset.clip(-1, 1)


def error_widths(errors: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Half-widths [levels, H, S] of the bands that hold these shares of `errors` [H, W, S].

    Each step and series has its own size, which leans on the others' where it has few errors, and
    all share one shape. With no error at all they are NaN.
    """
    sizes, seen = np.nan_to_num(np.abs(errors)), ~np.isnan(errors)
    if not seen.any():
        return np.full((len(levels), *errors.shape[::2]), np.nan, np.float32)
    overall, total, count = sizes.sum() / seen.sum() + 1e-30, sizes.sum(1), seen.sum(1)
    reached = np.flatnonzero(count.any(1))
    by_step = np.interp(
        np.arange(len(total)), reached, total.sum(1)[reached] / count.sum(1)[reached]
    )
    by_series = (total.sum(0) + overall) / (count.sum(0) + 1)
    size = (total + 20 * by_step[:, None] * by_series / overall) / (count + 20)
    shape = np.quantile((sizes / (size[:, None] + 1e-30))[seen], levels, method="higher")
    return (shape[:, None, None] * size).astype(np.float32)
