"""Tile sizes: one table, looked up by the kind of kernel and the number of rows.

Nothing is tuned at run time. Every entry fits the 99 KiB of shared memory that Ada and consumer
Blackwell cards allow; tests/parity/compiled.py holds the table to that.
"""

from typing import NamedTuple

import torch

from carnet.kernels.language import power_of_two


class Tile(NamedTuple):
    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int


# The most rows of each class. Shapes within one class share their compiled kernels.
CLASSES = (1024, 8192, 2**30)

TABLE = {
    "product": (Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 8, 3)),
    # An operand gathered element by element is staged in fp32, and T = 96 is three steps of 32.
    "gathering": (Tile(16, 32, 32, 4, 3), Tile(64, 128, 32, 4, 3), Tile(64, 128, 32, 4, 3)),
    # Two products in a row. BK is also the width of the tile between them.
    "chained": (Tile(16, 64, 128, 4, 2), Tile(64, 128, 64, 4, 2), Tile(64, 128, 64, 4, 3)),
    # A sum of products, or an epilogue that holds a second tile, leaves room for less.
    "backward": (Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 3)),
    "whole_rows": (Tile(16, 256, 64, 4, 3), Tile(64, 256, 64, 8, 3), Tile(64, 256, 64, 8, 3)),
    "weight_gradient": (Tile(64, 64, 64, 4, 3), Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3)),
    # True fp32 runs without tensor cores, whatever the kind.
    "fp32": (Tile(16, 32, 32, 4, 2), Tile(64, 64, 16, 4, 3), Tile(64, 64, 16, 4, 3)),
}

# Elements that one program holds at a time in the kernels without a product.
ELEMENTS = (1024, 4096, 4096)

# A reduction over rows is split until it has about this many programs. It is a constant, not the
# card's count of multiprocessors, so that the order of sums is the same on every card.
PROGRAMS = 264


def size_class(rows: int) -> int:
    for index, most in enumerate(CLASSES):
        if rows < most:
            return index
    raise ValueError(f"batch × channels is {rows:,}, and the limit is {CLASSES[-1] - 1:,}.")


def tile_for(kind: str, rows: int, dtype: torch.dtype, width: int, depth: int) -> Tile:
    """The tile for a [rows, depth] × [depth, width] product, cut down to a narrow one."""
    tile = TABLE["fp32" if dtype == torch.float32 else kind][size_class(rows)]
    return tile._replace(BN=cut(tile.BN, width), BK=cut(tile.BK, depth))


def cut(most: int, size: int) -> int:
    """A side of a tile for `size` elements: at most `most`, and at least what a product takes."""
    return min(most, max(16, power_of_two(size)))


def row_tile(rows: int, width: int) -> dict[str, int]:
    """The tile of a kernel that holds whole rows and has no product."""
    columns = power_of_two(width)
    return {"BM": max(1, ELEMENTS[size_class(rows)] // columns), "BN": columns, "num_warps": 4}
