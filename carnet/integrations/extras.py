"""Tell how to install an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from carnet.errors import CarnetError


class MissingExtraError(CarnetError, ModuleNotFoundError):
    """Also what `except ImportError` expects."""


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports of the packages that `extra` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs carnet's {extra} extra, since {error.name} is not installed. "
            f'Run `pip install ".[{extra}]"` in a clone of carnet.'
        ) from error
