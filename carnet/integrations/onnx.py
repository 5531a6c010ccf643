"""A fitted forecaster as one ONNX file, with raw values in and the data's own units out."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from carnet.data import MARKERS, Clock, Covariate
from carnet.data.time.clock import DAY, MONDAY
from carnet.errors import CarnetError
from carnet.forecasting.dense import Dense
from carnet.forecasting.forecaster import Forecaster
from carnet.forecasting.state import State
from carnet.integrations.extras import needs
from carnet.model.module import CARNet
from carnet.training.atomic import replacing

with needs("onnx"):
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
    from onnxscript import optimizer

OPSET = 18
MAX_BYTES = 2_000_000_000  # of weights: a protobuf message holds 2 GiB


class Graph(nn.Module):
    """The forecaster's own pipeline on the host, with the reference CARNet in place of kernels."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.dense, self.covariates = deepcopy(Dense(state)).cpu(), _covariates(state)
        for module in self.modules():
            if isinstance(module, CARNet):
                module.backend = "reference"

    def forward(self, values: Tensor, phase: Tensor, *covariates: Tensor) -> Tensor:
        filled = {}
        for (role, columns), cells in zip(self.covariates.items(), covariates, strict=True):
            seen = cells.abs() < torch.inf
            for marker in MARKERS:
                applies = [marker if marker in each.markers else np.nan for each in columns]
                seen = seen & (cells != torch.tensor(applies, dtype=cells.dtype))
            filled[role] = forward_fill(cells.where(seen, torch.nan))
        return self.dense(values, phase, **filled)


def _covariates(state: State) -> dict[str, tuple[Covariate, ...]]:
    roles = {"known": state.recent.known_columns, "past": state.recent.past_columns}
    return {role: columns for role, columns in roles.items() if getattr(state.pipeline, role).width}


def forward_fill(values: Tensor) -> Tensor:
    """Carry values [batch, rows, ...] over NaN, twice as far in each pass."""
    for power in range((values.shape[1] - 1).bit_length()):
        earlier = torch.cat([values[:, : 2**power], values[:, : -(2**power)]], 1)
        values = earlier.where(values.isnan(), values)
    return values


def export(forecaster: Forecaster, path: str | PathLike[str]) -> None:
    """Write the file whole or not at all. docs/ecosystem.md describes it."""
    state = forecaster.state_
    size = sum(weight.nbytes for weight in state.pipeline.parameters())
    if size > MAX_BYTES:
        raise CarnetError(
            f"The model's weights take {size / 1e9:.1f} GB, and an ONNX file holds "
            f"{MAX_BYTES / 1e9:g}. Fit fewer channels or a shorter cycle."
        )
    layout, recent = state.layout, state.recent
    # A batch of 1 would be traced as fixed.
    inputs = {
        "values": torch.zeros(2, layout.lookback, len(recent.channels), dtype=torch.float64),
        "phase": torch.zeros(2, dtype=torch.int64),
    }
    for role, columns in _covariates(state).items():
        rows = layout.lookback + layout.horizon * (role == "known")
        series = len(getattr(recent, role).first)
        inputs[role] = torch.zeros(2, rows, series, len(columns), dtype=torch.float64)
    batch, *rest = [{0: "batch"}] * (len(inputs) - 1)
    with replacing(path) as temporary, _quiet():
        program: Any = torch.onnx.export(
            Graph(state).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["forecast"],
            dynamic_shapes=(batch, batch, tuple(rest)) if rest else (batch, batch),
            opset_version=OPSET,
            optimize=False,  # it would take a guard such as `+ 1e-30` for `+ 0`, and drop it
            verbose=False,
        )
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
        NameFixPass()(program.model)  # a buffer and an operator may both be called "mean"
        ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
        program.model.metadata_props.update(metadata(state))
        program.save(temporary, external_data=False)


def metadata(state: State) -> dict[str, str]:
    """What a caller needs to build the inputs and read the output. Each value is JSON."""
    layout = state.layout
    clock, rule = _phase_rule(state.recent.clock)
    facts = {
        "channels": state.recent.channels,
        "targets": state.targets,
        "lookback": layout.lookback,
        "horizon": layout.horizon,
        "cycle": layout.period,
        "clock": clock,
        "wall_clock": layout.wall_clock,
        "phase": f"For the first step to be forecast: {rule}, modulo {layout.period}.",
    }
    for role, columns in _covariates(state).items():
        facts[role] = [{"name": each.name, "categories": each.categories} for each in columns]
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
    fields: dict[str, Any] = {"unit": clock.unit, "size": clock.size, "weekdays": clock.weekdays}
    steps = f"whole steps of {clock.step}"
    if clock.unit == "business hour":
        origin = np.datetime_as_string(np.datetime64(MONDAY + clock.offset, "us"), "s")
        fields["hours"], steps = clock.hours, f"open steps of {clock.step}"
    where = f" by the wall clock in {zone}" if zone else ""
    rule = f"the number of {steps} from {origin} to its time{where}"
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
