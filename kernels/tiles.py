"""Tile sizes: one table, looked up by the kind of kernel and the size of its result.

Nothing is tuned at run time. Every entry fits the 99 KiB of shared memory that Ada and consumer
Blackwell cards allow; tests/test_compilation.py holds the table to that.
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


MOST_ROWS = 2**30 - 1

# The cells of a result, rows × width, below which each class ends. Shapes within one class share
# their compiled kernels. The third and fourth end where an H100 stops holding all tiles at once.
CLASSES = (2**17, 2**19, 396 * 64 * 64, 396 * 64 * 128, 2**62)


def _row(*tiles: tuple) -> tuple[Tile, ...]:
    """A tile for each class. The last that is given serves the rest."""
    return tuple(Tile(*tile) for tile in tiles + tiles[-1:] * (len(CLASSES) - len(tiles)))


_SMALLER = (16, 32, 256, 4, 3), (64, 32, 128, 4, 4), (64, 64, 64, 4, 4), (64, 128, 64, 4, 3)

TABLE = {
    "product": _row(*_SMALLER, (128, 128, 64, 8, 3)),
    # GELU's derivative takes more registers than two blocks of eight warps have.
    "sloped": _row(*_SMALLER),
    # The forecast is transposed cell by cell, which takes many registers.
    "projection": _row((16, 32, 128, 4, 3), (64, 32, 64, 4, 4)),
    # Two products in a row. BK is also the width of the tile between them.
    "chained": _row((16, 128, 128, 8, 2), (16, 128, 128, 4, 2), (64, 128, 64, 4, 3)),
    "chained_backward": _row((16, 32, 256, 8, 2), (16, 64, 128, 4, 2), (64, 64, 64, 4, 3)),
    # LayerNorm joins the product where the tile holds whole rows.
    "whole_rows": _row((16, 128, 64, 4, 3), (16, 128, 64, 4, 3), (64, 256, 64, 8, 3)),
    "fold": _row((16, 32, 256, 4, 2), (64, 64, 128, 4, 2)),
    "weight_gradient": _row(
        (64, 64, 64, 4, 3), (64, 64, 64, 4, 3), (128, 128, 64, 4, 3), (128, 256, 64, 8, 3)
    ),
    # True fp32 runs without tensor cores, whatever the kind.
    "fp32": _row((16, 16, 64, 4, 3), (32, 32, 32, 4, 3), (64, 64, 16, 4, 3)),
}

# Cells that one program holds at a time in the kernels without a product.
ELEMENTS = (1024, 1024, 2048, 2048, 4096)

# A sum over rows is split until it has about this many programs, or programs of one warp. They are
# constants, not read from the card, so that the order of sums is the same on every card.
PROGRAMS, WARPS = 132, 1024


def size_class(rows: int, width: int) -> int:
    if rows > MOST_ROWS:
        raise ValueError(f"batch × channels is {rows:,}, and the limit is {MOST_ROWS:,}.")
    cells = rows * width
    return next(index for index, most in enumerate(CLASSES) if cells < most)


def tile_for(kind: str, rows: int, dtype: torch.dtype, width: int, depth: int) -> dict[str, int]:
    """The launch options of a [rows, depth] × [depth, width] product, cut down to a narrow one."""
    tile = TABLE["fp32" if dtype == torch.float32 else kind][size_class(rows, width)]
    return tile._asdict() | {"BN": cut(tile.BN, width), "BK": cut(tile.BK, depth)}


def cut(most: int, size: int) -> int:
    """A side of a tile for `size` elements: at most `most`, and at least what a product takes."""
    return min(most, max(16, power_of_two(size)))


def row_tile(rows: int, width: int, most_columns: int = 2**30) -> dict[str, int]:
    """The launch options of a kernel with no product, which holds whole rows if it may."""
    size, columns = size_class(rows, width), min(most_columns, power_of_two(width))
    return {"BM": max(1, ELEMENTS[size] // columns), "BN": columns, "num_warps": 4}


def warps_across(columns: int) -> int:
    """So few warps that each takes its own columns of a tile.

    Triton sums over rows that lie in different warps through shared memory, with bank conflicts
    that cost several microseconds.
    """
    return max(1, min(8, columns // 256))
