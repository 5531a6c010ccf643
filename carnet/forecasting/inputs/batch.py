"""Standardised series on a device, and the windows that members read from them.

Training, scoring and prediction all make a `Batch` here. Its tensors have the N windows on their
last axis, where a CPU's vector units and a GPU's threads both run along them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from carnet.forecasting.inputs.layout import NEIGHBOURS, Layout

COVARIATE_CELLS = 3400  # the most rows x columns of known inputs in one window
PAST_ROWS = 48  # of the inputs that have no known future


class Track(NamedTuple):
    """Series of unequal length, one after another. Their bounds are [S] int64."""

    data: Tensor  # [cells] or [cells, width] float32
    shift: Tensor  # a series' cell is its shift plus the tick
    first: Tensor  # the tick of its first cell
    end: Tensor  # the tick after its last

    def rows(self, series: Tensor, origin: Tensor, offsets: Tensor) -> Tensor:
        """[N, offsets, width]. The first and last rows stand in for those beyond them."""
        ticks = torch.minimum(origin[:, None] + offsets, self.end[series, None] - 1)
        cells = torch.maximum(ticks, self.first[series, None]) + self.shift[series, None]
        cells = cells.clamp(0, self.data.shape[0] - 1)
        return self.data.index_select(0, cells.flatten()).unflatten(0, cells.shape)


class Tracks(NamedTuple):
    """A panel as members see it."""

    values: Track  # NaN where missing
    known: Track | None
    past: Track | None
    landmarks: Tensor  # [3, S]: see `Scaler.landmarks`
    columns: Tensor  # [S]: each series' place among the fitted ones, or -1

    def tensors(self) -> list[Tensor]:
        return [tensor for track in (self.values, self.known, self.past) for tensor in track or ()]


class Cutoffs(NamedTuple):
    """B samples of c series each, as int64 [B, c]. The series of a sample inform each other."""

    series: Tensor
    origin: Tensor  # the tick of the first forecast step or, by the wall clock, its position
    position: Tensor  # its place in the calendar
    oldest: Tensor  # the most rows before it that may be read
    silent: Tensor  # the rows just before it that may not


class Seen(NamedTuple):
    values: Tensor  # 0 where nothing was observed
    seen: Tensor  # 1 or 0


class Batch(NamedTuple):
    """N = B x c windows, to be forecast at the S `steps` of the horizon."""

    window: Seen  # [T, N]
    distant: tuple[Seen, ...]  # for each distant season, [repeats, 2 * NEIGHBOURS + 1, S, N]
    known: Tensor | None  # [N, rows + horizon, K]
    past: Tensor | None  # [N, rows, P]
    zero: Tensor  # [N]: where the data's own zero lies
    floor: Tensor  # [N]: the same, or minus infinity
    steady: Tensor  # [N]: 1 for a constant, or else 0
    position: Tensor  # [B, c]
    columns: Tensor  # [c]
    steps: Tensor  # [S], from 0


def read(track: Track, series: Tensor, origin: Tensor, offsets: Tensor, bounds: Tensor) -> Seen:
    """The values [*offsets, N] at `origin + offsets`, for offsets within `bounds` [2, N]."""
    low = torch.maximum(bounds[0], track.first[series] - origin).float()
    high = torch.minimum(bounds[1], track.end[series] - origin).float()
    cells = (track.shift[series] + origin).int() + offsets.int()[..., None]
    cells = cells.clamp(0, track.data.shape[0] - 1)
    values = track.data.index_select(0, cells.flatten()).view(cells.shape)
    # Masks are made by arithmetic, which on a CPU is ten times as quick as `where`.
    at = offsets.float()[..., None]
    inside = torch.minimum(at - (low - 1), high - at).clamp(0, 1)
    seen = (values * 0 + inside).nan_to_num(0.0)
    return Seen(values.nan_to_num(0.0) * seen, seen)


def gather(tracks: Tracks, layout: Layout, cutoffs: Cutoffs, steps: Tensor) -> Batch:
    series, origin, device = cutoffs.series.flatten(), cutoffs.origin.flatten(), steps.device
    bounds = -torch.stack([cutoffs.oldest.flatten(), cutoffs.silent.flatten()])

    def span(first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=device)

    base = layout.near[-1].steps if layout.near else 1
    distant = []
    for season in layout.distant:
        # A step's own row, the rows a short season either side, its date, and what was latest then.
        around = [steps, steps - base, steps + base, steps + season.steps - round(season.exact)]
        around += [steps % base - base * back for back in range(1, NEIGHBOURS + 1)]
        lags = season.steps * (span(1, season.repeats + 1)[:, None, None] + steps // season.steps)
        distant.append(read(tracks.values, series, origin, torch.stack(around) - lags, bounds))

    width = len(layout.leads) + (0 if tracks.known is None else tracks.known.data.shape[1])
    offsets = span(-known_rows(layout, max(width, 1)), layout.horizon)
    known = (
        []
        if tracks.known is None
        else [tracks.known.rows(series, origin, offsets.clamp(min=-layout.lookback))]
    )
    past = None
    if tracks.past is not None:
        past = tracks.past.rows(series, origin, span(-min(PAST_ROWS, layout.lookback), 0))
        for column, lag, persistence in layout.leads:
            rows = tracks.past.rows(series, origin, (offsets - lag).clamp(-layout.lookback, -1))
            left = persistence ** (offsets - lag + 1).clamp(min=0).float()[:, None]
            known.append(torch.lerp(past.mean(1, keepdim=True), rows, left)[..., column, None])
    window = read(tracks.values, series, origin, span(-layout.window, 0), bounds)
    zero, negative, steady = tracks.landmarks[:, series]
    lifted = window.values[-layout.lookback :].amin(0) < negative
    return Batch(
        window=window,
        distant=tuple(distant),
        known=torch.cat(known, 2) if len(known) > 1 else next(iter(known), None),
        past=past,
        zero=zero,
        floor=zero.masked_fill(lifted, -torch.inf),
        steady=steady,
        position=cutoffs.position,
        columns=tracks.columns[cutoffs.series[0]],
        steps=steps,
    )


def silent_rows(seen: Tensor) -> Tensor:
    """How many rows [N] follow each window's last value."""
    rows = seen.shape[0]
    return rows - (seen * torch.arange(1, rows + 1, device=seen.device).float()[:, None]).amax(0)


def known_rows(layout: Layout, width: int) -> int:
    """How many of the window's rows the known inputs are read for: whole short seasons."""
    season = layout.near[0].steps if layout.near else 1
    rows = max(COVARIATE_CELLS // width // season, 2) * season
    return min(rows, layout.window)
