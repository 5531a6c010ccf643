"""CARNet forecasts many related time series at a cost linear in their number."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carnet.data import read_series
    from carnet.errors import CarnetError
    from carnet.forecasting.forecaster import Forecaster
    from carnet.model.authors import load_authors_checkpoint
    from carnet.model.config import CARNetConfig
    from carnet.model.module import CARNet

if find_spec("carnet.kernels") is None:  # Only installing puts kernels/ inside the package.
    raise ImportError(
        f"Python found the source folder {__path__[0]} instead of an installed carnet. "
        "Run from another folder, or install this checkout with `pip install -e .`."
    )

__all__ = [
    "CARNet",
    "CARNetConfig",
    "CarnetError",
    "Forecaster",
    "load_authors_checkpoint",
    "read_series",
]

# Resolved on first use, so that `carnet --help` does not wait for torch or pandas.
_HOMES = {
    "CARNet": "carnet.model.module",
    "CARNetConfig": "carnet.model.config",
    "CarnetError": "carnet.errors",
    "Forecaster": "carnet.forecasting.forecaster",
    "load_authors_checkpoint": "carnet.model.authors",
    "read_series": "carnet.data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'carnet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
