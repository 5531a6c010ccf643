"""`Forecaster` behind sktime's interface."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from inspect import signature
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from carnet.data import Columns, Panel, to_panel
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting.forecaster import Forecaster
from carnet.forecasting.predicting import Forecast
from carnet.forecasting.settings import Settings
from carnet.forecasting.uncertainty import Uncertainty
from carnet.integrations.extras import needs

with needs("sktime"):
    from sktime.forecasting.base import BaseForecaster, ForecastingHorizon


@dataclass(eq=False)
class _Parameters(Settings):
    """`Settings`, less what sktime's data says by itself, and with `fit`'s `val_size`."""

    horizon: int | None = None  # type: ignore[assignment]
    known: None = field(default=None, init=False)
    id_column: None = field(default=None, init=False)
    time_column: None = field(default=None, init=False)
    value_column: None = field(default=None, init=False)
    targets: None = field(default=None, init=False)
    timezone: None = field(default=None, init=False)
    val_size: float | None = field(default=None, kw_only=True)


class CARNetForecaster(BaseForecaster):
    """Forecast the columns of `y` together. Those of `X` are known inputs, or else `past` ones.

    The parameters are `carnet.Forecaster`'s, less those that name other columns or a time zone,
    and `val_size`. Without `horizon`, it is the furthest step of the `fh` given to `fit`.

    Examples
    --------
    >>> from carnet.integrations.sktime import CARNetForecaster
    >>> from sktime.datasets import load_airline
    >>> CARNetForecaster(epochs=1).fit(load_airline(), fh=[1, 2]).predict().index.month.tolist()
    [1, 2]
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "carnet",
        "maintainers": "carnet",
        "y_inner_mtype": "pd.DataFrame",
        "capability:multivariate": True,
        "capability:missing_values": True,
        "capability:categorical_in_X": True,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "capability:update": True,
    }

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = _Parameters(*arguments, **keywords)
        for each in fields(given):
            if each.init:
                setattr(self, each.name, getattr(given, each.name))
        super().__init__()
        self.set_tags(**{"requires-fh-in-fit": self.horizon is None})

    # sktime reads the parameters from the signature.
    __init__.__signature__ = signature(_Parameters.__init__)  # type: ignore[attr-defined]

    def _fit(self, y: pd.DataFrame, X: pd.DataFrame | None, fh: ForecastingHorizon) -> None:
        settings = self.get_params()
        val_size = settings.pop("val_size")
        self._start, self._name = y.index[0], y.index.name
        self._stride = int(np.gcd.reduce(np.diff(y.index))) if y.index.dtype.kind in "iu" else 0
        if self.horizon is None:
            settings["horizon"] = int(self._steps(fh).max())
        self._counted = _foreign_step(y.index, self.cutoff, settings["horizon"])
        self._values, self._inputs = self._named(y, "y."), self._named(X, "X.")
        past = [f"X.{name}" for name in Columns.of(past=self.past).past]
        known = [name for name in self._inputs if name not in past]
        roles = {"known": known, "past": past, "value_column": list(self._values)}
        if self.recipe == "paper":  # it has no covariates, so X joins the channels that inform it
            roles = {"past": [], "value_column": list(self._rows()), "targets": list(self._values)}
        settings |= roles
        self.forecaster_ = Forecaster(**settings, time_column="time").fit(self._rows(), val_size)

    def _update(
        self, y: pd.DataFrame, X: pd.DataFrame | None = None, update_params: bool = True
    ) -> None:
        """Later forecasts read the new rows. `update_params` renews intervals, never weights."""
        self._values = self._named(y, "y.").combine_first(self._values)[self._values.columns]
        self._inputs = self._with_inputs(X)
        if update_params:
            self.forecaster_.recalibrate(self._rows())

    def _predict(self, fh: ForecastingHorizon, X: pd.DataFrame | None) -> pd.DataFrame:
        result, steps = self._forecast(fh, X, [])
        return pd.DataFrame(result.mean.T[steps], self._index(fh), self._get_varnames())

    def _predict_quantiles(
        self, fh: ForecastingHorizon, X: pd.DataFrame | None, alpha: list[float]
    ) -> pd.DataFrame:
        result, steps = self._forecast(fh, X, alpha)
        quantiles = np.stack([result.quantiles[each].T[steps] for each in alpha], axis=2)
        columns = self._get_columns("predict_quantiles", alpha=alpha)
        return pd.DataFrame(quantiles.reshape(len(steps), -1), self._index(fh), columns)

    def _forecast(
        self, fh: ForecastingHorizon, X: pd.DataFrame | None, alpha: list[float]
    ) -> tuple[Forecast, np.ndarray]:
        """The forecast from the cutoff, and which of its steps `fh` asks for."""
        forecaster, panel = self.forecaster_, self._history()
        coming = panel.stamps(panel.ends[0] + np.arange(forecaster.horizon)).rename("time")
        wanted = self._index(fh)
        steps = self._steps(fh) - 1 if self._stride else coming.get_indexer(self._times(wanted))
        if (beyond := (steps < 0) | (steps >= len(coming))).any():
            raise CarnetError(
                f"fh asks for {wanted[beyond][0]}, which is not among the {len(coming):,} steps "
                "that the model forecasts. Ask for those, or fit with a longer horizon."
            )
        future = None
        if known := list(panel.columns.known):
            future = self._with_inputs(X).reindex(coming)[known]
            if (lacking := future.iloc[steps].isna().to_numpy()).any():
                step, column = np.argwhere(lacking)[0]
                raise CarnetError(
                    f"X has no value of {listed([known[column][2:]])} for {wanted[step]}. Give "
                    "predict an X for the steps of fh, or name the column in past."
                )
            future = future.ffill().bfill()  # sktime's X need not cover the steps that fh skips
        return forecaster.predict_arrays(panel, Uncertainty.of(None, alpha or None), future), steps

    def _history(self) -> Panel:
        """The rows up to the cutoff, where sktime's forecast starts even if the last are empty."""
        rows, state = self._rows(), self.forecaster_.state_
        empty = int(rows[list(self._values)].notna().any(axis=1).to_numpy()[::-1].argmax())
        panel = self.forecaster_.read(rows, state.recent, state.layout.kept_rows)
        return replace(panel, values=panel.values.until(panel.ends + empty))

    def _rows(self) -> pd.DataFrame:
        """`y` and `X` up to the cutoff, which `update_predict` may have moved back."""
        return self._values.loc[: self._times(self.cutoff)[0]].join(self._inputs)

    def _with_inputs(self, X: pd.DataFrame | None) -> pd.DataFrame:
        """All of `X` that was ever given, with the latest value for each time."""
        if X is None:
            return self._inputs
        both = pd.concat([self._inputs, self._named(X, "X.")])
        return both.groupby(level=0).last()[self._inputs.columns]

    def _named(self, frame: pd.DataFrame | None, prefix: str) -> pd.DataFrame:
        """`frame` on the forecaster's times, under names that cannot clash."""
        frame = pd.DataFrame(index=self.cutoff[:0]) if frame is None else frame
        return frame.add_prefix(prefix).set_axis(self._times(frame.index))

    def _times(self, index: pd.Index) -> pd.Index:
        """Timestamps, or else counts from 0, which nothing takes for years or seconds."""
        if self._stride:
            index = index - self._start
        elif self._counted and len(index):
            grid = pd.date_range(self._start, index.max(), freq=self._counted)
            index = pd.Index(grid.get_indexer(index))
        elif isinstance(index, pd.PeriodIndex):
            index = index.to_timestamp()
        return index.rename("time")

    def _steps(self, fh: ForecastingHorizon) -> np.ndarray:
        """How many rows ahead. sktime counts in ones, also where an integer index has a step."""
        steps = fh.to_relative(self.cutoff).to_numpy()
        on_index = self._stride and not fh.is_relative and not (steps % self._stride).any()
        return steps // self._stride if on_index else steps

    def _index(self, fh: ForecastingHorizon) -> pd.Index:
        return fh.to_absolute_index(self.cutoff).rename(self._name)

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Models small enough for `check_estimator`, which fits some hundreds."""
        small = {"d_model": 8, "epochs": 1, "device": "cpu"}
        paper = {"recipe": "paper", "batch_size": 64, "cycle": 3, "lookback": 2}
        return [small, {**small, **paper, "backend": "reference"}]


def _foreign_step(index: pd.Index, cutoff: pd.Index, horizon: int) -> Any:
    """The frequency of `index`, if the clock that carnet finds in it would not go on alike."""
    if not isinstance(index, pd.DatetimeIndex) or cutoff.freq is None:
        return None
    grid = pd.date_range(index[0], index[-1] + horizon * cutoff.freq, freq=cutoff.freq)
    with suppress(CarnetError):
        panel = to_panel(pd.Series(0.0, index))
        if np.array_equal(panel.stamps(panel.first[0] + np.arange(len(grid))), grid):
            return None
    return cutoff.freq if index.isin(grid).all() else None
