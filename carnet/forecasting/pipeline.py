"""From rows to quantiles: the one rule behind forecasts, backtests, validation and the export."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carnet.data import Panel, Ragged
from carnet.forecasting.inputs.batch import Cutoffs, Track, Tracks, gather
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.inputs.scaling import Scaler, standardise
from carnet.forecasting.inputs.wallclock import on_wall_clock
from carnet.forecasting.members.examiner import Examiner
from carnet.forecasting.members.plain import Plain
from carnet.forecasting.members.quantiles import KNOTS, mean_weights
from carnet.forecasting.members.smoothing import constant
from carnet.training.parallel import Parallel

_CELLS = 2**14  # steps of windows
_TO_MEAN = mean_weights()


class Pipeline(nn.Module):
    """Members whose weighted quantiles are the forecast, with what makes their inputs.

    A `plain` one has the paper's model as its only member, which needs no evidence.
    """

    def __init__(self, layout: Layout, known: Coding, past: Coding, plain: bool = False) -> None:
        super().__init__()
        self.layout, self.known, self.past, self.plain = layout, known, past, plain
        self.knots = Plain.knots if plain else KNOTS
        self.examiner: Any = None if plain else Examiner(layout, known.width + len(layout.leads))
        self.members: Any = nn.ModuleList()
        self.weights: tuple[float, ...] = ()
        self.probabilities = constant(np.array(self.knots)[:, None, None])

    @property
    def device(self) -> torch.device:
        return self.probabilities.device

    def adopt(self, members: Sequence[nn.Module], weights: Sequence[float]) -> None:
        self.members = nn.ModuleList(members).to(self.device, torch.float32).eval()
        self.weights = tuple(weights)

    def copy(self) -> "Pipeline":
        return deepcopy(self)

    def groups(self, series: int) -> np.ndarray:
        """Sets [G, c] of series that inform each other. The first fills up the last."""
        count = 1 if self.plain else -(-series // self.most_windows)
        return (np.arange(count * -(-series // count)) % series).reshape(count, -1)

    @property
    def most_windows(self) -> int:
        """As many as keep their evidence in a CPU's cache."""
        return max(_CELLS // max(self.layout.horizon, self.layout.window // 32), 32)

    def tracks(self, panel: Panel, scaler: Scaler, columns: np.ndarray) -> Tracks:
        """A clean `panel` on the device. `scaler` and `columns` are those of its series."""

        def send(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=self.device)

        def counted(ragged: Ragged) -> Ragged:
            return on_wall_clock(ragged, panel) if self.layout.wall_clock else ragged

        def track(ragged: Ragged, data: Tensor) -> Track:
            bounds = np.stack([ragged.offsets[:-1] - ragged.first, ragged.first, ragged.ends])
            data = torch.cat([data, data.new_zeros(1, *data.shape[1:])])  # it may have no cell
            return Track(data.to(self.device), *send(bounds).expand(3, len(columns)))

        def coded(ragged: Ragged, coding: Coding) -> Track | None:
            if not coding.width:
                return None
            ragged = counted(ragged)
            return track(ragged, coding(torch.from_numpy(ragged.filled().data)))

        series = counted(panel.values)
        mean, unit = (np.repeat(each, series.lengths) for each in (scaler.mean, scaler.unit))
        values = standardise(series.data[:, 0], mean, unit).astype(np.float32)
        return Tracks(
            track(series, torch.from_numpy(values)),
            coded(panel.known, self.known),
            coded(panel.past, self.past),
            send(scaler.landmarks()),
            send(columns),
        )

    def forward(
        self, tracks: Tracks, cutoffs: Cutoffs, parallel: Parallel | None = None
    ) -> tuple[Tensor, Tensor]:
        """Standardised quantiles [Q, H, N], and the floor [N] that some may lie under.

        A window with no value gives NaN, and a constant that has not moved gives itself.
        """
        steps = torch.arange(self.layout.horizon, device=cutoffs.series.device)
        batch = gather(tracks, self.layout, cutoffs, steps)
        if self.plain:
            quantiles = self.members[0](batch, parallel or Parallel())
        else:
            evidence, parts = self.examiner(batch), zip(self.members, self.weights, strict=True)
            quantiles = sum(weight * member(batch, evidence) for member, weight in parts if weight)
        values, seen = batch.window
        still = (batch.steady > 0) & (values[-self.layout.lookback :].abs().amax(0) == 0)
        return quantiles.masked_fill(still, 0) + 0 / seen.amax(0), batch.floor

    def point(self, quantiles: Tensor) -> Tensor:
        """The mean of the float64 `quantiles` [Q, ...], which have had their floor."""
        median = quantiles[len(self.knots) // 2]
        if self.plain:
            return median
        weights = torch.tensor(_TO_MEAN, device=quantiles.device)
        return median + (weights @ (quantiles - median).flatten(1)).view_as(median)


def restore(quantiles: Tensor, floor: Tensor, mean: Tensor, unit: Tensor) -> Tensor:
    """Standardised `quantiles` [..., S] in the data's units, and exactly 0 at or under `floor`."""
    return torch.addcmul(mean, quantiles.double(), unit).masked_fill(quantiles <= floor, 0)
