"""`Forecaster` behind sktime's interface."""

import warnings
from dataclasses import dataclass, field, fields
from inspect import signature
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from carnet.data import Form, Panel
from carnet.data.frames import frame_to_panel
from carnet.data.steps import find_clock
from carnet.errors import CarnetError
from carnet.forecasting.fitting import masked
from carnet.forecasting.forecaster import Forecaster
from carnet.forecasting.intervals import check_support
from carnet.forecasting.settings import Settings
from carnet.integrations.extras import needs

with needs("sktime"):
    from sktime.forecasting.base import BaseForecaster, ForecastingHorizon


@dataclass(eq=False)
class _Parameters(Settings):
    """`Settings`, less what sktime's data says by itself, and with `fit`'s `val_size`."""

    horizon: int | None = None  # type: ignore[assignment]
    targets: None = field(default=None, init=False)
    timezone: None = field(default=None, init=False)
    val_size: float | None = field(default=None, kw_only=True)


class CARNetForecaster(BaseForecaster):
    """Forecast the columns of `y` together. The past of `X` informs them, and its future is unused.

    The parameters are `carnet.Forecaster`'s, less `targets` and `timezone`, and `val_size`.
    Without `horizon`, it is the furthest step of the `fh` given to `fit`.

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
        "capability:categorical_in_X": False,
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
        if self.horizon is None:
            settings["horizon"] = int(fh.to_relative(self.cutoff).to_numpy().max())
        self._rows = _joined(y, X)
        targets = self._rows.columns[: y.shape[1]].tolist()
        self.forecaster_ = Forecaster(**settings, targets=targets).fit(self._past(), val_size)

    def _update(
        self, y: pd.DataFrame, X: pd.DataFrame | None = None, update_params: bool = True
    ) -> None:
        """Later forecasts read the new rows. `update_params` renews intervals, never weights."""
        self._rows = _joined(y, X).combine_first(self._rows)[self._rows.columns]
        if update_params:
            self.forecaster_.recalibrate(self._past())

    def _predict(self, fh: ForecastingHorizon, X: pd.DataFrame | None) -> pd.DataFrame:
        return self._forecast(fh).set_axis(self._get_varnames(), axis=1)

    def _predict_interval(
        self, fh: ForecastingHorizon, X: pd.DataFrame | None, coverage: list[float]
    ) -> pd.DataFrame:
        bounds = np.stack([self._bounds(fh, 100 * each) for each in coverage], axis=2)
        columns = self._get_columns("predict_interval", coverage=coverage)
        return pd.DataFrame(bounds.reshape(len(fh), -1), self._index(fh), columns)

    def _bounds(self, fh: ForecastingHorizon, level: float) -> np.ndarray:
        """[steps, targets, 2]. sktime asks for the median as the interval at level 0."""
        state = self.forecaster_.state_
        try:
            check_support([level], int(state.calibration.counts.max()))
        except CarnetError as error:  # sktime expects an answer, and this is the conformal one
            warnings.warn(f"The interval is unbounded. {error}", stacklevel=2)
            bounds = self._forecast(fh).to_numpy()[..., None] + [-np.inf, np.inf]
            window = masked(self._past(), state.model.markers).values[-self.forecaster_.lookback_ :]
            floor = state.model.scaler.floor_after(window)
            return np.maximum(bounds, floor[state.model.targets, None])
        if level == 0:
            return self._forecast(fh).to_numpy()[..., None].repeat(2, axis=2)
        return self._forecast(fh, max(level, 1)).to_numpy().reshape(len(fh), -1, 3)[..., 1:]

    def _forecast(self, fh: ForecastingHorizon, level: float | None = None) -> pd.DataFrame:
        forecast = self.forecaster_.predict(self._past(), level).set_index("time")
        wanted = self._index(fh)
        rows = forecast.index.get_indexer(wanted)
        if (rows < 0).any():
            raise CarnetError(
                f"fh asks for {wanted[rows < 0][0]}, which is not among the {len(forecast):,} "
                f"steps that the model forecasts, up to {forecast.index[-1]}. "
                "Ask for those, or fit with a longer horizon."
            )
        return forecast.iloc[rows].set_axis(wanted)

    def _index(self, fh: ForecastingHorizon) -> pd.Index:
        return fh.to_absolute_index(self.cutoff).rename(self._rows.index.name)

    def _past(self) -> Panel:
        """The rows up to the cutoff, which `update_predict` may have moved back."""
        rows = self._rows.loc[: self.cutoff[0]].reset_index(names="time")
        clock = self.forecaster_.state_.recent.clock if self.is_fitted else None
        if clock is None and rows["time"].dtype.kind in "iu":  # never years or seconds in sktime
            clock = find_clock(np.unique(rows["time"]), None, calendar=False)
        return frame_to_panel(rows, Form(), clock=clock, time_columns=["time"])

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Models small enough for `check_estimator`, which fits some hundreds."""
        small = {"d_model": 8, "epochs": 1, "batch_size": 64, "recipe": "paper", "device": "cpu"}
        return [small, {**small, "cycle": 3, "lookback": 2, "backend": "reference"}]


def _joined(y: pd.DataFrame, X: pd.DataFrame | None) -> pd.DataFrame:
    """`y` and then `X`, on the rows of `y` alone, under names that cannot clash."""
    rows = y.add_prefix("y.")
    return rows if X is None else rows.join(X.add_prefix("X."))
