"""`Forecaster`: frames in, forecasts out."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from carnet.data import Panel, append, forecast_frame, is_bare_header, to_panel, with_future
from carnet.errors import CarnetError
from carnet.forecasting import backtesting, fitting, modelfile, placing, predicting, updating
from carnet.forecasting.backtesting import Backtest
from carnet.forecasting.presentation.reporting import Reporter, changes, describe
from carnet.forecasting.scoring.baseline import Comparison
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import State
from carnet.forecasting.uncertainty import USUAL_LEVEL, Numbers, Uncertainty
from carnet.training import ranks
from carnet.training.checkpoint import occupying

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NotFittedError(CarnetError, AttributeError):
    """Also an AttributeError, so that `hasattr(f, "cycle_")` tells whether `f` is fitted."""


class Forecaster(Settings):
    """Forecast the next `horizon` steps of many related series, in their own units.

    Data is a wide frame, a long one (`unique_id`, `ds`, `y`, or the columns that you name) or an
    array [rows, series], and answers come back in the same form. Repairs to the data are reported
    as warnings. The constructor only stores its arguments, which `Settings` lists.

    In a torch.distributed group the ranks share the work, so all must make the same calls with the
    same data, unless `parallel` is "off". docs/distributed.md has the details.

    >>> Forecaster(horizon=24, known=["temp"]).fit(frame).predict(level=[80])  # doctest: +SKIP
    """

    reporter = Reporter()
    _state: State | None = None

    def fit(
        self,
        data: Any,
        val_size: float | None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
        start_from: "Forecaster | str | PathLike[str] | None" = None,
    ) -> Self:
        """Train on `data`, validating and calibrating on its last `val_size` rows.

        With a `checkpoint` folder, training is saved there and an unfinished fit is continued.
        `start_from` is a fitted forecaster, or its file, to go on from. It stays as it was, and
        gives this one the settings that were left at None.
        """
        with self._together():
            if start_from is None:
                panel, start = self.read(data), None
            else:
                if not isinstance(start_from, Forecaster):
                    start_from = self.load(start_from, self.device, self.backend, self.parallel)
                start = start_from.state_
                self.inherit(start_from)
                panel = placing.place(start, self.read(data, start.recent), None, otherwise=0)
            folder = None if checkpoint is None else Path(checkpoint)
            self._state = self._train(panel, val_size, start, folder)
        return self

    def predict(
        self,
        data: Any = None,
        level: Numbers = None,
        start: int | None = None,
        *,
        future: Any = None,
        quantiles: Numbers = None,
    ) -> Any:
        """The mean of each step after the last value of `data`, or of the model's own rows.

        `level` adds bands, in percent, and `quantiles` adds quantiles. `future` holds the known
        columns over the horizon, unless the last rows of the data do. `start` is the position of
        the first row of data with no timestamps, counted from the fitted data's first row.
        """
        asked = Uncertainty.of(level, quantiles)
        result = self.predict_arrays(data, asked, future, start)
        return forecast_frame(result.panel, result.mean, **asked.columns(result.quantiles))

    def predict_arrays(
        self, data: Any, asked: Uncertainty, future: Any = None, start: int | None = None
    ) -> predicting.Forecast:
        """The arrays that `predict` lays out and `plot` draws."""
        state = self.state_
        split = state.parallel.by_channel
        with ranks.together(split):
            if data is not None:
                # Rows with no timestamps are placed by their overlap, which may lie anywhere.
                last = state.layout.kept_rows if state.recent.clock or start is not None else None
                panel = placing.place(state, self.read(data, state.recent, last), start)
                panel = placing.caught_up(state, panel)
            elif start is None:
                panel = state.recent
            else:
                raise CarnetError("start places new data, and none was given. Leave it out.")
            panel = with_future(panel, state.layout.horizon, future, timezone=self.timezone)
            result = predicting.forecast(state, panel.select(self._order(panel)), asked.needed)
        if not split or state.parallel.leads:
            self.reporter.notes((*panel.notes, *result.notes))
        return result

    def plot(
        self,
        data: Any = None,
        level: Numbers = USUAL_LEVEL,
        start: int | None = None,
        *,
        future: Any = None,
        series: Any = None,
    ) -> "Figure":
        """Draw what `predict` gives, with its history and known inputs.

        `series` is one name or several. By default the largest are drawn.
        """
        from carnet.forecasting.presentation import plots  # matplotlib is slow to import

        asked = Uncertainty.of(level)
        return plots.draw_forecast(self.predict_arrays(data, asked, future, start), asked, series)

    def update(self, rows: Any, start: int | None = None) -> Self:
        """Take in new or corrected `rows` and renew the calibration. The weights stay as they are.

        Rows with no timestamps follow the model's last row, unless they overlap it or have `start`.
        A header with no rows changes nothing.
        """
        state = self.state_
        with ranks.together(state.parallel.count > 1):
            if is_bare_header(rows, state.recent):
                state.check_ranks(state.recent)  # the others may have been given rows
                if state.parallel.leads:
                    self.reporter.notes(["The new data has no rows, so the model is unchanged."])
                return self
            if not state.recent.clock or start is not None:
                after = int(state.recent.ends.max())
                rows = placing.place(state, self.read(rows, state.recent), start, after)
            panel = append(state.recent, rows, timezone=self.timezone)
            self._state = updating.update(state, panel)
        if state.parallel.leads:
            self.reporter.notes((*panel.notes, *changes(state.recent, panel)))
        return self

    def recalibrate(self, data: Any, start: int | None = None) -> Self:
        """Renew the bands from the latest errors on `data`, and keep none of its rows."""
        state = self.state_
        with ranks.together(state.parallel.count > 1):
            panel = placing.place(state, self.read(data, state.recent), start)
            self._state = updating.recalibrate(state, panel)
        return self

    def backtest(
        self,
        data: Any,
        n_windows: int | None = None,
        step_size: int | None = None,
        *,
        level: Numbers = None,
        quantiles: Numbers = None,
        val_size: float | None = None,
        refit: int | None = None,
    ) -> Backtest:
        """Forecast and score windows that lie `step_size` apart and end with `data`.

        By default they lie a horizon apart and cover the last 20% of rows. A fresh model is fitted
        on the rows before the first, and goes on training every `refit` windows. This forecaster
        stays as it was.
        """

        def fit(past: Panel, start: State | None) -> State:
            return self._train(past, val_size, start, reported=start is None)

        with self._together():
            asked, panel = Uncertainty.of(level, quantiles), self.read(data)
            origins = backtesting.choose_origins(panel, self.horizon, n_windows, step_size)
            if self.parallel != "off":
                ranks.agree(data=panel.values.data, windows=(origins, refit), levels=asked)
            result = backtesting.run(panel, origins, self._order(panel), asked, refit, fit)
        if result.first_fit.parallel.leads:
            self.reporter.notes(note for note in result.windows.notes if note not in panel.notes)
        return result

    def cross_validation(self, data: Any, *windows: Any, **options: Any) -> Any:
        """The forecasts, truth and cutoffs of `backtest`, whose arguments it takes."""
        return self.backtest(data, *windows, **options).forecasts

    def summary(self) -> str:
        """The seasons and inputs that the model uses, and how it compares with the baseline."""
        return "\n".join(
            f"{label + ':':<12}{text}" for label, text in describe(self.state_).items()
        )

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
        where: dict[str, Any] = {"device": device, "backend": backend, "parallel": parallel}
        Settings(1, **where).check()
        settings, state = modelfile.load(Path(path), backend)
        return cls(**settings.as_dict() | where).adopt(state)

    def adopt(self, state: State) -> Self:
        """Take a `state` that is in the host's memory onto this forecaster's device or ranks."""
        self._join()
        self._state = modelfile.install(self, state)
        return self

    @property
    def state_(self) -> State:
        if self._state is None:
            raise NotFittedError("This Forecaster is not fitted. Call fit, or Forecaster.load.")
        return self._state

    @property
    def cycle_(self) -> int:
        """The cycle in steps, or 1 if there is none."""
        return self.state_.layout.cycle

    @property
    def lookback_(self) -> int:
        """How many rows `predict` reads."""
        return self.state_.layout.lookback

    @property
    def validation_(self) -> Comparison:
        """Errors on the held-out rows, beside the baseline's."""
        return self.state_.validation

    @property
    def history_(self) -> list[dict[str, Any]]:
        """A record for each epoch of each candidate, with its losses and whether it was kept."""
        return [
            {"candidate": candidate.name, "kept": candidate.kept, **asdict(epoch)}
            for candidate in self.state_.candidates
            for epoch in candidate.history
        ]

    def read(self, data: Any, like: Panel | None = None, last: int | None = None) -> Panel:
        """`data`, or its `last` rows, by these settings and the fitted panel `like`."""
        if like is None:
            self.check()
        return to_panel(data, self.columns(), timezone=self.timezone, like=like, last=last)

    def _order(self, panel: Panel) -> np.ndarray:
        """The positions of `panel`'s series, with the targets in the order given."""
        return np.argsort(panel.index_in(self.target_names() or panel.channels), kind="stable")

    def _train(
        self,
        panel: Panel,
        val_size: float | None,
        start: State | None,
        checkpoint: Path | None = None,
        reported: bool = True,
    ) -> State:
        if isinstance(val_size, float) and val_size.is_integer():
            val_size = int(val_size)
        job = fitting.prepare(self, panel, val_size, start)
        leads = job.parallel.leads
        if leads and reported:
            self.reporter.planned(job)
        with (
            occupying(checkpoint) if checkpoint and leads else nullcontext(),
            self.reporter.progress() if leads else nullcontext() as progress,
        ):
            state = fitting.fit(job, checkpoint, progress)
        if leads and reported:
            self.reporter.fitted(state)
        return state

    def _join(self) -> None:
        """Only a split that was asked for by name starts a group. "auto" uses one if it exists."""
        if self.parallel in ("batch", "channel"):
            ranks.join()

    def _together(self) -> AbstractContextManager[None]:
        self._join()
        return ranks.together(self.parallel != "off")
