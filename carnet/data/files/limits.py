"""How large a file may be. Each limit is checked before a table is built."""

import psutil

from carnet.errors import CarnetError

MAX_COLUMNS = 200_000
MAX_LINE = 6_000_000  # characters
MAX_RATIO = 200  # of unpacked to packed size, for files that unpack to more than SMALL bytes
SMALL = 128_000_000
_COPIES = 5  # of a file's content that reading it holds at once


def check_bytes(unpacked: float, packed: float) -> None:
    """Refuse a file of `packed` bytes whose content takes at least `unpacked` bytes."""
    if unpacked <= SMALL:
        return
    if unpacked > MAX_RATIO * packed:
        raise CarnetError(
            f"The file unpacks to more than {MAX_RATIO} times its size, past the limit for one of "
            f"over {SMALL // 10**6} MB. If it is real data, save it as CSV without compression."
        )
    if unpacked > (limit := psutil.virtual_memory().available / _COPIES):
        raise CarnetError(
            f"The file's content takes {unpacked / 1e9:.1f} GB or more, past the limit of "
            f"{limit / 1e9:.1f} GB, a fifth of the free memory. Give fewer rows or columns."
        )


def check_columns(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise CarnetError(
            f"The file has {columns:,} columns, past the limit of {MAX_COLUMNS:,}. "
            "Give a row for each time, or a long table with a row for each series and time."
        )


def is_hollow(rows: int, columns: int, filled: int) -> bool:
    """Whether a few far cells stretch a table of `filled` cells to a size not worth holding."""
    return rows * columns > max(5_000_000, 20 * filled)
