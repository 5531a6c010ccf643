"""CARNet as a model for `NeuralForecast`. Importing this lets `NeuralForecast.load` find it."""

from typing import Any

import narwhals as nw
import pandas as pd
import torch
from torch import Tensor

from carnet.data.grid import place
from carnet.data.table import as_table
from carnet.data.time.clock import to_instants
from carnet.data.time.zones import settle_zone
from carnet.errors import CarnetError
from carnet.forecasting.settings import check_count
from carnet.integrations.extras import needs
from carnet.model import module
from carnet.model.config import CARNetConfig

with needs("neuralforecast"):
    from neuralforecast.common._base_model import BaseModel
    from neuralforecast.common._scalers import TemporalNorm
    from neuralforecast.core import MODEL_FILENAME_DICT
    from neuralforecast.losses.pytorch import MAE

STEP = "carnet_step"
_EXACT = 2**24  # neuralforecast holds columns in float32

# Those of neuralforecast's SOFTS, so that the two are trained alike.
_TRAINING = {
    "valid_loss": None,
    "max_steps": 1000,
    "learning_rate": 1e-3,
    "val_check_steps": 100,
    "batch_size": 32,
    "valid_batch_size": None,
    "windows_batch_size": 32,
    "inference_windows_batch_size": 32,
    "start_padding_enabled": False,
}


def phase_column(cycle: int) -> str:
    """The name holds the cycle, so that a column made for another one is never read."""
    return f"phase_{cycle}"


def add_phase(df: Any, cycle: int, time_col: str = "ds") -> Any:
    """A copy of the pandas or polars frame `df` with the column `phase_<cycle>`: `step % cycle`.

    Steps count from 1970 by the local wall clock, so a row's phase does not depend on where the
    frame starts. The column `carnet_step` holds the step, by which the model checks that the
    series line up.
    """
    check_count("cycle", cycle)
    frame = nw.from_native(df, eager_only=True)
    times = pd.Index([])
    if time_col in frame.columns:
        times = pd.Index(as_table(frame.select(time_col).to_native()).frame[time_col])
    if times.dtype.kind not in "iuM" or times.hasnans:
        raise CarnetError(
            f"The frame needs a column {time_col!r} with a timestamp or a whole number in every "
            "row. Convert it, or name another with time_col."
        )
    calendar = times.dtype.kind == "M"
    times, zone = settle_zone(pd.DatetimeIndex(times) if calendar else times, None, None, None)
    clock, ticks, _ = place(to_instants(times), zone, calendar, None, [])
    added = {phase_column(cycle): clock.positions(ticks) % cycle, STEP: ticks % _EXACT}
    backend = frame.implementation
    columns = [nw.new_series(name, cells, backend=backend) for name, cells in added.items()]
    return frame.with_columns(columns).to_native()


class CARNet(BaseModel):
    """A multivariate model for frames that went through `add_phase(df, cycle)`.

    The sizes are `CARNetConfig`'s. Other keywords are those that neuralforecast's models share,
    such as `loss`, `max_steps` and `scaler_type`, and those of Lightning's trainer.
    """

    EXOGENOUS_FUTR = False
    EXOGENOUS_STAT = False
    MULTIVARIATE = True

    def __init__(
        self,
        h: int,
        input_size: int,
        n_series: int,
        cycle: int,
        *,
        d_model: int = CARNetConfig.d_model,
        d_core: int = CARNetConfig.d_core,
        d_ff: int = CARNetConfig.d_ff,
        heads: int = CARNetConfig.heads,
        layers: int = CARNetConfig.layers,
        instance_norm: bool = CARNetConfig.instance_norm,
        embedding_dropout: float = CARNetConfig.embedding_dropout,
        dropout: float = CARNetConfig.dropout,
        backend: str = "auto",
        **training: Any,
    ) -> None:
        own = [phase_column(cycle)]
        if list(training.get("hist_exog_list") or own) != own:
            raise CarnetError(
                "CARNet reads no exogenous column but its phase. Leave out hist_exog_list, and "
                "give other columns as series of their own."
            )
        training = {**_TRAINING, "loss": MAE(), **training, "hist_exog_list": own}
        super().__init__(h=h, input_size=input_size, n_series=n_series, **training)
        if self.loss.is_distribution_output:
            raise CarnetError(
                "CARNet forecasts values, not a distribution's parameters. "
                "For intervals, use MQLoss or prediction_intervals."
            )
        config = CARNetConfig(
            channels=n_series,
            lookback=self.input_size,
            horizon=h * self.loss.outputsize_multiplier,
            cycle=cycle,
            d_model=d_model,
            d_core=d_core,
            d_ff=d_ff,
            heads=heads,
            layers=layers,
            instance_norm=instance_norm,
            embedding_dropout=embedding_dropout,
            dropout=dropout,
        )
        self.network = module.CARNet(config, backend)
        self.scaler = TemporalNorm(self.hparams["scaler_type"], dim=1, num_features=1)

    def forward(self, windows_batch: dict[str, Tensor]) -> Tensor:
        """[windows, h, series × outputs], with each series' outputs together."""
        # A series that has not started is padded with zeros.
        last = windows_batch["hist_exog"][:, 0, -1].amax(1)
        forecast = self.network(windows_batch["insample_y"], last.long() + 1)
        return forecast.unflatten(1, (self.h, -1)).mT.flatten(2)

    def _get_temporal_exogenous_cols(self, temporal_cols: pd.Index) -> list[str]:
        """What `scaler_type` scales besides the series: not the phase."""
        return []

    def _check_exog(self, dataset: Any) -> None:
        """Refuse what would put the cycle out of step. `fit` and `predict` call this once."""
        name, cycle = self.hist_exog_list[0], self.network.config.cycle
        if name not in dataset.temporal_cols:
            raise CarnetError(f"The data has no column {name}. Add it with add_phase(df, {cycle}).")
        names = name, STEP if STEP in dataset.temporal_cols else name, "available_mask"
        columns = [dataset.temporal_cols.get_loc(each) for each in names]
        series = [dataset[index]["temporal"][columns] for index in range(len(dataset))]
        phase, step, available = torch.stack(series, 1)
        known = (available > 0) & ~phase.isnan()  # rows to be forecast have no phase
        if (known & (phase != phase.round() % cycle)).any():
            raise CarnetError(
                f"{name} must hold whole numbers from 0 to {cycle - 1}, and a scaler or an edit "
                "has changed it. Use the model's scaler_type in place of local_scaler_type."
            )
        if (known & (step != step.where(known, 0).amax(0))).any():
            raise CarnetError(
                "The series do not share their timestamps, and neuralforecast lines them up by "
                "their last rows. Fill their gaps, and end them all at the same time."
            )


MODEL_FILENAME_DICT["carnet"] = CARNet
