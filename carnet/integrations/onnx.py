"""A fitted forecaster as one ONNX file, with raw values in and the data's own units out."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from carnet.data import MARKERS, Clock
from carnet.data.time.clock import DAY
from carnet.errors import CarnetError
from carnet.forecasting.forecaster import Forecaster
from carnet.forecasting.scaling import LIMIT, NEGLIGIBLE
from carnet.forecasting.state import Model, State
from carnet.integrations.extras import needs
from carnet.training.atomic import replacing

with needs("onnx"):
    import onnxscript  # noqa: F401  (torch exports with it)
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

OPSET = 18
MAX_BYTES = 2_000_000_000  # of weights: a protobuf message holds 2 GiB


class Graph(nn.Module):
    """`predict` on windows [batch, lookback, channels], in operators that ONNX has.

    The networks run in float32, and all that touches the data's own units in float64.
    """

    def __init__(self, model: Model, missing: Sequence[str] = ()) -> None:
        super().__init__()
        self.members = nn.ModuleList(deepcopy(member).cpu() for member in model.members)
        self.shortest = model.lookbacks[0]
        self.mean = nn.Buffer(torch.tensor(model.scaler.mean))
        self.deviation = nn.Buffer(torch.tensor(model.scaler.deviation))
        self.floor = nn.Buffer(torch.tensor(model.scaler.floor))
        self.negative = nn.Buffer(torch.tensor(-NEGLIGIBLE * model.scaler.deviation))
        own = [np.full(len(model.markers), pd.to_numeric(m, errors="coerce")) for m in missing]
        markers = np.vstack([np.where(model.markers, MARKERS, np.nan).T, *own])
        self.markers = nn.Buffer(torch.tensor(markers))
        self.targets = nn.Buffer(torch.tensor(model.targets))

    def forward(self, values: Tensor, phase: Tensor) -> Tensor:
        seen = values.abs() < torch.inf
        for marker in self.markers:
            seen = seen & (values != marker)
        filled = forward_fill(values.where(seen, torch.nan))
        moves = self.deviation > 0
        scaled = ((filled - self.mean) / self.deviation).clamp(-LIMIT, LIMIT)
        x = scaled.where(moves & ~filled.isnan(), 0).float()

        members: Any = self.members
        total: Any = sum(m.reference(x[:, -m.config.lookback :], phase, None) for m in members)
        centre = self.mean.where(moves, filled[:, -1:])
        forecast = (total / len(members)).double() * self.deviation + centre
        observed = seen[:, -self.shortest :].any(1, keepdim=True)
        lifted = (filled < self.negative).any(1, keepdim=True)
        forecast = forecast.where(lifted, forecast.maximum(self.floor))
        return forecast.where(observed, torch.nan).index_select(2, self.targets)


def forward_fill(values: Tensor) -> Tensor:
    """Carry values [batch, rows, channels] over NaN, twice as far in each pass."""
    for power in range((values.shape[1] - 1).bit_length()):
        earlier = torch.cat([values[:, : 2**power], values[:, : -(2**power)]], 1)
        values = earlier.where(values.isnan(), values)
    return values


def export(forecaster: Forecaster, path: str | PathLike[str]) -> None:
    """Write the file whole or not at all. docs/ecosystem.md describes it."""
    state = forecaster.state_
    size = sum(weight.nbytes for member in state.model.members for weight in member.parameters())
    if size > MAX_BYTES:
        raise CarnetError(
            f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds "
            f"{MAX_BYTES / 1e9:g}. Fit fewer channels or a shorter cycle."
        )
    # A batch of 1 would be traced as fixed.
    values = torch.zeros(2, forecaster.lookback_, len(state.recent.channels), dtype=torch.float64)
    with replacing(path) as temporary, _quiet():
        program: Any = torch.onnx.export(
            Graph(state.model, state.recent.missing).eval(),
            (values, torch.zeros(2, dtype=torch.int64)),
            input_names=["values", "phase"],
            output_names=["forecast"],
            dynamic_shapes=({0: "batch"}, {0: "batch"}),
            opset_version=OPSET,
            verbose=False,
        )
        NameFixPass()(program.model)  # a buffer and an operator may both be called "mean"
        ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
        program.model.metadata_props.update(metadata(state))
        program.save(temporary, external_data=False)


def metadata(state: State) -> dict[str, str]:
    """What a caller needs to build the inputs and read the output. Each value is JSON."""
    model, channels = state.model, state.recent.channels
    clock, rule = _phase_rule(state.recent.clock)
    facts = {
        "channels": channels,
        "targets": [channels[each] for each in model.targets],
        "lookback": model.lookbacks[-1],
        "horizon": model.horizon,
        "cycle": model.cycle,
        "clock": clock,
        "phase": f"For the first step to be forecast: {rule}, modulo {model.cycle}.",
    }
    return {key: json.dumps(fact) for key, fact in facts.items()}


def _phase_rule(clock: Clock | None) -> tuple[dict[str, Any] | None, str]:
    """`Clock.positions` as a count of steps from an origin, in fields and in words."""
    if clock is None:
        return None, "its row number, counted from 0 at the fitted data's first row"
    zone, start = clock.timezone, replace(clock, timezone=None)
    if not clock.wall and clock.size >= DAY:
        zone = "UTC"
    elif not clock.wall:
        start = replace(start, offset=0)
    stamp = start.stamps(np.zeros(1, np.int64))[0]
    origin = int(stamp) if clock.unit == "count" else stamp.isoformat()
    fields = {"unit": clock.unit, "size": clock.size, "weekdays": clock.weekdays}
    where = f" by the wall clock in {zone}" if zone else ""
    rule = f"the number of whole steps of {clock.step} from {origin} to its time{where}"
    return {**fields, "origin": origin, "timezone": zone}, rule


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, and on torchvision's absence."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
