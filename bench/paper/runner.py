"""Turn a model's name into its run on one dataset, training only what is not on record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bench.paper.models import fit, learning_rates, stated_settings
from carnet.paper.datasets import DATASETS
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import Benchmark
from carnet.paper.runs import RunRecord, resolved
from carnet.paper.settings import RunSettings, horizons


@dataclass(frozen=True)
class StudyRunner:
    """`overrides` are settings that the user changed for every run."""

    data: Benchmark
    ledger: Ledger
    overrides: dict[str, Any] = field(default_factory=dict)

    def settings(self, model: str, horizon: int) -> RunSettings:
        """The model's usual settings.

        Where no learning rate is published, validation picks one: on a benchmark at its
        shortest horizon, and on a file at each.
        """
        dataset, settings = self.data.dataset, self._untuned(model, horizon)
        rates = learning_rates(model, dataset)
        if not rates or "learning_rate" in self.overrides:
            return settings
        tuned_at = horizons(dataset.name)[0] if dataset.name in DATASETS else horizon
        trial = self._untuned(model, tuned_at)

        def error(rate: float) -> float:
            return self._obtain(replace(trial, learning_rate=rate)).measured.val_mse

        return replace(settings, learning_rate=descend(rates, error))

    def run(self, model: str, horizon: int, **changes: Any) -> RunRecord:
        """The run of the usual settings with `changes`."""
        usual = self.settings(model, horizon)
        settings = replace(usual, **changes)
        # The schedule ignores the limit on epochs, so a limit that is never met changes nothing.
        twin = self.ledger.find(replace(settings, max_epochs=usual.max_epochs), self.data)
        if twin and twin.measured.epochs <= min(settings.max_epochs, usual.max_epochs - 1):
            return twin._replace(settings=settings)
        return self._obtain(settings)

    def _untuned(self, model: str, horizon: int) -> RunSettings:
        stated = stated_settings(model, self.data.dataset, horizon)
        return resolved(replace(stated, **self.overrides))

    def _obtain(self, settings: RunSettings) -> RunRecord:
        (run,) = self.ledger.complete([settings], self.data, fit)
        return run


def descend(rates: Sequence[float], error: Callable[[float], float]) -> float:
    """From the middle of `rates`, move to a neighbour for as long as one has a lower `error`."""
    at = len(rates) // 2
    while (best := min(rates[max(at - 1, 0) : at + 2], key=error)) != rates[at]:
        at = rates.index(best)
    return best
