"""Forecast the steps after the end of some data, and renew a model's intervals on newer data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from carnet.data import Panel, forecast_frame
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting.fitting import contents
from carnet.forecasting.intervals import check_support
from carnet.forecasting.placing import place
from carnet.forecasting.replay import History
from carnet.forecasting.state import Model, State
from carnet.model.module import SMALL
from carnet.model.predictor import Predictor
from carnet.model.stacked import Stacked

Bands = dict[float, tuple[np.ndarray, np.ndarray]]  # level -> (low, high)
_ENOUGH_ERRORS = 100  # a new sample may be smaller than the old one only from this size on


@dataclass(frozen=True)
class Forecast:
    history: Panel  # the rows that it was made from
    targets: np.ndarray
    values: np.ndarray  # [horizon, targets]
    bands: Bands
    notes: tuple[str, ...]

    def frame(self) -> Any:
        """The forecast in the form that the data came in."""
        return forecast_frame(
            self.history, self.values, bands=self.bands, targets=self.targets.tolist()
        )


class Engine:
    """A fitted state with its members frozen for low latency, or this rank's channels of them."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.device, parallel = state.model.device, state.model.parallel
        self.split = parallel.by_channel
        if self.split:
            state.model.check_ranks()
        members = state.model.members
        config = members[0].config
        small = self.device.type == "cpu" and config.channels * config.d_model < SMALL // 4
        self.members: list[tuple[Callable[[Tensor, Tensor], Tensor], int]]
        if small and not self.split and all(each.config == config for each in members):
            self.members = [(Stacked(members), config.lookback)]
        else:
            self.members = [
                (Predictor(parallel.shard(each), exchange=parallel.exchange), each.config.lookback)
                for each in members
            ]

    def predict(
        self,
        data: Any = None,
        levels: Sequence[float] = (),
        *,
        timezone: str | None = None,
        start: int | None = None,
    ) -> Forecast:
        """Forecast what follows `data`, or else what follows the fitted data."""
        state, model = self.state, self.state.model
        lookbacks = model.lookbacks
        if levels:
            check_support(levels, int(state.calibration.counts.max()))
        if data is not None:
            tail, filled = place(state, data, lookbacks[-1], timezone, start)
        elif start is None:
            tail, filled = state.recent, state.filled
        else:
            raise CarnetError("start places new data, and none was given. Leave it out.")
        if len(tail) < lookbacks[-1]:
            raise CarnetError(
                f"The data has {len(tail):,} rows, but the model looks back {lookbacks[-1]:,}. "
                "Give more history, or fit with a shorter lookback."
            )

        inputs = model.scaler.inputs(filled)
        if self.split:
            model.parallel.agree(data=(inputs, tail.first))
            inputs = inputs[:, model.parallel.columns]
        x = torch.from_numpy(inputs[None]).to(self.device)
        phase = torch.from_numpy(tail.positions(np.array([len(tail)])) % model.cycle)
        phase = phase.to(self.device)
        each = torch.cat([member(x[:, -lookback:], phase) for member, lookback in self.members])
        mean = model.parallel.whole_array(each.cpu().numpy().mean(0))
        floor = model.scaler.floor_after(tail.values)
        values = model.scaler.restore(mean, filled[-1], floor)
        values[:, np.isnan(tail.values[-lookbacks[0] :]).all(0)] = np.nan
        values = values[:, model.targets]

        bands: Bands = {}
        if levels:
            widths = {level: state.calibration.width(level) for level in levels}
            moved = np.logical_or.reduce(model.scaler.moved(tail.values))
            bands = make_bands(model, values, widths, floor[model.targets], moved[model.targets])
        notes = (*tail.notes, *gap_notes(model, tail.channels, values, bands))
        return Forecast(tail, model.targets, values, bands, notes)


def recalibrate(state: State, data: Any, timezone: str | None, start: int | None) -> State:
    """`state` with intervals from the latest errors that `data` shows in full."""
    model, sampling = state.model, state.sampling
    needed = model.lookbacks[-1] + model.horizon
    tail, filled = place(
        state, data, needed + sampling.stride * (sampling.size - 1), timezone, start
    )
    # Errors on rows that the model was trained on would be too small.
    first = max(model.lookbacks[-1], state.held_out - tail.first)
    origins = sampling.origins(first, len(tail) - model.horizon)
    least = min(max(int(state.calibration.counts.max()), 1), _ENOUGH_ERRORS)
    if len(origins) < least:
        more = sampling.stride * (least - 1)
        raise CarnetError(
            f"Recalibrating needs at least {needed + more:,} rows, the last "
            f"{model.horizon + more:,} of them later than the rows that the model was trained on. "
            "Give more recent history."
        )
    model.check_ranks()
    model.parallel.agree(data=contents(tail))
    history = History.of(
        tail, model.scaler, model.targets, model.horizon, model.device, model.parallel, filled
    )
    errors = history.errors(model, origins, history.forecast(model, origins))
    calibration = history.calibration(errors)
    if 2 * calibration.counts.max() < least:
        raise CarnetError(
            "The latest rows are mostly empty, so they show too few errors to recalibrate on. "
            "Give more complete history."
        )
    return replace(state, calibration=calibration)


def make_bands(
    model: Model,
    values: np.ndarray,
    widths: dict[float, np.ndarray],
    floor: np.ndarray,
    moved: np.ndarray,
) -> Bands:
    """The bands around `values` [..., horizon, targets], from each level's standardised widths.

    `floor` and `moved` are [..., targets]. A constant's errors of 0 say nothing once it has moved.
    """
    bands = {}
    for level, width in widths.items():
        reach = np.where(moved[..., None, :] & (width == 0), np.nan, width * model.unit)
        bands[level] = np.maximum(values - reach, floor[..., None, :]), values + reach
    return bands


def gap_notes(model: Model, channels: Sequence[str], values: np.ndarray, bands: Bands) -> list[str]:
    """Name the targets whose forecasts or bands [..., targets] were left empty, and say why."""
    empty = np.isnan(values)
    gaps = {f"the forecast of {{}} empty: no value in the last {model.lookbacks[0]:,} rows": empty}
    constant = model.scaler.deviation[model.targets] == 0
    for level, (low, _) in bands.items():
        gap, band = np.isnan(low) & ~empty, f"the {level:g}% band of {{}} empty"
        gaps[f"{band}: too few past errors"] = gap & ~constant
        gaps[f"{band}: constant or empty in the fit, so its errors are unknown"] = gap & constant
    notes = []
    for text, gap in gaps.items():
        if gap.any():
            which = model.targets[gap.reshape(-1, gap.shape[-1]).any(0)]
            notes.append(f"Left {text.format(listed(channels[each] for each in which))}.")
    return notes
