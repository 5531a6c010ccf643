"""`python -m bench.speed inspect`: the bf16 training step as an H100 would get it, with no card."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bench.speed.machine import Compiled, extension_stacks
from bench.speed.ordering import Ordering
from bench.speed.results import aligned
from bench.speed.shapes import Shape
from bench.speed.trace import Entry, Launch, PartialSum, traced

COLUMNS = ("kernel", "n", "stream", "grid", *Compiled._fields)
LEGEND = """\
n: launches a step. spilled, shared: bytes of a thread's stack, and of a block's shared memory.
Loads and stores are those of global memory, as bits:instructions in one thread's code."""


def _listed(launch: Launch) -> dict[str, Any]:
    triton = {"grid": launch.grid, **launch.compiled._asdict()} if launch.compiled else {}
    return {"kernel": launch.kernel, "stream": launch.stream, **triton}


def summary(log: Sequence[Entry]) -> dict[str, Any]:
    """The figures that stand in for a step's time, and each of its launches in order."""
    ordering = Ordering(log)
    launches = ordering.launches
    moved = sum(entry.bytes for entry in log if isinstance(entry, PartialSum))
    return {
        "launches": len(launches),
        "chain": ordering.chain(),
        "partial_sums_mb": round(moved / 1e6, 1),
        "spilling": sum(each.compiled.spilled > 0 for each in launches if each.compiled),
        "races": ordering.races(),
        "kernels": [_listed(launch) for launch in launches],
    }


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{bits}:{count}" for bits, count in value.items())
    return "×".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _table(kernels: list[dict[str, Any]]) -> str:
    alike = Counter(tuple((key, _cell(value)) for key, value in each.items()) for each in kernels)
    rows = [dict(cells, n=str(count)) for cells, count in alike.items()]
    return aligned([COLUMNS, *([row.get(key, "") for key in COLUMNS] for row in rows)])


def inspect(shapes: Sequence[Shape], as_json: bool) -> bool:
    """Print each shape's summary, and return whether no step has a race between streams."""
    summaries = {}
    for shape in shapes:
        summaries[shape.name] = found = summary(traced(shape))
        if not as_json:
            print(_table(found["kernels"]), *found["races"], sep="\n")
            print(
                f"{shape.name}: {found['launches']} launches, a chain of {found['chain']}, "
                f"{found['partial_sums_mb']} MB of partial sums, {found['spilling']} launches "
                f"that spill, {len(found['races'])} races between streams.\n",
                flush=True,
            )
    if as_json:
        print(json.dumps(summaries))
    else:
        stacks = extension_stacks()
        print(f"{sum(map(bool, stacks))} of the extension's {len(stacks)} sm_90 kernels spill.")
        print(LEGEND)
    return not any(found["races"] for found in summaries.values())
