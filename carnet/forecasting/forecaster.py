"""`Forecaster`: frames in, forecasts out."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Self

from carnet.data import to_panel
from carnet.errors import CarnetError
from carnet.forecasting import backtesting, fitting, modelfile
from carnet.forecasting.intervals import check_levels
from carnet.forecasting.naive import Comparison
from carnet.forecasting.predicting import Engine, recalibrate
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import State
from carnet.training import ranks

Level = float | Iterable[float] | None


class NotFittedError(CarnetError, AttributeError):
    """Also an AttributeError, so that `hasattr(f, "cycle_")` tells whether `f` is fitted."""


class Forecaster(Settings):
    """Forecast the next `horizon` steps of many related series, in their own units.

    Data is a wide frame, a long one (`unique_id`, `ds`, `y`) or an array [rows, channels], and
    answers come back in the same form. Repairs to the data are reported as warnings. The
    constructor only stores its arguments, which `Settings` lists.

    In a torch.distributed group the ranks share the work, so all must make the same calls with the
    same data, unless `parallel` is "off". docs/distributed.md has the details.

    >>> Forecaster(horizon=24).fit(frame).predict(level=[80])  # doctest: +SKIP
    """

    _state: State | None = None
    _engine: Engine | None = None

    def fit(
        self,
        data: Any,
        val_size: float | None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
    ) -> Self:
        """Train on `data`, holding out its last `val_size` rows to validate and calibrate on.

        With a `checkpoint` folder, each epoch is saved there and an unfinished fit is continued.
        """
        with self._together():
            job = fitting.prepare(self, to_panel(data, timezone=self.timezone), val_size)
            _report(job.panel.notes if job.parallel.leads else ())
            state = fitting.fit(job, None if checkpoint is None else Path(checkpoint))
        return self._adopt(state)

    def predict(self, data: Any = None, level: Level = None, start: int | None = None) -> Any:
        """The steps after the last row of `data`, or of the fitted data.

        `level` adds intervals, in percent. `start` is the position of the first row of data with
        no timestamps, counted from the fitted data's first row.
        """
        parallel = self.state_.model.parallel
        split = parallel.by_channel
        with ranks.together(split):
            if self._engine is None or self._engine.split != split:  # the group may have ended
                self._engine = Engine(self.state_)
            levels = check_levels(level)
            forecast = self._engine.predict(data, levels, timezone=self.timezone, start=start)
        if not split or parallel.leads:
            _report(forecast.notes)
        return forecast.frame()

    def recalibrate(self, data: Any, start: int | None = None) -> Self:
        """Set the intervals from the latest errors on `data`. Point forecasts do not change."""
        with ranks.together(self.state_.model.parallel.count > 1):
            state = recalibrate(self.state_, data, self.timezone, start)
        return self._adopt(state)

    def cross_validation(
        self,
        data: Any,
        n_windows: int | None = None,
        step_size: int | None = None,
        *,
        level: Level = None,
        val_size: float | None = None,
    ) -> Any:
        """Forecasts, truth and cutoff of windows `step_size` apart that end with `data`.

        By default they lie a horizon apart and cover the last 20% of rows. A fresh model is fitted
        once, on the rows before the first window, and this forecaster stays as it was.
        """
        with self._together():
            levels = check_levels(level)
            panel = to_panel(data, timezone=self.timezone)
            past, origins = backtesting.split(self, panel, n_windows, step_size)
            state = fitting.fit(fitting.prepare(self, past, val_size, levels))
            result = backtesting.backtest(state, panel, origins, levels)
        _report(result.notes if state.model.parallel.leads else ())
        return result.frame()

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file with all that `predict` needs. It involves no other rank."""
        modelfile.save(Path(path), self, self.state_)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        device: str = "auto",
        backend: str = "auto",
        parallel: str = "auto",
    ) -> Self:
        """Read a file that `save` or `carnet fit` wrote, on any device and number of ranks."""
        settings, state = modelfile.load(Path(path), backend)
        where: dict[str, Any] = {"device": device, "parallel": parallel}
        loaded = cls(**settings.as_dict() | where)
        loaded._join()
        return loaded._adopt(modelfile.install(loaded, state))

    @property
    def state_(self) -> State:
        if self._state is None:
            raise NotFittedError("This Forecaster is not fitted. Call fit, or Forecaster.load.")
        return self._state

    @property
    def cycle_(self) -> int:
        """The cycle in steps, or 1 if there is none."""
        return self.state_.model.cycle

    @property
    def lookback_(self) -> int:
        """How many rows `predict` needs."""
        return self.state_.model.lookbacks[-1]

    @property
    def validation_(self) -> Comparison:
        """Standardised errors on the held-out rows, beside seasonal-naive's."""
        return self.state_.validation

    @property
    def history_(self) -> list[dict[str, Any]]:
        """A record for each epoch of each candidate, with its losses and whether it was kept."""
        return [
            {"candidate": candidate.name, "kept": candidate.kept, **asdict(epoch)}
            for candidate in self.state_.candidates
            for epoch in candidate.history
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}  # it may hold CUDA graphs, and is rebuilt on use

    def _join(self) -> None:
        """Only a split that was asked for by name starts a group. "auto" uses one if it exists."""
        if self.parallel in ("batch", "channel"):
            ranks.join()

    def _together(self) -> AbstractContextManager[None]:
        self._join()
        return ranks.together(self.parallel != "off")

    def _adopt(self, state: State) -> Self:
        self._state, self._engine = state, None
        return self


def _report(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
