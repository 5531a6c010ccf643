"""Figures of forecasts and backtests. They leave pyplot and matplotlib's settings alone."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from carnet.data import Panel
from carnet.data.notes import listed
from carnet.errors import CarnetError
from carnet.forecasting.backtesting import Backtest
from carnet.forecasting.predicting import Forecast
from carnet.forecasting.presentation.lettering import lettering
from carnet.forecasting.presentation.reporting import readable
from carnet.forecasting.uncertainty import Uncertainty
from carnet.training.atomic import replacing

USUAL_SERIES, MOST_SERIES, MOST_INPUTS = 6, 50, 8
_BACKTEST_STEPS = 340  # about what a figure's width resolves
_DATA, _FORECAST, _INPUT, _FAINT = "#333333", "#0072b2", "#d55e00", "#888888"
_SERIES_HEIGHT, _INPUT_HEIGHT = 1.7, 0.26  # inches
_DATES: dict[str, Any] = {  # for ticks that are years, months, days, hours, minutes, seconds apart
    "formats": ["%Y", "%b", "%a %d %b", "%H:%M", "%H:%M", "%S.%f"],
    "zero_formats": ["", "%b %Y", "%a %d %b", "%a %d %b", "%H:%M", "%H:%M"],
    "offset_formats": ["", "", "%Y", "%Y", "%d %b %Y", "%d %b %Y %H:%M"],
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show this. Without it they draw a figure only once pyplot is imported."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def check_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CarnetError(f"{path} does not name an image format. End it in .png, .svg or .pdf.")


def save(figure: Figure, path: Path) -> None:
    """Write `figure` in the format that `path`'s ending names."""
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=120)


def choose(panel: Panel, series: Any, usual: int = USUAL_SERIES) -> list[int]:
    """The positions of the named `series`, or else of the largest."""
    if series is None and len(panel.channels) <= usual:
        return [*range(len(panel.channels))]
    if series is None:
        values = panel.values
        seen = ~np.isnan(values.data[:, 0])
        owner, count = values.owner[seen], len(panel.channels)
        total = np.bincount(owner, np.abs(values.data[seen, 0]), count)
        size = total / np.maximum(np.bincount(owner, minlength=count), 1)
        return np.argsort(-size, kind="stable")[:usual].tolist()
    where = {name: position for position, name in enumerate(panel.channels)}
    single = isinstance(series, str) or not isinstance(series, Iterable)
    names = [_name(each, where) for each in ([series] if single else series)]
    if isinstance(series, tuple) and _name(series, where) in where:
        names = [_name(series, where)]
    if unknown := [name for name in names if name not in where]:
        raise CarnetError(f"There is no series {listed(unknown)}. Choose among {listed(where)}.")
    if not 0 < len(names) <= MOST_SERIES:
        raise CarnetError(f"A figure holds 1 to {MOST_SERIES} series, not {len(names):,}.")
    return [where[name] for name in names]


def draw_forecast(forecast: Forecast, asked: Uncertainty, series: Any = None) -> Figure:
    """A row for each series, with known inputs beneath it, or beneath all that share them."""
    panel, horizon = forecast.panel, forecast.mean.shape[1]
    # The days before and after a holiday need no lanes of their own.
    known = len(panel.columns.known) + bool(panel.columns.holidays)
    inputs = min(known, MOST_INPUTS)
    own_inputs = inputs and (len(panel.known.first) > 1 or not panel.aligned)
    shown = choose(panel, series, USUAL_SERIES // 2 if own_inputs else USUAL_SERIES)
    strips = [bool(own_inputs or (inputs and each == shown[-1])) for each in shown]
    heights = []
    for strip in strips:
        heights += [_SERIES_HEIGHT, *[_INPUT_HEIGHT * inputs] * strip]
    figure, rows = _rows(heights)
    bands = asked.bands(forecast.quantiles)
    for index, strip in zip(shown, strips, strict=True):
        axes, end = next(rows), int(panel.ends[index])
        earliest = int(panel.first[shown].min() if panel.aligned else panel.first[index])
        ticks = np.arange(max(end - max(4 * horizon, 48), earliest), end + horizon)
        times = _times(panel, ticks)
        _draw_values(axes, times[:-horizon], panel.at(index, ticks[:-horizon]), "history")
        own = {level: (low[index], high[index]) for level, (low, high) in bands.items()}
        _draw_window(axes, times[-horizon:], forecast.mean[index], own)
        _dress(axes, times, panel.channels[index])
        if np.isnan(forecast.mean[index]).all():
            axes.text(0.5, 0.5, "no values, so no forecast", transform=axes.transAxes, ha="center")
        if strip:
            axes.tick_params(labelbottom=False)
            axes.xaxis.offsetText.set_visible(False)
            _draw_inputs(next(rows), panel, times, panel.known.at(index, ticks)[:, :inputs])
    left_out = _left_out(len(shown), len(panel.channels), series)
    if inputs < known:
        left_out += f" The first {inputs} of {known:,} known inputs."
    return _finish(figure, left_out)


def draw_backtest(backtest: Backtest, series: Any = None) -> Figure:
    """A row for each series with its latest windows, and one for the error at each step."""
    run, panel = backtest.windows, backtest.windows.panel
    shown, horizon = choose(panel, series, USUAL_SERIES - 2), run.mean.shape[-1]
    figure, rows = _rows([_SERIES_HEIGHT] * (len(shown) + (horizon > 1)))
    bands = Uncertainty(backtest.levels).bands(run.quantiles)
    for index in shown:
        axes, origins = next(rows), run.origins[:, index]
        windows = [len(origins) - 1]  # the latest that do not overlap
        for window in reversed(range(len(origins))):
            apart = origins[window] + horizon <= origins[windows[-1]]
            if apart and origins[-1] + horizon - origins[window] <= _BACKTEST_STEPS:
                windows.append(window)
        ticks = np.arange(origins[windows[-1]] - horizon, origins[-1] + horizon)
        times = _times(panel, ticks)
        _draw_values(axes, times, panel.at(index, ticks), "actual")
        for window in windows:
            steps = times[origins[window] - ticks[0] :][:horizon]
            own = {
                level: (lo[window, index], hi[window, index]) for level, (lo, hi) in bands.items()
            }
            _draw_window(axes, steps, run.mean[window, index], own)
        _dress(axes, times, panel.channels[index])
        if count := backtest.errors[0].count[index].sum():
            ours, theirs = (
                readable(each.absolute[index].sum() / count) for each in backtest.errors
            )
            axes.set_title(f"MAE {ours}, baseline {theirs}", loc="right", size=9, color=_FAINT)
    if horizon > 1:
        _draw_errors(next(rows), backtest)
    return _finish(figure, _left_out(len(shown), len(panel.channels), series))


def _rows(heights: list[float]) -> tuple[Figure, Iterator[Axes]]:
    figure = _Figure(figsize=(11, 0.9 + 1.15 * sum(heights)), layout="constrained")
    return figure, iter(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])


def _draw_errors(axes: Axes, backtest: Backtest) -> None:
    by_step, label = backtest.metrics_by_step, f"baseline: {backtest.baseline}"
    axes.plot(by_step["mae"], color=_FORECAST, marker=".")
    axes.plot(by_step["baseline_mae"], color=_INPUT, marker=".", linewidth=1, label=label)
    _dress(axes, by_step.index.to_numpy(), "MAE at each step ahead, over all windows and series")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _draw_values(axes: Axes, times: np.ndarray, values: np.ndarray, label: str) -> None:
    seen = np.pad(~np.isnan(values), 1)
    alone = (~seen[:-2] & ~seen[2:]).tolist()  # no line reaches these
    axes.plot(times, values, color=_DATA, linewidth=1, marker=".", markevery=alone, label=label)


def _draw_window(
    axes: Axes, times: np.ndarray, mean: np.ndarray, bands: Mapping[float, tuple[Any, Any]]
) -> None:
    marker = "." if len(mean) < 4 else None
    axes.plot(times, mean, color=_FORECAST, linewidth=1.4, marker=marker, label="forecast")
    for rank, (level, (low, high)) in enumerate(sorted(bands.items())):
        style: dict[str, Any] = {"alpha": 0.25 / (1 + rank), "label": f"{level:g}% band"}
        axes.fill_between(
            times, low, high, color=_FORECAST, linewidth=6 * (len(mean) == 1), **style
        )


def _draw_inputs(axes: Axes, panel: Panel, times: np.ndarray, values: np.ndarray) -> None:
    """Each known input of `values` [steps, inputs] in a lane of its own, scaled to fill it."""
    columns = panel.known_columns[: values.shape[1]]
    axes.set_yticks(-np.arange(len(columns)) + 0.35)
    names = []
    for lane, (column, own) in enumerate(zip(columns, values.T, strict=True)):
        low, high = np.fmin.reduce(own), np.fmax.reduce(own)
        flag = column.categories is not None or np.isin(own[~np.isnan(own)], (0, 1)).all()
        low = 0 if flag else low
        height = 0.7 * (own - low) / (high - low or 1) - lane
        axes.plot(times, height, color=_INPUT, linewidth=1, drawstyle="steps-mid" if flag else None)
        if flag:
            axes.fill_between(
                times, -lane, height, step="mid", color=_INPUT, alpha=0.2, linewidth=0
            )
        else:
            span = f" {readable(low)} to {readable(high)}"
            place = axes.get_yaxis_transform()
            axes.text(1, 0.35 - lane, span, transform=place, va="center", size=8, color=_FAINT)
        names.append(lettering(column.name, 18))
    axes.set_yticklabels([text for text, _ in names])
    for label, (_, style) in zip(axes.get_yticklabels(), names, strict=True):
        label.set(**style)
    _dress(axes, times)
    axes.set_ylim(0.85 - len(columns), 0.85)
    axes.spines["left"].set_visible(False)
    axes.tick_params("y", length=0, labelsize=8)


def _dress(axes: Axes, times: np.ndarray, title: str | None = None) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.xaxis.offsetText.set_fontsize(9)
    if len(times) > 1:
        margin = (times[-1] - times[0]) / 100
        axes.set_xlim(times[0] - margin, times[-1] + margin)
    if times.dtype.kind == "M":
        # Round days start anew each month, which would print the 1st on top of the 29th.
        by_day = 7 < (times[-1] - times[0]) / np.timedelta64(1, "D") < 70
        locator = dates.AutoDateLocator(interval_multiples=not by_day)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, **_DATES))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if title is not None:
        text, style = lettering(title, 80)
        axes.set_title(text, loc="left", size=10, **style)


def _finish(figure: Figure, caption: str) -> Figure:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    where: Any = "outside upper left"
    figure.legend(entries.values(), entries, loc=where, ncols=6, frameon=False, fontsize=9)
    if caption:
        figure.supxlabel(caption.strip(), size=9, color=_DATA)
    return figure


def _left_out(shown: int, count: int, series: Any) -> str:
    if shown >= count:
        return ""
    which = f"The {shown} largest" if series is None else f"{shown}"
    return f"{which} of {count:,} series; {count - shown:,} left out."


def _name(label: Any, names: Mapping[str, int]) -> str:
    """A series with several ids is named by them all."""
    several = isinstance(label, tuple) and str(label) not in names
    return "/".join(map(str, label)) if several else str(label)


def _times(panel: Panel, ticks: np.ndarray) -> np.ndarray:
    """The stamps of `ticks` by the data's own wall clock."""
    stamps = panel.stamps(ticks)
    return (stamps.tz_localize(None) if getattr(stamps, "tz", None) else stamps).to_numpy()
