"""Wording shared by notes and errors."""

from collections.abc import Iterable

_SHOWN = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], *, quote: bool = True) -> str:
    """The first few of `names`, and how many more there are."""
    shown = [repr(str(name)) if quote else str(name) for name in names]
    more = f" and {len(shown) - _SHOWN:,} more" if len(shown) > _SHOWN else ""
    return ", ".join(shown[:_SHOWN]) + more
