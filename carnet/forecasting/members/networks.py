"""The default's members: modules from a batch and its evidence to quantiles [Q, S, N]."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import Batch, Cutoffs, Track, Tracks, gather
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.members.evidence import Evidence, squash
from carnet.forecasting.members.examiner import Examiner, normalised_past
from carnet.forecasting.members.quantiles import KNOTS
from carnet.forecasting.members.smoothing import constant
from carnet.model.config import CARNetConfig
from carnet.model.forward import Shard
from carnet.model.module import CARNet
from carnet.model.precision import autocast

_GAPS = len(KNOTS) - 1
HIDDEN = 48
CURVES = 4  # that a CARNet's token draws over the horizon


@dataclass(frozen=True)
class Sizes:
    """Of the `Evidence`, and of the network that reads it."""

    anchors: int
    terms: int
    by_step: int
    by_window: int
    past: int  # rows x columns of the inputs with no known future
    hidden: int = HIDDEN

    @classmethod
    def of(cls, examiner: Examiner, known: int, past: int) -> "Sizes":
        """By a trial on one empty window, with so many `known` and `past` inputs."""
        nowhere = torch.zeros(1, dtype=torch.int64)

        def track(*width: int) -> Track:
            return Track(torch.zeros(1, *width).float(), nowhere, nowhere, nowhere)

        ahead, behind = (track(width) if width else None for width in (known, past))
        tracks = Tracks(track(), ahead, behind, torch.zeros(3, 1).float(), nowhere)
        batch = gather(tracks, examiner.layout, Cutoffs(*[nowhere[None]] * 5), nowhere)
        with autocast(torch.float32, nowhere.device):
            found = examiner(batch)
        counts = len(found.anchors), len(found.terms), len(found.by_step), len(found.by_window)
        return cls(*counts, 0 if batch.past is None else batch.past.numel())


class Training(NamedTuple):
    """What a training step tells a CARNet."""

    dtype: torch.dtype
    first: int  # this rank's first sample in the whole batch


class Seasonal(nn.Module):
    """A small network, shared by all steps and series, that weighs the evidence's forecasts.

    Its outputs start at zero, which is the evidence's own reference with normal errors.
    """

    kind = "seasonal"
    words = "a network that weighs levels, seasons and trends"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, hidden = sizes, sizes.hidden
        self.step = nn.Linear(sizes.by_step, hidden, bias=False)
        self.window = nn.Linear(sizes.by_window, hidden)
        self.inner = nn.Linear(hidden, hidden)
        self.parts = [sizes.anchors, sizes.terms, 1, 1, _GAPS, _GAPS]
        self.out = nn.Linear(hidden, sum(self.parts))
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)
        self.gaps = constant(np.diff([NormalDist().inv_cdf(each) for each in KNOTS])[:, None])
        knot, gap = np.ogrid[: len(KNOTS), :_GAPS]
        self.outwards = constant((gap < knot) * 1.0 - (gap < _GAPS // 2))
        self.sides = constant(np.array([[-1], [1]]))

    def forward(self, batch: Batch, evidence: Evidence, training: Training | None = None) -> Tensor:
        return self.decode(evidence, 0.0, 0.0)

    @torch.no_grad()
    def shrink(self, share: float) -> None:
        """Keep this `share` of the learned corrections to the evidence's own forecast."""
        for parameter in self.out.parameters():
            parameter.mul_(share)

    def decode(self, evidence: Evidence, context: Tensor | float, lift: Tensor | float) -> Tensor:
        """`context` [hidden, S, N] joins the first layer, and `lift` [S, N] the median."""
        cells = evidence.reference.shape
        first = apply(self.window, evidence.by_window)[:, None] + context
        first = (self.step.weight @ evidence.by_step.flatten(1)).unflatten(1, cells) + first
        hidden = F.silu(first.flatten(1))
        hidden = hidden + F.silu(apply(self.inner, hidden))
        choice, shares, shift, width, gaps, reach = apply(self.out, hidden).split(self.parts)

        logits = 2 * choice.unflatten(1, cells) + evidence.prior
        median = (logits.softmax(0) * evidence.anchors).sum(0) + lift
        median = median.flatten() + 0.5 * ((shares * evidence.terms.flatten(1)).sum(0) + shift[0])
        # Quantiles may crowd towards the extremes of recent days, as sunshine does to a clear sky.
        room = (self.sides * (evidence.reach.flatten(1) - median.detach())).clamp(0, 8)
        reach = ((reach - 4).sigmoid().unflatten(0, (2, -1)) * room[:, None]).flatten(0, 1)
        gaps = self.gaps * (0.5 * gaps + width).clamp(-12, 5).exp() + reach
        quantiles = (self.outwards @ gaps + median).unflatten(1, cells)
        return torch.addcmul(evidence.reference, evidence.sigma, quantiles)


class Networked(Seasonal):
    """The same, informed by a CARNet that reads the rows themselves, of all series together."""

    kind = "carnet"
    words = "a CARNet that reads all series together"

    def __init__(self, sizes: Sizes, config: CARNetConfig, layout: Layout, backend: str) -> None:
        super().__init__(sizes)
        self.trunk = CARNet(config, backend)
        self.basis = constant(horizon_basis(layout))
        self.facts = nn.Linear(sizes.by_window + sizes.past, config.d_model)
        self.skip = nn.Linear(config.lookback + sizes.past, self.basis.shape[1])
        self.context = nn.Linear(config.d_model, sizes.hidden, bias=False)
        self.curves = nn.Linear(CURVES - 1, sizes.hidden, bias=False)
        self.own = nn.Parameter(torch.zeros(config.channels, sizes.hidden))
        with torch.no_grad():
            self.skip.weight.zero_(), self.skip.bias.zero_()
            self.trunk.project.weight[: self.basis.shape[1]] = 0
            self.trunk.project.bias.zero_()
            self.context.weight.mul_(0.3)

    def forward(self, batch: Batch, evidence: Evidence, training: Training | None = None) -> Tensor:
        config, samples = self.trunk.config, batch.position.shape
        rows = evidence.shape[-config.lookback :].clamp(-5, 5)
        facts, inputs = evidence.by_window, rows
        if batch.past is not None:
            past = 0.3 * squash(normalised_past(batch.past)).flatten(1).T
            facts, inputs = torch.cat([facts, past]), torch.cat([rows, past])
        add = self.facts(facts.T).unflatten(0, samples)
        x = rows.unflatten(1, samples).transpose(0, 1).contiguous()
        # The table's last column serves every series that has none of its own.
        columns = batch.columns.clamp(max=config.channels - 1) % config.channels
        # The fused trunk's draws follow a sample's place, so ranks draw what one process would.
        shard = Shard(training.first) if training and self.trunk.backend == "fused" else None
        with autocast(training.dtype if training else torch.float32, x.device):
            tokens = self.trunk.tokens(x, batch.position[:, 0], add, columns, shard)
        tokens = tokens.flatten(0, 1).T.float()
        basis = self.basis[batch.steps]
        curves = basis @ apply(self.trunk.project, tokens).unflatten(0, (CURVES, -1))
        lift = 0.04 * (curves[0] + basis @ apply(self.skip, inputs))
        context = (self.curves.weight @ curves[1:].flatten(1)).unflatten(1, lift.shape)
        own = F.embedding(columns.expand(samples).flatten(), self.own).T
        context = context + (self.context.weight @ tokens + own)[:, None]
        return self.decode(evidence, 0.5 * context, lift)


def apply(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer` over the first axis of `x`."""
    return torch.addmm(layer.bias[:, None], layer.weight, x)


def horizon_basis(layout: Layout) -> np.ndarray:
    """Smooth curves [horizon, n]: hats that widen with the distance, and the first season's waves.

    Training takes a few steps of the horizon at a time, and through these each teaches the rest.
    """
    steps = np.arange(layout.horizon)
    if layout.horizon <= 16:
        return np.eye(layout.horizon)
    peaks = np.linspace(0, np.sqrt(layout.horizon - 1), 10)
    curves = [np.interp(np.sqrt(steps), peaks, row) for row in np.eye(len(peaks))]
    for season in layout.near[:1]:
        for harmonic in range(1, min(season.steps // 2, 3) + 1):
            angle = 2 * np.pi * harmonic * steps / season.steps
            curves += [0.5 * np.sin(angle), 0.5 * np.cos(angle)]
    return np.stack(curves, 1)
