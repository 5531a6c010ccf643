"""Classical smoothing of many windows at once: levels, slopes and seasonal profiles.

Windows are [T, N], oldest row first, with a mask `seen` of 1 and 0. A weighted mean over time is a
product with a fixed matrix, so missing values cost nothing extra.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

TINY = 1e-30


def constant(array: np.ndarray) -> Tensor:
    """A buffer that follows from the layout, and so is not saved."""
    return nn.Buffer(torch.tensor(array, dtype=torch.float32), persistent=False)


def fading(rows: int, ages: np.ndarray | list[float]) -> np.ndarray:
    """Weights [ages, rows] that sum to 1 and have about these mean ages.

    They fall as a power and not exponentially, so the rows before a long gap still count.
    """
    age = np.arange(rows)[::-1]
    weights = (1 + age / (3 * np.asarray(ages, float)[:, None] + 1)) ** -5.0
    return weights / weights.sum(1, keepdims=True)


def average(weights: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    """The means of the observed `values`, which are 0 elsewhere, under each row of `weights`."""
    return weights @ values / (weights @ seen + TINY)


def soft_median(values: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
    """Two of Weiszfeld's steps from the weighted mean over the first axis towards the median."""
    centre = (values * weights).sum(0) / (weights.sum(0) + TINY)
    for softness in (0.2, 0.05):
        pull = weights / ((values - centre).abs() + softness * scale)
        centre = (values * pull).sum(0) / (pull.sum(0) + TINY)
    return centre


class Profile(NamedTuple):
    """One season's pattern by phase [p, N], where phase 0 is the first forecast step's."""

    added: Tensor  # already shrunk by `trust`
    recent: Tensor  # how the latest repeats differ from it
    factor: Tensor  # the same pattern as a ratio
    spread: Tensor  # the mean absolute deviation from it
    trust: Tensor  # [N], the share of the pattern that is not noise
    repeats: Tensor  # [N], how many were observed


class Profiler(nn.Module):
    """Finds the profile of a season of `steps` in windows of `repeats` whole seasons."""

    def __init__(self, steps: int, repeats: int) -> None:
        super().__init__()
        self.steps, self.repeats = steps, repeats
        weights = fading(repeats, [max(repeats / 2, 4), 1])
        self.weights = constant(weights)
        self.effective = float(1 / np.square(weights[0]).sum())
        cycles = np.arange(repeats)
        self.borrow = constant((0.02 + abs(cycles[:, None] - cycles)) ** -3.0)
        # Straight lines through the middles of the repeats, carried on past the outer ones.
        at = (np.arange(steps * repeats) + 0.5) / steps - 0.5
        left = np.floor(at).clip(0, max(repeats - 2, 0))[:, None]
        share = (at[:, None] - left) * (repeats > 1)
        self.line = constant((cycles == left) * (1 - share) + (cycles == left + 1) * share)
        phases = np.arange(steps)
        apart = abs((phases[:, None] - phases + steps // 2) % steps - steps // 2)
        near = np.exp(-0.5 * np.square(apart / max(min(steps / 30, 3), 0.8)).clip(max=30))
        self.blur = constant(near / near.sum(1, keepdims=True))

    def forward(self, rest: Tensor, positive: Tensor, factor: Tensor, seen: Tensor) -> Profile:
        """`rest` lacks the shorter seasons' pattern. `positive` has it, as the ratios `factor`."""
        shape = self.repeats, self.steps, -1
        seen, rest, positive = seen.view(shape), rest.view(shape), positive.view(shape)
        counts = seen.sum(1)
        complete = (counts / self.steps) ** 4 + 1e-12

        def trend(values: Tensor) -> Tensor:
            means = values.sum(1) / (counts + TINY)
            return (self.line @ average(self.borrow, means * complete, complete)).view(shape)

        def by_phase(values: Tensor) -> Tensor:
            return (self.weights @ values.flatten(1)).unflatten(1, (self.steps, -1))

        weight = by_phase(seen) + TINY
        swing = (rest - trend(rest)) * seen
        pattern = by_phase(swing)[0] / weight[0]
        error = (swing - pattern) * seen
        spread = by_phase(error.abs())[0] / weight[0]
        limit = 0.75 * (spread + spread.mean(0))
        shift = by_phase(torch.maximum(torch.minimum(error, limit), -limit)) / weight
        pattern = pattern + shift[0]

        repeats = counts.sum(0) / self.steps
        size = pattern.abs().mean(0).square() + 1e-12
        spare = (repeats - 1).clamp(min=0)
        noise = (
            spread.mean(0).square() * repeats / (spare + 0.01) / repeats.clamp(1.0, self.effective)
        )
        evidence = spare * self.steps
        noise = (evidence * noise + size) / (evidence + 3)
        trust = (1 - noise / size).clamp(min=0) * repeats.clamp(max=1) ** 4

        expected = by_phase(trend(positive).clamp(min=0) * factor.view(shape) * seen)[0]
        slack = 1e-3 * expected.mean(0) + 1e-12
        ratio = ((by_phase(positive)[0] + slack) / (expected + slack)).clamp(max=self.steps)
        factor = torch.lerp(torch.ones_like(ratio), ratio, trust)
        recent = shift[1] - shift[0] + pattern * (1 - trust)
        return Profile(pattern * trust, recent, factor, spread, trust, repeats)


class Slopes(nn.Module):
    """Weighted least-squares slopes [ages, N] per step, which shrink where few rows were seen."""

    def __init__(self, rows: int, ages: list[float]) -> None:
        super().__init__()
        weights, time = fading(rows, ages), np.arange(-rows, 0) + 1.0
        self.moments = constant(np.concatenate([weights * time**power for power in range(3)]))
        self.count = len(ages)

    def forward(self, values: Tensor, seen: Tensor) -> Tensor:
        total, first, second = (self.moments @ seen).split(self.count)
        level, product = (self.moments[: 2 * self.count] @ values).split(self.count)
        middle = first / (total + TINY)
        return (product - middle * level) / ((second - middle * first).abs() + 0.2)
