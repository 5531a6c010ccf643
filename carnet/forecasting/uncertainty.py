"""The bands and quantiles that a caller asks for, as the quantiles that a model gives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from carnet.errors import CarnetError

USUAL_LEVEL = 80.0

Numbers = float | Iterable[float] | None
Quantiles = Mapping[float, np.ndarray]


@dataclass(frozen=True)
class Uncertainty:
    levels: tuple[float, ...] = ()  # of central bands, in percent
    quantiles: tuple[float, ...] = ()

    @classmethod
    def of(cls, level: Numbers = None, quantiles: Numbers = None) -> Self:
        """Each may be None, one number or several."""
        levels, shares = _listed(level), _listed(quantiles)
        for each in levels:
            if not isinstance(each, Real) or not 1 <= float(each) < 100:
                raise CarnetError(
                    f"A level is a percentage from 1 to below 100, such as 80, not {each!r}."
                )
        for each in shares:
            if not isinstance(each, Real) or not 0 < float(each) < 1:
                raise CarnetError(f"A quantile lies between 0 and 1, such as 0.9, not {each!r}.")
        return cls(*(tuple(sorted({*map(float, each)})) for each in (levels, shares)))

    def with_a_band(self) -> Self:
        return replace(self, levels=self.levels or (USUAL_LEVEL,))

    @property
    def needed(self) -> tuple[float, ...]:
        """The quantiles, and the edges of the bands."""
        return tuple(sorted({*self.quantiles, *(q for each in self.levels for q in edges(each))}))

    def bands(self, given: Quantiles) -> dict[float, tuple[np.ndarray, np.ndarray]]:
        return {each: (given[edges(each)[0]], given[edges(each)[1]]) for each in self.levels}

    def columns(self, given: Quantiles) -> dict[str, Any]:
        """The keywords with which the data's frames take what was asked for."""
        return {"bands": self.bands(given), "quantiles": {q: given[q] for q in self.quantiles}}


def edges(level: float) -> tuple[float, float]:
    return (100 - level) / 200, (100 + level) / 200


def _listed(numbers: Any) -> list[Any]:
    several = isinstance(numbers, Iterable) and not isinstance(numbers, str)
    return list(numbers) if several else [] if numbers is None else [numbers]
