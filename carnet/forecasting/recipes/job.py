"""What a recipe is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from carnet.data import Panel
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.scoring.baseline import Baseline, Comparison
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import Roster, State
from carnet.training.parallel import Parallel
from carnet.training.recipes import Candidate


@dataclass(frozen=True)
class Job:
    """A fit that is decided in full and not yet trained."""

    settings: Settings
    panel: Panel  # with its markers and wild values masked
    notes: tuple[str, ...]
    pipeline: Pipeline  # the job's own, which training changes
    roster: Roster  # as it is before the held-out rows are used
    held_rows: int  # at the end of each series, to validate and calibrate on
    start: State | None
    device: torch.device
    parallel: Parallel

    @property
    def layout(self) -> Layout:
        return self.pipeline.layout


class Outcome(NamedTuple):
    roster: Roster
    baseline: Baseline
    validation: Comparison
    candidates: list[Candidate]
