"""The model file: one safetensors file with versioned JSON metadata. See docs/model-file.md."""

import json
import math
import zlib
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise

from carnet.data import Clock, Form, Panel
from carnet.errors import CarnetError
from carnet.forecasting.intervals import Calibration, Sampling
from carnet.forecasting.naive import Comparison
from carnet.forecasting.scaling import Scaler
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import Model, State
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet
from carnet.training.atomic import replacing
from carnet.training.devices import pick_device
from carnet.training.parallel import Parallel
from carnet.training.recipes import Candidate
from carnet.training.trainer import Epoch, seeded

VERSION = 1
_KEY = "carnet"
# Where a model runs is its reader's choice. Targets are a tensor, since there may be very many.
_NOT_IN_HEADER = ("device", "backend", "parallel", "targets")


def save(path: Path, settings: Settings, state: State) -> None:
    """Write the file whole or not at all."""
    model, recent = state.model, state.recent
    form, labels = _split_form(recent.form)
    names = json.dumps({"channels": recent.channels, "labels": labels}, default=_plain)
    arrays = {
        "names": np.frombuffer(names.encode(), np.uint8),
        "targets": model.targets,
        "markers": model.markers,
        **{f"scaler.{name}": array for name, array in vars(model.scaler).items()},
        "recent.filled": state.filled,
        "recent.observed": ~np.isnan(recent.values),
        "calibration.widths": state.calibration.widths,
        "calibration.counts": state.calibration.counts,
    }
    tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    for index, member in enumerate(model.members):
        for name, weight in member.state_dict().items():
            tensors[f"members.{index}.{name}"] = weight.to("cpu", copy=True).contiguous()
    header = {
        "version": VERSION,
        "checksum": _checksum(tensors),
        "settings": {k: v for k, v in settings.as_dict().items() if k not in _NOT_IN_HEADER},
        "has_targets": settings.targets is not None,
        "members": [asdict(member.config) for member in model.members],
        "clock": recent.clock and recent.clock.to_dict(),
        "form": form,
        "missing": recent.missing,
        "first": recent.first,
        "held_out": state.held_out,
        "sampling": asdict(state.sampling),
        "levels": state.calibration.levels,
        "validation": {k: None if math.isnan(v) else v for k, v in vars(state.validation).items()},
        "candidates": [asdict(candidate) for candidate in state.candidates],
    }
    with replacing(path) as temporary:
        temporary.write_bytes(serialise(tensors, {_KEY: json.dumps(header, default=_plain)}))


def load(path: Path, backend: Any = "auto") -> tuple[Settings, State]:
    """Read a file that `save` wrote into the host's memory."""
    path.open("rb").close()  # a missing or forbidden file gets the system's own error
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise CarnetError(f"{path} is not a carnet model. Make one with `carnet fit`.")
            header = json.loads(metadata[_KEY])
            if header["version"] > VERSION:
                raise CarnetError(
                    f"{path} is a version {header['version']} model, newer than the version "
                    f"{VERSION} that this carnet reads. Upgrade carnet."
                )
            # Copied, so that the model outlives any change to the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != _checksum(tensors) or not header["members"]:
            raise ValueError("The tensors are not those that were saved.")
        state = _read_state(header, tensors, backend)
        settings = Settings(**header["settings"], backend=backend)
        if header["has_targets"]:
            settings.targets = [state.recent.channels[each] for each in state.model.targets]
    except CarnetError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CarnetError(
            f"{path} is truncated, damaged or not a carnet model. Copy it again, or make a new one "
            "with `carnet fit`."
        ) from error
    return settings, state


def install(settings: Settings, state: State) -> State:
    """A loaded `state` on the device of `settings`, or ready to be split among the ranks."""
    Settings(1, parallel=settings.parallel).check()
    device, channels = pick_device(settings.device), len(state.recent.channels)
    parallel = Parallel.choose(settings.parallel, channels, None, settings.backend, device)
    if not parallel.by_channel:
        for member in state.model.members:
            member.to(device)
    return replace(state, model=replace(state.model, parallel=parallel))


def _checksum(tensors: dict[str, torch.Tensor]) -> int:
    """The CRC-32 of the tensors' bytes, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().data, checksum)
    return checksum


def _read_state(header: dict[str, Any], tensors: dict[str, torch.Tensor], backend: str) -> State:
    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    def array(name: str) -> np.ndarray:
        return tensors[name].numpy()

    def read_member(index: int) -> CARNet:
        member = seeded(lambda: CARNet(CARNetConfig(**header["members"][index]), backend), 0)
        member.load_state_dict(under(f"members.{index}."))
        return member.eval()

    names = json.loads(array("names").tobytes())
    filled = array("recent.filled")
    scores: dict[str, Any] = {
        k: math.nan if v is None else v for k, v in header["validation"].items()
    }
    return State(
        model=Model(
            members=[read_member(index) for index in range(len(header["members"]))],
            scaler=Scaler(*(array(f"scaler.{field.name}") for field in fields(Scaler))),
            markers=array("markers"),
            targets=array("targets"),
        ),
        recent=Panel(
            values=np.where(array("recent.observed"), filled, np.nan),
            channels=tuple(names["channels"]),
            clock=header["clock"] and Clock.from_dict(header["clock"]),
            first=header["first"],
            form=_join_form(header["form"], names["labels"]),
            missing=tuple(header["missing"]),
        ),
        filled=filled,
        held_out=header["held_out"],
        sampling=Sampling(**header["sampling"]),
        calibration=Calibration(
            array("calibration.widths"), array("calibration.counts"), tuple(header["levels"])
        ),
        validation=Comparison(**scores),
        candidates=[
            Candidate(**{**each, "history": [Epoch(**epoch) for epoch in each["history"]]})
            for each in header["candidates"]
        ],
    )


def _split_form(form: Form) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """`form` as JSON values, apart from its labels, which may be too many for the header.

    Labels that JSON cannot hold, such as dates, give way to the channels' names.
    """
    rest, labels = {**vars(form), "labels": None}, form.labels
    if isinstance(form.time_dtype, pd.DatetimeTZDtype):  # the clock has the zone, under a sure name
        rest["time_dtype"] = pd.DatetimeTZDtype(form.time_dtype.unit, "UTC")
    if labels is None or not all(isinstance(each, str | int | float | tuple) for each in labels):
        return rest, None
    return rest, {"data": labels.tolist(), "dtype": labels.dtype, "names": list(labels.names)}


def _join_form(rest: dict[str, Any], labels: dict[str, Any] | None) -> Form:
    form = Form(**{**rest, "time_name": _label(rest["time_name"])})
    if form.time_dtype is not None:
        form = replace(form, time_dtype=pd.api.types.pandas_dtype(form.time_dtype))
    if labels is None:
        return form
    data = [_label(each) for each in labels["data"]]
    index = pd.Index(data, dtype=labels["dtype"], tupleize_cols=len(labels["names"]) > 1)
    return replace(form, labels=index.set_names(labels["names"]))


def _label(value: Any) -> Any:
    """JSON turns a tuple into a list."""
    return tuple(map(_label, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and dtypes and zones by name."""
    return value.item() if isinstance(value, np.generic) else str(value)
