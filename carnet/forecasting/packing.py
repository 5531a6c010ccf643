"""A state as JSON values and arrays, for the model file, and back. Nothing is pickled."""

import math
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from carnet.data import Panel, Ragged
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.layout import Layout, Lead, Season, Wave
from carnet.forecasting.inputs.scaling import WILD, Scaler
from carnet.forecasting.members.networks import Networked, Seasonal, Sizes
from carnet.forecasting.members.plain import LEVELS
from carnet.forecasting.pipeline import Pipeline
from carnet.forecasting.recipes.learning import CheckedEpoch
from carnet.forecasting.recipes.paper import plain_pipeline
from carnet.forecasting.scoring.baseline import Baseline, Comparison
from carnet.forecasting.scoring.calibration import GRID, Calibration
from carnet.forecasting.state import Roster, State
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet
from carnet.training.recipes import Candidate
from carnet.training.trainer import Epoch, seeded

Arrays = dict[str, np.ndarray]
T = TypeVar("T")
_PER_SERIES = ("columns", "targeted", "trained", "scored")


def pack(state: State) -> tuple[dict[str, Any], Arrays]:
    """All of `state` but its recent rows."""
    pipeline, roster = state.pipeline, state.roster
    parts: dict[str, Any] = {
        "scaler": roster.scaler,
        "calibration": roster.calibration,
        "roster": roster,
    }
    parts |= {"known": pipeline.known, "past": pipeline.past, "baseline": state.baseline}
    arrays = {
        f"{part}.{field.name}": value
        for part, holder in parts.items()
        for field in fields(holder)
        if isinstance(value := getattr(holder, field.name), np.ndarray)
    }
    arrays |= {name: tensor.cpu().numpy() for name, tensor in pipeline.state_dict().items()}
    header = {
        "layout": asdict(pipeline.layout),
        "members": [
            {
                "kind": member.kind,
                "weight": weight,
                "networks": [
                    asdict(each.config) for each in member.modules() if isinstance(each, CARNet)
                ],
            }
            | ({} if pipeline.plain else {"sizes": asdict(member.sizes)})
            for member, weight in zip(pipeline.members, pipeline.weights, strict=True)
        ],
        "memory": roster.calibration.memory,
        "prior": roster.calibration.prior,
        "baseline": {name: getattr(state.baseline, name) for name in ("name", "period", "repeats")},
        "validation": {k: None if v != v else v for k, v in vars(state.validation).items()},
        "candidates": [asdict(candidate) for candidate in state.candidates],
    }
    return header, arrays


def unpack(header: dict[str, Any], arrays: Arrays, recent: Panel, backend: str) -> State:
    """What `pack` was given, on the host. Other input raises an error."""

    def part(kind: type[T], name: str, /, **others: Any) -> T:
        return kind(**_under(arrays, f"{name}."), **others)

    members = header["members"]
    if members[0]["kind"] == "plain":
        pipeline = plain_pipeline(
            _networks(members[0]["networks"], arrays, "members.0.networks", backend)
        )
    else:
        layout = _layout(header["layout"], arrays)
        pipeline = Pipeline(layout, part(Coding, "known"), part(Coding, "past"))
        built = [
            _member(each, pipeline, arrays, f"members.{i}", backend)
            for i, each in enumerate(members)
        ]
        pipeline.adopt(built, [float(each["weight"]) for each in members])
    weights = {
        f"members.{name}": torch.from_numpy(array)
        for name, array in _under(arrays, "members.").items()
    }
    pipeline.load_state_dict(weights)
    prior = float(header.get("prior", 0))  # version 2 has none
    calibration = part(Calibration, "calibration", memory=float(header["memory"]), prior=prior)
    roster = part(Roster, "roster", scaler=part(Scaler, "scaler"), calibration=calibration)
    baseline = part(Baseline, "baseline", **header["baseline"])
    return _checked(State(pipeline, recent, roster, baseline, *_records(header)))


def unpack_v1(header: dict[str, Any], arrays: Arrays, recent: Panel, backend: str) -> State:
    """The state that a version-1 file's whole header and arrays describe."""
    networks = _networks(header["members"], arrays, "members", backend)
    for index, network in enumerate(networks):
        weights = _under(arrays, f"members.{index}.")
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    pipeline, count, targets = plain_pipeline(networks), len(recent.channels), arrays["targets"]
    if len(header["levels"]) != len(LEVELS):
        raise ValueError("its bands are at other levels than carnet writes")
    widths = np.where(arrays["calibration.counts"] > 0, arrays["calibration.widths"], np.nan)
    pipeline.members[0].widths[..., targets] = torch.from_numpy(widths).float()

    mean, deviation, floor = (arrays[f"scaler.{name}"] for name in ("mean", "deviation", "floor"))
    limit = np.where(deviation > 0, WILD * (np.abs(mean) + 30 * deviation), np.inf)
    unit = np.where(deviation > 0, deviation, 1)
    scaler = Scaler(mean, deviation, unit, floor, limit, deviation == 0, arrays["markers"])
    horizon, ends = pipeline.layout.horizon, recent.ends
    memory = max((ends[0] - header["held_out"]) / horizon, 10)
    calibration = Calibration.empty(len(pipeline.knots), count, float(memory))
    # The file keeps no errors, so a recalibration scores all rows that were not trained on.
    unseen = np.full(count, header["held_out"])
    roster = Roster(
        scaler, np.arange(count), np.isin(np.arange(count), targets), unseen, unseen, calibration
    )

    carried = np.where(arrays["recent.observed"][0], np.nan, arrays["recent.filled"][0])
    if not np.isnan(carried).all():  # the last value before a gap at the start of the rows
        before = Ragged.of(carried[:, None], recent.first - 1, np.ones(count, np.int64))
        recent = replace(recent, values=before.overlaid(recent.values, np.arange(count)))
    period = header["validation"]["naive_period"]
    name = "the last value" if period == 1 else f"the value {period:,} steps before"
    baseline = Baseline(name, period, 1, np.full((len(LEVELS), horizon), np.nan, np.float32))
    scores = header["validation"]
    scores = scores | {"naive_name": name, "loss": scores["mae"], "naive_loss": scores["naive_mae"]}
    return _checked(
        State(pipeline, recent, roster, baseline, *_records(header | {"validation": scores}))
    )


def _under(arrays: Arrays, prefix: str) -> Arrays:
    return {
        name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)
    }


def _records(header: dict[str, Any]) -> tuple[Comparison, list[Candidate]]:
    def epoch(record: dict[str, Any]) -> Epoch:
        return (CheckedEpoch if "val_loss" in record else Epoch)(**record)

    scores: dict[str, Any] = {
        k: math.nan if v is None else v for k, v in header["validation"].items()
    }
    return Comparison(**scores), [
        Candidate(**each | {"history": [*map(epoch, each["history"])]})
        for each in header["candidates"]
    ]


def _networks(
    configs: list[dict[str, Any]], arrays: Arrays, prefix: str, backend: str
) -> list[CARNet]:
    if not configs:
        raise ValueError("it holds no network")
    checked = [_config(each, _under(arrays, f"{prefix}.{i}.")) for i, each in enumerate(configs)]
    if len({(each.channels, each.horizon, each.cycle) for each in checked}) > 1:
        raise ValueError("its networks differ in their series, horizon or cycle")
    return [seeded(partial(CARNet, each, backend), 0) for each in checked]


def _config(claimed: dict[str, Any], weights: Arrays) -> CARNetConfig:
    """A network's sizes, if its `weights` bear them out. Nothing large is built before that."""
    config = CARNetConfig(**claimed)
    layers = len({name.split(".")[1] for name in weights if name.startswith("layers.")})
    if config.layers != layers:
        raise ValueError(f"it claims {config.layers:,} layers and holds {layers:,}")
    with torch.device("meta"):
        expected = CARNet(config, "reference").state_dict()
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise ValueError(f"its weights {name} are missing or not of the size that it claims")
    return config


def _member(
    claimed: dict[str, Any], pipeline: Pipeline, arrays: Arrays, prefix: str, backend: str
) -> nn.Module:
    sizes = Sizes.of(pipeline.examiner, pipeline.known.width, pipeline.past.width)
    sizes = replace(sizes, hidden=len(arrays[f"{prefix}.inner.bias"]))
    if asdict(sizes) != claimed["sizes"]:
        raise ValueError("its members do not fit its seasons and inputs")
    if claimed["kind"] == Seasonal.kind:
        return seeded(lambda: Seasonal(sizes), 0)
    if claimed["kind"] != Networked.kind:
        raise ValueError(f"it has a member of the unknown kind {claimed['kind']!r}")
    config = _config(claimed["networks"][0], _under(arrays, f"{prefix}.trunk."))
    return seeded(lambda: Networked(sizes, config, pipeline.layout, backend), 0)


def _layout(claimed: dict[str, Any], arrays: Arrays) -> Layout:
    kinds = {"near": Season, "distant": Season, "waves": Wave, "leads": Lead}
    parts: dict[str, Any] = {
        name: tuple(kind(*each) for each in claimed[name]) for name, kind in kinds.items()
    }
    layout = Layout(**claimed | parts)
    sound = arrays["baseline.widths"].shape == (len(LEVELS), layout.horizon)
    sound &= 0 < layout.window <= max(2 * layout.lookback, 4) and layout.window < 2**20
    sound &= all(
        each.steps * each.repeats == layout.window and each.steps <= 400 for each in layout.near
    )
    if not sound or any(not 0 < each.repeats <= 3 for each in layout.distant):
        raise ValueError("its horizon, window and seasons do not fit together")
    return layout


def _checked(state: State) -> State:
    roster, count, pipeline = state.roster, len(state.recent.channels), state.pipeline
    arrays = [*vars(roster.scaler).values(), roster.calibration.own, roster.calibration.horizons]
    sound = all(
        len(each) == count for each in (*arrays, *(getattr(roster, n) for n in _PER_SERIES))
    )
    sound &= roster.calibration.pooled.shape == (len(pipeline.knots) // 2, len(GRID))
    if not GRID[0] <= roster.calibration.prior <= GRID[-1]:
        raise ValueError("the prior stretch of its bands is out of range")
    if pipeline.plain:
        sound &= (
            roster.columns.min() >= 0
            and roster.columns.max() < pipeline.members[0].configs[0].channels
        )
    if not sound or not roster.targeted.any():
        raise ValueError("its arrays are not of the size of its series")
    return state
