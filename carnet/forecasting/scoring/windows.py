"""Run a pipeline from many cutoffs of a panel, in pieces of bounded size that ranks may share."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carnet.data import Panel
from carnet.forecasting.inputs.batch import Cutoffs
from carnet.forecasting.inputs.scaling import standardise
from carnet.forecasting.inputs.wallclock import wall_steps
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.scoring.calibration import Calibration
from carnet.forecasting.state import Roster
from carnet.model.precision import autocast
from carnet.training import ranks
from carnet.training.parallel import Parallel

_GPU_PIECES = 32


class Windows(NamedTuple):
    """Standardised forecasts on the host, before any floor or stretch."""

    origins: np.ndarray  # [W, S]
    quantiles: Tensor  # [Q, H, W, S]
    floor: Tensor  # [W, S]

    def part(self, index: int) -> "Windows":
        one = slice(index, index + 1)
        return Windows(self.origins[one], self.quantiles[:, :, one], self.floor[one])

    def observed(self, panel: Panel, roster: Roster, since: np.ndarray) -> np.ndarray:
        """The values [H, W, S] to score by: those of targets that move, from the ticks `since`."""
        ticks = self.origins + np.arange(self.quantiles.shape[1])[:, None, None]
        counted = (ticks >= since) & roster.targeted & (roster.scaler.deviation > 0)
        return np.where(counted, panel.at(np.arange(len(since)), ticks), np.nan)

    def truth(self, panel: Panel, roster: Roster, since: np.ndarray) -> Tensor:
        """The same, standardised."""
        values, scaler = self.observed(panel, roster, since), roster.scaler
        return torch.from_numpy(standardise(values, scaler.mean, scaler.unit)).float()

    def renew(
        self, calibration: Calibration, pipeline: Pipeline, truth: Tensor, worth: float
    ) -> Calibration:
        knots = torch.tensor(pipeline.knots, dtype=torch.float32)
        return calibration.renewed(knots, self.quantiles, self.floor, truth, worth)


@torch.no_grad()
def run(
    pipeline: Pipeline, panel: Panel, roster: Roster, origins: np.ndarray, parallel: Parallel
) -> Windows:
    """Forecast each series of the clean `panel` from its `origins` [W, S]."""
    layout, device, (count, series) = pipeline.layout, pipeline.device, origins.shape
    tracks = pipeline.tracks(panel, roster.scaler, roster.columns)
    groups = pipeline.groups(series)
    size = groups.shape[1]
    samples = max(pipeline.most_windows * (_GPU_PIECES if device.type == "cuda" else 1) // size, 1)
    pieces = [
        (slice(first, first + samples), slice(start, start + size))
        for first in range(0, count, samples)
        for start in range(0, groups.size, size)
    ]
    within = pipeline.plain and parallel.by_channel  # its ranks work on each piece together
    shared = parallel.count > 1 and not within
    oldest = layout.window if pipeline.plain else layout.lookback
    positions = panel.positions(origins)
    fields = np.arange(series), positions if layout.wall_clock else origins, positions, oldest, 0
    cutoffs = torch.from_numpy(np.stack(np.broadcast_arrays(*fields))[..., groups.ravel()]).to(
        device
    )
    quantiles = torch.zeros(
        len(pipeline.knots), layout.horizon, count, groups.size, dtype=torch.float32, device="cpu"
    )
    floor = quantiles.new_zeros(count, groups.size)
    for rows, columns in pieces[ranks.rank() :: parallel.count] if shared else pieces:
        piece = Cutoffs(*cutoffs[:, rows, columns])
        with torch.inference_mode(), autocast(torch.float32, device):
            found = pipeline(tracks, piece, parallel if within else Parallel())
        for whole, part in zip((quantiles, floor), found, strict=True):
            whole[..., rows, columns] = part.unflatten(-1, piece.series.shape).cpu()
    if shared:
        parallel.total(quantiles), parallel.total(floor)
    quantiles = quantiles[..., :series]
    if layout.wall_clock:
        steps = torch.from_numpy(wall_steps(panel, origins, layout.horizon))
        quantiles = quantiles.gather(1, steps.expand_as(quantiles))
    return Windows(origins, quantiles, floor[:, :series])
