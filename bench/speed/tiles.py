"""`python -m bench.speed.tiles [KIND...]` prints better entries for TABLE in kernels/tiles.py.

Each entry meets its neighbours, and all are judged by the whole bf16 training step on the shapes
that use the entry. Enter the winners and run it again to go a step further.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import torch

from bench.speed.ahead import in_parallel
from bench.speed.contenders import Fused, Work
from bench.speed.counts import rehearsed
from bench.speed.results import FOLDER, Result, Results
from bench.speed.shapes import SHAPES, Shape
from bench.speed.timing import interleaved, prepared, release
from carnet.kernels.checking import offline
from carnet.kernels.checking.hazard import overwritten_operands
from carnet.kernels.tiles import TABLE, Tile

SMALL_ARCH, SHARED = 89, 101_376  # Ada cards have the least shared memory, in bytes
MARGIN = 0.99  # a neighbour must gain more than noise to unseat an entry
JUDGES = ("ETTh1", "Weather", "ECL", "Solar", "PEMS03", "Traffic", "Wide8k")


def neighbours(tile: Tile) -> list[Tile]:
    """`tile` with a stage more or less, or a size doubled or halved."""
    found = [tile._replace(num_stages=tile.num_stages + change) for change in (-1, 1)]
    for names in (["BM"], ["BN"], ["BK"], ["num_warps"], ["BM", "num_warps"], ["BN", "num_warps"]):
        found += [
            tile._replace(**{name: int(factor * getattr(tile, name)) for name in names})
            for factor in (0.5, 2)
        ]
    return [
        each
        for each in found
        if min(each.BM, each.BN, each.BK) >= 16
        and each.num_stages > 0
        and 4 <= each.num_warps <= 8
        and 128 * 32 * each.num_warps >= each.BM * each.BN  # or its sums alone would spill
    ]


def _written(tile: Tile) -> str:
    return f"Tile{tuple(tile)}"


def _entered(kind: str, index: int, tile: Tile) -> AbstractContextManager:
    return patch.dict(TABLE, {kind: (*TABLE[kind][:index], tile, *TABLE[kind][index + 1 :])})


def _classes_used(kind: str, shape: Shape) -> set[int]:
    """Which entries of `kind` a training step looks up."""
    used = set()

    class Watched(tuple):
        def __getitem__(self, index: Any) -> Any:
            used.add(index)
            return super().__getitem__(index)

    unrun = [lambda *_: None] * 2
    with patch.dict(TABLE, {kind: Watched(TABLE[kind])}), rehearsed(shape, "step", *unrun) as work:
        work()
    return used


def objection(kind: str, index: int, tile: Tile, shapes: Sequence[Shape], arch: int) -> str:
    """Compile the kernels that `tile` changes, and say why it cannot be the entry, or ""."""
    offline.target(arch)
    known: set[Any] = set()

    def vet(*launch: Any) -> None:
        if (compiled := offline.build(*launch)) in known:
            return
        known.add(compiled)
        if compiled.metadata.shared > SHARED:  # a small card's kernel may hold one stage fewer
            offline.target(SMALL_ARCH)
            if (shared := offline.build(*launch).metadata.shared) > SHARED:
                raise ValueError(f"{compiled.name} takes {shared:,} bytes of shared memory")
            offline.target(arch)
        if spilled := offline.resources(compiled).spilled:
            raise ValueError(f"{compiled.name} spills {spilled} bytes")
        if overwritten_operands(offline.machine_code(compiled)):
            raise ValueError(f"{compiled.name} overwrites the operand of a running wgmma")

    def rehearse(start: Any) -> int:
        for shape in shapes:
            with rehearsed(shape, "step", start, lambda *_: None) as work:
                work()
        return len(known)

    before = rehearse(lambda *launch: known.add(offline.build(*launch)))
    try:
        with _entered(kind, index, tile):
            return "" if rehearse(vet) > before else "it changes no kernel"
    except Exception as error:  # the compiler's too, which do not all pickle
        return str(error).strip().splitlines()[-1]


def costs(
    kind: str, index: int, tiles: list[Tile], shapes: Sequence[Shape], device: torch.device
) -> dict[Tile, float]:
    """The step's time with each of `tiles`, as a share of that with the first."""

    def stepping(tile: Tile, shape: Shape) -> Work:
        step = Fused("fused", shape, shape.series(device)).step()

        def work() -> None:
            with _entered(kind, index, tile):
                step()

        return work

    times = []
    for shape in shapes:
        release()
        times.append(interleaved({tile: stepping(tile, shape) for tile in tiles}, device))
    return {tile: geometric_mean(each[tile] / each[tiles[0]] for each in times) for tile in tiles}


def sweep(
    kind: str, shapes: Sequence[Shape], device: torch.device, results: Results
) -> Iterator[Tile]:
    """The best tile of `kind` for each class. One that none of `shapes` is in keeps its entry."""
    entries = TABLE[kind]
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    used = [_classes_used(kind, shape) for shape in shapes]
    judges = [
        [shape for shape, classes in zip(shapes, used, strict=True) if index in classes]
        for index in range(len(entries))
    ]
    jobs = [
        (kind, index, tile, judges[index], 10 * major + minor)
        for index, entry in enumerate(entries)
        for tile in neighbours(entry)
        if judges[index]
    ]
    fields = [[entry] for entry in entries]
    for (_, index, tile, *_), future in zip(jobs, in_parallel(objection, jobs), strict=True):
        if reason := future.result():
            print(f"{kind} {index} {_written(tile)} is left out: {reason}")
        else:
            fields[index].append(tile)
    for index, tiles in enumerate(fields):
        shares = costs(kind, index, tiles, judges[index], device) if tiles[1:] else {}
        for tile, share in shares.items():
            result = Result(_written(tile), "time against the entry's", share)
            results.add("tiles", f"{kind} {index}", result)
        winners = [tile for tile, share in shares.items() if share < MARGIN]
        yield min(winners, key=shares.__getitem__, default=tiles[0])


def main(argv: Sequence[str] | None = None) -> None:
    kinds = [kind for kind in TABLE if kind != "fp32"]
    parser = argparse.ArgumentParser("python -m bench.speed.tiles", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(kinds))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=JUDGES)
    parser.add_argument("--device", default="cuda", help="cpu only rehearses: it times the twins")
    parser.add_argument("--out", type=Path, default=FOLDER, help="the folder of speed.csv")
    options = parser.parse_args(argv)
    if unknown := set(options.kinds) - set(kinds):
        parser.error(f"there is no kind {unknown.pop()!r}; choose among {', '.join(kinds)}")
    device, shapes = prepared(options.device), [SHAPES[name] for name in options.shapes]
    results = Results(options.out / "speed.csv", device)
    for kind in options.kinds or kinds:
        entries = ", ".join(map(_written, sweep(kind, shapes, device, results)))
        print(f'    "{kind}": ({entries}),', flush=True)


if __name__ == "__main__":
    main()
