"""The model file: one safetensors file with versioned JSON metadata. See docs/model-file.md."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from carnet import data
from carnet.errors import CarnetError
from carnet.forecasting import packing, predicting
from carnet.forecasting.presentation.reporting import describe
from carnet.forecasting.settings import NAMING, Settings
from carnet.forecasting.state import State
from carnet.training import tensorfile
from carnet.training.devices import pick_device
from carnet.training.parallel import Parallel

VERSION = 3
LONGEST_CYCLE = 50_000_000  # a cycle is never longer than the series that it was fitted on
_KEY = "carnet"
_READERS_CHOICE = ("device", "backend", "parallel")

Arrays = dict[str, np.ndarray]


def save(path: Path, settings: Settings, state: State) -> None:
    """Write the file whole or not at all."""
    stored = {k: v for k, v in settings.as_dict().items() if k not in _READERS_CHOICE}
    stored["horizon"] = state.layout.horizon
    if not isinstance(settings.timezone, str | None):  # the clock has a sure name for the zone
        stored["timezone"] = state.recent.clock and state.recent.clock.timezone
    # Names may be too many for the header.
    names = json.dumps({name: stored.pop(name) for name in NAMING}, default=_plain)
    header: dict[str, Any] = {"version": VERSION, "settings": stored}
    arrays = {"settings.names": np.frombuffer(names.encode(), np.uint8)}
    parts = {"model": packing.pack(state), "recent": data.pack(state.recent)}
    for part, (fields, own) in parts.items():
        header[part] = fields
        arrays |= {f"{part}.{name}": array for name, array in own.items()}
    header = json.loads(json.dumps(header, default=_plain))
    header["checksum"] = checksum(header, arrays)
    tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    tensorfile.write(path, tensors, {_KEY: json.dumps(header)})


def load(path: Path, backend: Any = "auto") -> tuple[Settings, State]:
    """Read a file that this or an earlier carnet wrote into the host's memory."""
    damaged = f"{path} is truncated, damaged or not a carnet model"
    mend = "Copy it again, or make a new one with `carnet fit`."
    try:
        text = tensorfile.read_metadata(path).get(_KEY)
        header = json.loads(text or "{}")
        readable = text and header["version"] <= VERSION
        tensors = tensorfile.read_tensors(path) if readable else {}
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        # Two spellings of a number may parse alike, so the text must be the one that `save` gives.
        respelt = readable and header["version"] > 1 and json.dumps(header) != text
        if respelt or (readable and header["checksum"] != checksum(header, arrays)):
            raise ValueError("The contents are not those that were saved.")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CarnetError(f"{damaged}. {mend}") from error
    if not text:
        raise CarnetError(f"{path} is not a carnet model. Make one with `carnet fit`.")
    if not readable:
        raise CarnetError(
            f"{path} is a version {header['version']} model, newer than the version {VERSION} that "
            "this carnet reads. Upgrade carnet."
        )
    try:
        read = _read_version_1 if header["version"] == 1 else _read
        settings, state = read(header, arrays, backend)
        settings.check()
        if (cycle := max(state.layout.cycle, settings.cycle or 1)) > LONGEST_CYCLE:
            raise ValueError(f"it claims a cycle of {cycle:,} steps")
        _rehearse(state)
    except Exception as error:  # whatever a header holds must end in a message
        cause = f": {str(error).rstrip('.')}" if isinstance(error, ValueError) else ""
        raise CarnetError(f"{damaged}{cause}. {mend}") from error
    return settings, state


def install(settings: Settings, state: State) -> State:
    """A loaded `state` on the device of `settings`, or ready to be split among the ranks."""
    device, channels = pick_device(settings.device), len(state.recent.channels)
    parallel = Parallel.choose(settings.parallel, channels, None, settings.backend, device)
    return state.to(device, parallel)


def checksum(header: dict[str, Any], arrays: Arrays) -> int:
    """The CRC-32 of all that a file holds, or in version 1 of its tensors' bytes alone."""
    total = 0
    if header["version"] != 1:
        fields = {name: value for name, value in header.items() if name != "checksum"}
        shapes = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
        total = zlib.crc32(json.dumps([fields, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, total)
    return total


def _read(header: dict[str, Any], arrays: Arrays, backend: str) -> tuple[Settings, State]:
    def under(prefix: str) -> Arrays:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    names = json.loads(arrays["settings.names"].tobytes())
    for name, value in names.items():
        names[name] = [*map(_label, value)] if isinstance(value, list) else value
    recent = data.unpack(header["recent"], under("recent."))
    state = packing.unpack(header["model"], under("model."), recent, backend)
    return Settings(**header["settings"], **names), state


def _read_version_1(header: dict[str, Any], arrays: Arrays, backend: str) -> tuple[Settings, State]:
    settings, recent = Settings(**header["settings"]), data.unpack_v1(header, arrays)
    if header["has_targets"]:
        settings.targets = [recent.channels[each] for each in arrays["targets"]]
    return settings, packing.unpack_v1(header, arrays, recent, backend)


def _rehearse(state: State) -> None:
    """Forecast one series, which shows whether the parts of a file fit together."""
    describe(state)
    panel = state.recent.select([np.argmax(state.roster.targeted)])
    with suppress(CarnetError):  # the future of known columns may come only with `predict`
        panel = data.with_future(panel, state.layout.horizon)
    with suppress(CarnetError, ImportError):  # `predict` says these itself
        result = predicting.forecast(state, panel, [0.1])
        data.forecast_frame(result.panel, result.mean, quantiles=result.quantiles)


def _label(value: Any) -> Any:
    """JSON turns a tuple into a list."""
    return tuple(map(_label, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, any collection as a list, and all else by its name."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return list(value) if isinstance(value, Iterable) else str(value)
