"""Everything that fitting finds out, and all that a forecast needs."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from carnet.data import Panel
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.inputs.scaling import Scaler
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.scoring.baseline import Baseline, Comparison
from carnet.forecasting.scoring.calibration import Calibration
from carnet.training.devices import check_unshared
from carnet.training.parallel import Parallel
from carnet.training.recipes import Candidate


@dataclass(frozen=True)
class Roster:
    """What a model knows of each series of some panel, as arrays [S]."""

    scaler: Scaler
    columns: np.ndarray  # its place among the series that the members were built for, or -1
    targeted: np.ndarray  # bool: whether it is forecast
    trained: np.ndarray  # the tick after the last that weights were fitted to
    scored: np.ndarray  # the tick after the last that the calibration has seen
    calibration: Calibration


class Facts(NamedTuple):
    """A model in plain words."""

    seasons: tuple[str, ...]
    known: tuple[str, ...]
    past: tuple[str, ...]
    members: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class State:
    pipeline: Pipeline
    recent: Panel  # the last rows of each series, with their names, clock and form
    roster: Roster  # of the series of `recent`
    baseline: Baseline
    validation: Comparison
    candidates: list[Candidate]
    parallel: Parallel = field(default_factory=Parallel)

    @property
    def layout(self) -> Layout:
        return self.pipeline.layout

    @property
    def device(self) -> torch.device:
        return self.pipeline.device

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(self.recent.channels[each] for each in np.flatnonzero(self.roster.targeted))

    def to(self, device: torch.device, parallel: Parallel) -> "State":
        """This state with its pipeline moved in place to `device`."""
        return replace(self, pipeline=self.pipeline.to(device), parallel=parallel)

    def facts(self) -> Facts:
        pipeline, recent = self.pipeline, self.recent

        def used(coding: Coding, columns: tuple) -> tuple[str, ...]:
            return tuple(columns[each].name for each in np.unique(coding.source))

        cycle = [f"{self.layout.cycle:,} steps"] * (self.layout.cycle > 1)
        weighed = zip(pipeline.members, pipeline.weights, strict=True)
        return Facts(
            tuple([season.name for season in self.layout.seasons] or cycle),
            used(pipeline.known, recent.known_columns),
            used(pipeline.past, recent.past_columns),
            tuple((member.words, weight) for member, weight in weighed if weight),
        )

    def check_ranks(self, panel: Panel) -> None:
        """Refuse ranks that hold different models or data, or that share a GPU."""
        if self.parallel.count > 1:
            weights = [each.cpu().numpy() for each in self.pipeline.state_dict().values()]
            model = (*weights, *vars(self.roster.scaler).values(), self.roster.targeted)
            self.parallel.agree(model=model, data=contents(panel))
            check_unshared(self.device)

    def roster_of(self, panel: Panel, seen: Panel | None = None) -> Roster:
        """The roster of `panel`'s series. New ones are measured on `seen`, by default all its rows.

        So are those that had not moved when they were last measured.
        """
        own, there = self.roster, panel.index_in(self.recent.channels)
        new, scaler = there < 0, own.scaler.take(there)
        if self.pipeline.plain:
            check_plain(panel, new)
        elif len(unknown := np.flatnonzero(new | (scaler.deviation == 0))):
            measured = Scaler.measure((seen or panel).select(unknown), self.layout.shortest_season)
            scaler = scaler.updated(unknown, measured)
        if panel.channels == self.recent.channels:
            return replace(own, scaler=scaler)
        return Roster(
            scaler,
            np.where(new, -1, own.columns[there]),
            np.where(new, own.targeted.all(), own.targeted[there]),
            np.where(new, panel.first, own.trained[there]),
            np.where(new, panel.first, own.scored[there]),
            own.calibration.take(there),
        )


def check_plain(panel: Panel, new: np.ndarray) -> None:
    """Refuse what the paper's model cannot do."""
    mend = 'Fit a model with recipe="auto" for that.'
    if new.any():
        names = listed(panel.channels[each] for each in np.flatnonzero(new))
        raise CarnetError(
            f"The paper's model knows only the series of its fit, and not {names}. {mend}"
        )
    if not panel.aligned:
        raise CarnetError(
            f"The paper's model needs series that end together, and these do not. {mend}"
        )


def contents(panel: Panel) -> tuple[object, ...]:
    """What must be the same on every rank."""
    tracks = panel.values, panel.known, panel.past
    return panel.channels, *(
        array for each in tracks for array in (each.data, each.first, each.offsets)
    )
