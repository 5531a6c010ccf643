"""Which windows, and which steps of their horizons, each training step sees."""

from dataclasses import dataclass

import numpy as np

from carnet.data import Panel
from carnet.forecasting.inputs.layout import Layout

FEW = 32  # series up to which every sample holds them all
GROUP = 16  # series in a sample otherwise
# The shares of windows that rehearse a new series, a silent one, and a change of level.
_SHORTENED, _SILENCED, _MOVED = 0.05, 0.03, 0.04


@dataclass(frozen=True)
class Sampler:
    """Draws cutoffs that lie from `nearest` to `furthest` rows before each series' end."""

    panel: Panel
    layout: Layout
    scored: np.ndarray  # [S] bool: the series worth learning from
    nearest: int
    furthest: np.ndarray  # [S]
    recency: float = 0.0  # above 0, later cutoffs are likelier
    rehearse: bool = True

    @property
    def group(self) -> int:
        return len(self.scored) if len(self.scored) <= FEW else GROUP

    @property
    def choices(self) -> np.ndarray:
        """How many cutoffs each series has."""
        return (self.furthest - self.nearest + 1).clip(0) * self.scored

    def cutoffs(self, random: np.random.Generator, count: int, samples: int) -> np.ndarray:
        """int64 [count, 7, samples, group]: the fields of `Cutoffs`, and two more.

        Those are how many rows ago the level is to have changed, and from what per cent of itself.
        """
        panel, choices, shape = self.panel, self.choices, (count, samples, self.group)
        leader = random.choice(len(choices), shape[:2], p=choices / choices.sum())
        share = 1 - stratified(random, count, samples) ** (1 / (1 + self.recency))
        back = self.nearest + np.minimum(share * choices[leader], choices[leader] - 1).astype(int)
        if len(choices) <= FEW:
            series = np.broadcast_to(np.arange(self.group), shape)
        else:
            order = np.argsort(-self.furthest, kind="stable")
            reaching = np.searchsorted(-self.furthest[order], -back, "right")
            series = order[random.integers(reaching[..., None], size=shape)]
            series[..., 0] = leader
        origin = panel.ends[series] - back[..., None]
        oldest, silent = np.full(shape, self.layout.lookback), np.zeros(shape, np.int64)
        age, level = np.zeros(shape, np.int64), np.full(shape, 100)
        if self.rehearse:
            kind, size, change = random.random((3, *shape))
            window = min(self.layout.window, self.layout.lookback)
            rows = (window**size).astype(np.int64)
            age = np.maximum(window / 24 * 12**size, 4).astype(np.int64)
            level = np.where(abs(kind - 0.5) < _MOVED / 2, 10 * 40**change, 100).astype(np.int64)
            oldest = np.where(kind < _SHORTENED, rows + 1, oldest)
            silent = np.where(kind > 1 - _SILENCED, rows, silent)
        position = panel.positions(origin)
        origin = position if self.layout.wall_clock else origin
        return np.stack([series, origin, position, oldest, silent, age, level], 1)


def stratified(random: np.random.Generator, count: int, parts: int) -> np.ndarray:
    """`count` rows of uniform numbers, one from each of `parts` equal parts of 0 to 1."""
    return (np.arange(parts) + random.random((count, parts))) / parts


def draw_steps(random: np.random.Generator, count: int, steps: int, horizon: int) -> np.ndarray:
    """`count` sets of `steps` spread over the horizon. All of it, if they are as many."""
    return (stratified(random, count, steps) * horizon).astype(np.int64).clip(max=horizon - 1)
