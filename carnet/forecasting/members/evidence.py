"""The simple forecasts that the default's members weigh, and the facts that they weigh them by.

Nothing in them is learned, and nothing depends on which series a window is from. So a member with
no training at all is already a fair seasonal smoother, and a new series is as good as a fitted one.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    """For S steps of N windows. Anchors, terms and reaches are in `sigma`s from `reference`."""

    reference: Tensor  # [S, N], the untrained forecast, in the batch's units
    sigma: Tensor  # [S, N], about its error
    anchors: Tensor  # [A, S, N], forecasts to choose among
    prior: Tensor  # [A, 1, N], their logits before training
    terms: Tensor  # [G, S, N], corrections to add some share of
    reach: Tensor  # [2, S, N], the least and greatest recent values at the same phase
    by_step: Tensor  # [F, S, N]
    by_window: Tensor  # [W, N]
    shape: Tensor  # [T, N], the window less its mean, over its scale


class Term(NamedTuple):
    change: Tensor  # [S, N]
    share: float = 0.0  # before training


class Findings:
    """The parts of an `Evidence` while they are collected, in units of the window's scale."""

    def __init__(self) -> None:
        self.anchors: list[Tensor] = []  # each [a, S, N]
        self.priors: list[Tensor] = []  # each [a, N]
        self.terms: list[Term] = []
        self.spreads: list[Tensor] = []  # each [S, N], a size of errors
        self.by_step: list[Tensor] = []  # each [f, S, N]
        self.by_window: list[Tensor] = []  # each [w, N]

    def offer(self, anchors: Tensor, prior: Tensor | float) -> None:
        self.anchors.append(anchors)
        self.priors.append(torch.zeros_like(anchors[:, 0]) + prior)


def squash(x: Tensor) -> Tensor:
    """`x` near 0, and its root far from it."""
    return x * (1 + x.abs()).rsqrt()
