"""`python -m bench.speed.tiles [KIND...]` prints the best entries for TABLE in kernels/tiles.py.

Each candidate replaces one entry, and is judged by the whole bf16 training step on two shapes of
that entry's class. A candidate that needs more shared memory than every card has is left out.
"""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import torch

from bench.speed.ahead import in_parallel
from bench.speed.contenders import Fused, Work
from bench.speed.counts import rehearsed
from bench.speed.shapes import SHAPES, Shape
from bench.speed.timing import interleaved, prepared, release
from carnet.kernels.tiles import TABLE, Tile

SHARED = 101_376  # bytes, on Ada and consumer Blackwell cards
MARGIN = 0.99  # a candidate must gain more than noise to unseat an entry
JUDGES = (("ETTh1", "Weather"), ("ECL", "Solar"), ("Traffic", "Wide8k"))

# For each kind and class of rows, as (BM, BN, BK, warps, stages).
CANDIDATES: dict[str, tuple[list[tuple[int, ...]], ...]] = {
    "product": (
        [(16, 32, 256, 4, 2), (16, 64, 128, 4, 3), (32, 32, 128, 4, 3), (32, 64, 128, 4, 3)],
        [(64, 128, 64, 4, 3), (64, 64, 128, 4, 3), (128, 64, 64, 4, 3), (128, 128, 64, 8, 3)],
        [(128, 128, 64, 4, 3), (128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 128, 32, 8, 4)],
    ),
    "gathering": (
        [(16, 64, 32, 4, 3), (32, 64, 32, 4, 3), (16, 32, 128, 4, 2)],
        [(64, 64, 32, 4, 3), (32, 128, 32, 4, 3), (64, 256, 32, 8, 3)],
        [(64, 128, 32, 4, 3), (64, 256, 32, 8, 3), (128, 256, 32, 8, 2)],
    ),
    "whole_rows": (  # the first class has no such kernel, and a narrow BN keeps LayerNorm apart
        [],
        [(32, 256, 64, 4, 3), (64, 128, 64, 4, 3), (32, 512, 32, 4, 3)],
        [(128, 256, 32, 16, 4), (64, 256, 32, 4, 4), (64, 512, 32, 8, 3)],
    ),
    "weight_gradient": (
        [(128, 128, 64, 4, 3), (64, 128, 64, 4, 3), (32, 64, 64, 4, 3)],
        [(128, 128, 64, 8, 3), (64, 128, 64, 4, 4), (128, 256, 32, 8, 4)],
        [(128, 128, 64, 8, 3), (128, 128, 32, 4, 4), (128, 256, 32, 8, 4)],
    ),
}


def _entered(kind: str, index: int, tile: Tile) -> AbstractContextManager:
    return patch.dict(TABLE, {kind: (*TABLE[kind][:index], tile, *TABLE[kind][index + 1 :])})


def shared_bytes(kind: str, index: int, tile: Tile, shape: Shape) -> int:
    """Compile the step's kernels for the current card, and return the most shared memory."""
    sizes = []

    def start(kernel: Any, grid: tuple, args: tuple, options: dict[str, Any]) -> None:
        sizes.append(kernel.warmup(*args, grid=grid, **options).metadata.shared)

    with _entered(kind, index, tile), rehearsed(shape, "step", start, lambda *_: None) as work:
        work()
    return max(sizes)


def costs(
    kind: str, index: int, tiles: list[Tile], shapes: list[Shape], device: torch.device
) -> dict[Tile, float]:
    """The step's time with each of `tiles`, as a share of that with the first."""

    def stepping(tile: Tile, shape: Shape) -> Work:
        step = Fused("fused", shape, shape.series(device)).step()

        def work() -> None:
            with _entered(kind, index, tile):
                step()

        return work

    times = [interleaved({t: stepping(t, shape) for t in tiles}, device) for shape in shapes]
    return {tile: geometric_mean(each[tile] / each[tiles[0]] for each in times) for tile in tiles}


def _best(kind: str, device: torch.device) -> Iterator[Tile]:
    judges = [[SHAPES[name] for name in names] for names in JUDGES]
    fields = [
        list(dict.fromkeys([entry, *map(Tile._make, others)]))
        for entry, others in zip(TABLE[kind], CANDIDATES[kind], strict=True)
    ]
    jobs = [
        (kind, i, tile, s) for i, tiles in enumerate(fields) for tile in tiles for s in judges[i]
    ]
    for (_, index, tile, _), future in zip(jobs, in_parallel(shared_bytes, jobs), strict=True):
        need = future.exception() or future.result()
        if tile in fields[index][1:] and not (isinstance(need, int) and need <= SHARED):
            print(f"{kind} {index} {tuple(tile)} is left out: {need}")
            fields[index].remove(tile)
    for index, tiles in enumerate(fields):
        release()
        shares = costs(kind, index, tiles, judges[index], device)
        for tile, share in shares.items():
            print(f"{kind} {index} {tuple(tile)} {share:.3f}", flush=True)
        best = min(tiles, key=shares.__getitem__)
        yield best if shares[best] < MARGIN else tiles[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.speed.tiles", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(CANDIDATES))
    kinds, device = parser.parse_args().kinds or list(CANDIDATES), prepared()
    if device.type != "cuda" or not set(kinds) <= set(CANDIDATES):
        parser.error(f"this needs a GPU, and kinds among {', '.join(CANDIDATES)}")
    for kind in kinds:
        entries = ", ".join(f"Tile{tuple(tile)}" for tile in _best(kind, device))
        print(f'    "{kind}": ({entries}),', flush=True)


if __name__ == "__main__":
    main()
