"""Write and draw what a command found, having refused early what could not be delivered."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from carnet import data
from carnet.cli import report
from carnet.cli.options import Results, names
from carnet.cli.outputs import check_outputs
from carnet.data import Panel
from carnet.data.files.writing import check_size
from carnet.errors import CarnetError
from carnet.forecasting.predicting import Forecast
from carnet.forecasting.presentation import digits
from carnet.forecasting.uncertainty import Uncertainty
from carnet.training import ranks
from carnet.training.atomic import replacing

_ROWS_FOR_DIGITS = 64


class Delivery:
    def __init__(self, results: Results, inputs: Sequence[Path | None]) -> None:
        """Refuse options that no data could make right."""
        self.out, self.plot, self.series = results.out, results.plot, results.series
        if ranks.rank() == 0:
            check_outputs([self.out, self.plot], inputs)
        if self.out:
            data.check_format(self.out)
        if self.plot:
            from carnet.forecasting.presentation import plots  # matplotlib is slow to import

            plots.check_format(self.plot)
        elif self.series:
            raise CarnetError("--series chooses what --plot draws. Give --plot too.")
        try:
            quantiles = [float(each) for each in names(results.quantiles or (), lambda _: False)]
        except ValueError as error:
            raise CarnetError(f"--quantiles takes numbers, such as 0.1,0.9: {error}.") from error
        self.asked = Uncertainty.of(results.level, quantiles)

    def check(self, panel: Panel, targets: Sequence[str] | None, steps: int, truth: bool) -> None:
        """Refuse, before training, series that do not exist and a result too large for its file."""
        if targets is not None:
            panel = panel.select(np.flatnonzero(np.isin(panel.channels, targets)))
        if self.series:
            from carnet.forecasting.presentation import plots

            self.series = names(self.series, set(panel.channels).__contains__)
            plots.choose(panel, self.series)
        if self.out:
            series = len(panel.channels)
            each = 1 + truth + 2 * len(self.asked.levels) + len(self.asked.quantiles)
            across = len(panel.columns.value) if panel.form.kind == "long" else series
            check_size(self.out, steps * (series // across), 1 + truth + each * across)

    def forecast(self, result: Forecast) -> None:
        """Write and draw `result`."""
        if ranks.rank():
            return
        try:
            self.write(data.forecast_frame, result.panel, result.mean, result.quantiles)
        finally:  # a pipe that closes early, as `head` does, should not cost the plot
            if self.plot:
                from carnet.forecasting.presentation import plots

                self.draw(plots.draw_forecast(result, self.drawn, self.series))

    @property
    def drawn(self) -> Uncertainty:
        """A figure has a band even where the file has none."""
        return self.asked.with_a_band() if self.plot else self.asked

    def write(
        self,
        lay_out: Callable[..., Any],
        panel: Panel,
        mean: np.ndarray,
        quantiles: Mapping[float, np.ndarray],
    ) -> None:
        """Write the frame that `lay_out` makes, with the digits that people need."""
        quantiles = {q: quantiles[q] for q in self.asked.needed}
        if not (self.out and data.check_format(self.out) == ".parquet"):
            ticks = panel.observed_ends[:, None] + np.arange(-_ROWS_FOR_DIGITS, 0)
            decimals = digits.decimals(panel.at(np.arange(len(ticks))[:, None], ticks))
            mean = digits.rounded(mean, decimals)
            quantiles = {q: digits.rounded(values, decimals) for q, values in quantiles.items()}
        # A model that was fitted in Python may answer with an array, or another library's frame.
        kind: Any = "long" if panel.form.kind == "long" else "wide"
        form = replace(panel.form, kind=kind, flat=False, library="pandas")
        frame = lay_out(replace(panel, form=form), mean, **self.asked.columns(quantiles))
        if self.out is None:
            data.write_frame(frame, sys.stdout)
            return
        with replacing(self.out) as temporary:
            data.write_frame(frame, temporary)
        report.say("Wrote", self.out)

    def draw(self, figure: Any) -> None:
        from carnet.forecasting.presentation import plots

        assert self.plot
        plots.save(figure, self.plot)
        report.say("Plot", self.plot)
