"""Everything that fitting finds out, and all that a forecast needs."""

from dataclasses import dataclass, field

import numpy as np
import torch

from carnet.data import Panel
from carnet.forecasting.intervals import Calibration, Sampling
from carnet.forecasting.naive import Comparison
from carnet.forecasting.scaling import Scaler
from carnet.model.module import CARNet
from carnet.training.devices import check_unshared
from carnet.training.parallel import Parallel
from carnet.training.recipes import Candidate


@dataclass(frozen=True)
class Model:
    """Networks whose mean is the forecast, with what puts data into them and takes it out."""

    members: list[CARNet]  # they share a horizon and a cycle, and may differ in look-back
    scaler: Scaler
    markers: np.ndarray  # [channels, len(MARKERS)] bool: the numbers that mean "missing"
    targets: np.ndarray  # the positions of the channels to forecast
    parallel: Parallel = field(default_factory=Parallel)  # if by channel, members stay on the host

    @property
    def device(self) -> torch.device:
        return self.parallel.device or self.members[0].cycle.device

    @property
    def horizon(self) -> int:
        return self.members[0].config.horizon

    @property
    def cycle(self) -> int:
        return self.members[0].config.cycle

    @property
    def unit(self) -> np.ndarray:
        """What each target's errors are divided by, so that float32 holds them at any scale."""
        deviation = self.scaler.deviation[self.targets]
        return np.where(deviation > 0, deviation, 1)

    @property
    def lookbacks(self) -> list[int]:
        """The members' distinct look-backs, shortest first."""
        return sorted({member.config.lookback for member in self.members})

    def check_ranks(self) -> None:
        """Refuse ranks that hold different models, or that share a GPU."""
        if self.parallel.count > 1:
            weights = [t.cpu().numpy() for each in self.members for t in each.state_dict().values()]
            self.parallel.agree(model=(*weights, *vars(self.scaler).values(), self.targets))
            check_unshared(self.device)


@dataclass(frozen=True)
class State:
    model: Model
    recent: Panel  # the last look-back of the fitted data: its channel names, clock and form
    filled: np.ndarray  # `recent.values` with gaps filled from the past
    held_out: int  # the tick of the first row that no member was trained on
    sampling: Sampling
    calibration: Calibration
    validation: Comparison
    candidates: list[Candidate]
