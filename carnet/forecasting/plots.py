"""Draw each channel's history, forecast and bands beside the cycle that the model learned."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from carnet.errors import CarnetError
from carnet.forecasting.predicting import Forecast
from carnet.forecasting.state import Model
from carnet.training.atomic import replacing

MOST_CHANNELS = 8
_HISTORY, _FORECAST, _CYCLE = "#444444", "#0072b2", "#d55e00"
_STYLE: Any = {
    "text.parse_math": False,  # a channel's name is text, dollar signs and all
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "font.size": 9,
}


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CarnetError(f"{path} does not name an image format. End it in .png, .svg or .pdf.")


def plot(path: Path, forecast: Forecast, model: Model) -> None:
    """Write a figure of the first few targets, in the format that `path`'s suffix names."""
    with rc_context(_STYLE), replacing(path) as temporary:
        draw(forecast, model).savefig(temporary, format=path.suffix[1:].lower(), dpi=120)


def draw(forecast: Forecast, model: Model) -> Figure:
    shown = min(len(forecast.targets), MOST_CHANNELS)
    widths = [3, 1] if model.cycle > 1 else [1]
    figure = Figure(figsize=(11, 0.8 + 1.6 * shown), layout="constrained")
    grid = figure.subplots(shown, len(widths), squeeze=False, sharex="col", width_ratios=widths)
    for index, axes in enumerate(grid):
        _draw_forecast(axes[0], forecast, index)
        if model.cycle > 1:
            axes[1].plot(_learned_cycle(model, forecast, index), color=_CYCLE, linewidth=1)
            axes[1].set_yticks([])
    if model.cycle > 1:
        grid[0, 1].set_title(f"Learned cycle: {model.cycle} steps, no units")
        grid[-1, 1].set_xlabel("steps from the forecast's start")
    if shown < len(forecast.targets):
        figure.supxlabel(f"The first {shown} of {len(forecast.targets):,} channels", size="medium")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper left", ncols=8, frameon=False
    )
    return figure


def _draw_forecast(axes: Axes, forecast: Forecast, index: int) -> None:
    history, channel = forecast.history, forecast.targets[index]
    rows, horizon = len(history), len(forecast.values)
    first = max(rows - max(4 * horizon, 48), 0)
    stamps = history.stamps(np.arange(first, rows + horizon))
    # Ticks are labelled by the data's own wall clock.
    times = (stamps.tz_localize(None) if getattr(stamps, "tz", None) else stamps).to_numpy()
    past, future = times[:-horizon], times[-horizon:]
    axes.plot(past, history.values[first:, channel], color=_HISTORY, linewidth=1, label="history")
    marker = "o" if horizon < 4 else None
    axes.plot(future, forecast.values[:, index], color=_FORECAST, marker=marker, label="forecast")
    for rank, (level, (low, high)) in enumerate(sorted(forecast.bands.items())):
        axes.fill_between(
            future,
            low[:, index],
            high[:, index],
            color=_FORECAST,
            alpha=0.25 / (1 + rank),
            linewidth=8 * (horizon == 1),
            label=f"{level:g}% interval",
        )
    axes.set_title(history.channels[channel])
    if np.isnan(forecast.values[:, index]).all():
        axes.text(
            0.5, 0.5, "no recent values, so no forecast", transform=axes.transAxes, ha="center"
        )


def _learned_cycle(model: Model, forecast: Forecast, index: int) -> np.ndarray:
    """The first member's cycle for one target, turned to begin at the first forecast step."""
    table = model.members[0].cycle.detach()[:, forecast.targets[index]].cpu().numpy()
    history = forecast.history
    return np.roll(table, -int(history.positions(np.array([len(history)]))[0] % model.cycle))
