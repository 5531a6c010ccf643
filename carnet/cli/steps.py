"""The steps that commands share: read, train and deliver, each with its report."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carnet import data
from carnet.cli import report
from carnet.cli.options import Reading
from carnet.cli.outputs import check_outputs
from carnet.forecasting import fitting
from carnet.forecasting.intervals import check_levels
from carnet.forecasting.predicting import Engine
from carnet.forecasting.settings import Settings
from carnet.forecasting.state import State
from carnet.training import ranks
from carnet.training.atomic import replacing


def check(
    inputs: Sequence[Path], level: Sequence[float] | None, out: Path | None, plot: Path | None
) -> list[float]:
    """Refuse results that could not be delivered, and return the levels."""
    if ranks.rank() == 0:
        check_outputs([out, plot], inputs)
    if out:
        data.check_format(out)
    if plot:
        from carnet.forecasting import plots  # matplotlib is slow to import

        plots.check_format(plot)
    return check_levels(level)


def read(file: Path, reading: Reading, settings: Settings, like: State | None = None) -> data.Panel:
    """Read `file`, on the clock and channels of the fitted state `like` if there is one."""
    settings.check()
    options: dict[str, Any] = vars(reading) | {"timezone": settings.timezone}
    if columns := settings.time_column:
        options["time_column"] = columns[0] if len(columns) == 1 else columns
    if like:
        options |= {"clock": like.recent.clock, "channels": like.recent.channels}
        options["missing"] = [*like.recent.missing, *(reading.missing or ())]
    panel = data.read_panel(file, **options)
    report.data(panel)
    if settings.targets:  # --targets a,b means two, unless a channel has that very name
        names = [[name] if name in panel.channels else name.split(",") for name in settings.targets]
        settings.targets = [name for group in names for name in group]
    return panel


def prepare(
    settings: Settings, panel: data.Panel, val_size: float | None, levels: Sequence[float] = ()
) -> fitting.Job:
    if val_size is not None and val_size.is_integer():
        val_size = int(val_size)
    job = fitting.prepare(settings, panel, val_size, levels)
    report.notes(job.panel.notes, told=panel.notes)
    report.plan(job)
    return job


def train(job: fitting.Job, checkpoint: Path | None = None) -> State:
    state = fitting.fit(job, checkpoint)
    report.fitted(state)
    return state


def deliver(
    state: State,
    levels: Sequence[float],
    out: Path | None,
    plot: Path | None,
    panel: data.Panel | None = None,
    start: int | None = None,
) -> None:
    """Forecast what follows `panel`, or else the fitted data, and write and draw it."""
    forecast = Engine(state).predict(panel, levels, start=start)
    if ranks.rank():
        return
    report.notes(forecast.notes, told=panel.notes if panel else ())
    try:
        write(forecast.frame(), out)
    finally:  # a pipe that closes early, as `head` does, should not cost the plot
        if plot:
            from carnet.forecasting import plots

            plots.plot(plot, forecast, state.model)
            report.say("Plot", plot)


def write(frame: Any, out: Path | None) -> None:
    if out is None:
        data.write_frame(frame, sys.stdout)
        return
    with replacing(out) as temporary:
        data.write_frame(frame, temporary)
    report.say("Wrote", out)
