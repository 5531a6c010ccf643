"""Damage model files at random. Each must end in a forecast or a CarnetError.

For a long run: python -m tests.forecasting.fuzzing SECONDS MODEL...
"""

import json
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from carnet import CarnetError, Forecaster
from carnet.forecasting.modelfile import checksum
from carnet.training.tensorfile import read_metadata

VALUES = [None, True, 0, 1, 2, -1, 10**6, 10**8, 2**63, 0.5, float("nan"), "", "x", [], [1], {}]


def opened(path):
    return json.loads(read_metadata(path)["carnet"]), load_file(path)


def sealed(path, header, arrays):
    """Write a file whose checksum is right, whatever it holds."""
    with suppress(KeyError):
        header["checksum"] = checksum(header, arrays)
    save_file(arrays, path, {"carnet": json.dumps(header)})


def change_json(tree, draw):
    while True:
        key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key]) or draw.random() < 0.1:
            break
        tree = tree[key]
    if draw.random() < 0.1:
        del tree[key]
        return f"no {key}"
    tree[key] = draw.choice(VALUES)
    return f"{key} = {tree[key]!r}"


def change_array(array, draw):
    array = array.copy()
    if array.size and draw.random() < 0.5:
        with np.errstate(all="ignore"):
            value = np.array(draw.choice([0, -1, 10**8, 2**62, np.nan, np.inf])).astype(array.dtype)
        array.flat[draw.randrange(array.size)] = value
        return array
    rows = np.atleast_1d(array)
    others = [rows[:0], rows[1:], rows[..., 1:], rows[None], rows.ravel(), rows.astype("f2")]
    return draw.choice([*others, rows.astype("i8"), np.concatenate([rows, rows])]).copy()


def damage(source, path, draw):
    """Write a changed copy of `source` to `path`, and say what changed."""
    header, arrays = opened(source)
    kind = draw.choice(["bytes", "header", "header", "header", "names", "array", "array"])
    if kind == "bytes":
        content = bytearray(source.read_bytes())
        content[draw.randrange(min(len(content), 8000))] ^= 1 << draw.randrange(8)
        path.write_bytes(content)
        return "a flipped bit"
    if kind == "header":
        change = change_json(header, draw)
    elif kind == "names":
        name = draw.choice([name for name in sorted(arrays) if name.endswith("names")])
        change = f"{name}: {change_json(names := json.loads(arrays[name].tobytes()), draw)}"
        arrays[name] = np.frombuffer(json.dumps(names).encode(), np.uint8)
    else:
        weights = draw.random() < 0.2
        change = draw.choice([name for name in sorted(arrays) if ("members" in name) == weights])
        arrays[change] = change_array(arrays[change], draw)
    sealed(path, header, arrays)
    return change


def outcome(source, path, seed):
    """What became of one damaged copy of `source`. Any other ending raises."""
    with warnings.catch_warnings(action="ignore"):
        change = damage(source, path, random.Random(seed))
        try:
            model = Forecaster.load(path, "cpu")
            model.summary()
            model.predict(level=80)
        except CarnetError:
            return "refused"
        except Exception as error:
            error.add_note(f"{source.name}, seed {seed}: {change}")
            raise
    if change == "a flipped bit" and opened(source)[0]["version"] > 1:
        return "a flipped bit went unnoticed"
    return "forecast"


if __name__ == "__main__":
    seconds, sources, counts = float(sys.argv[1]), [*map(Path, sys.argv[2:])], Counter()
    signal.signal(signal.SIGPROF, lambda *_: 1 / 0)  # ends a case that would take for ever
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder:
        while (began := time.process_time()) < seconds:
            seed = counts.total()
            signal.setitimer(signal.ITIMER_PROF, 5)
            try:
                counts[outcome(sources[seed % len(sources)], Path(folder, "model"), seed)] += 1
            except Exception as error:
                counts["FAILED"] += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(
                    *error.__notes__, repr(error)[:150], f"{place.name}:{place.lineno}", flush=True
                )
            if (took := time.process_time() - began) > 2:
                print(f"seed {seed} took {took:.1f} s", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(counts), f"in {time.process_time():.0f} CPU seconds")
