"""Covariates as a network's inputs, and the past ones that run ahead of the series."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from carnet.data import Covariate, Panel, Ragged
from carnet.data.notes import listed
from carnet.forecasting.inputs.layout import Layout, Lead

_NUMBER, _BENT = -1, -2
_CATEGORIES = 24  # of a column, the most frequent get an input each
_SAMPLE = 10_000  # cells on which leads are sought
_LONGEST_LEAD = 96
_MOST_INFLATION = 0.2  # the share by which the gaps of a known column may raise a forecast


@dataclass(frozen=True)
class Coding:
    """How covariates become inputs [K]: numbers standardised, and a flag for each category."""

    source: np.ndarray  # the column that each input is made from
    category: np.ndarray  # the code that it flags, or _NUMBER, or _BENT for a number's bend
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def measure(cls, track: Ragged, columns: tuple[Covariate, ...], bend: bool = False) -> "Coding":
        """A column that never moved can teach nothing, and gets no input.

        With `bend`, a measure such as a temperature gets a second one, which rises on both sides.
        """
        inputs = []
        for source, column in enumerate(columns):
            values = track.data[:, source]
            values = values[np.isfinite(values)]
            if not len(values) or values.min() == values.max():
                continue
            if column.categories is None:
                low, high = np.quantile(values, [0.001, 0.999], method="nearest")
                values = values.clip(low, high) if high > low else values
                inputs.append(
                    (source, _NUMBER, values.mean(), max(values.std(), np.ptp(values) / 8))
                )
                if bend and len(np.unique(values[:: 1 + len(values) // 10_000])) > 8:
                    inputs.append((source, _BENT, *inputs[-1][2:]))
                continue
            shares = np.bincount(values.astype(int)) / len(values)
            frequent = np.argsort(-shares, kind="stable")[1 : _CATEGORIES + 1]
            inputs += [(source, code, shares[code], 0.4) for code in frequent if shares[code]]
        source, category, mean, deviation = np.array(inputs, float).reshape(-1, 4).T.copy()
        return cls(source.astype(np.int64), category, mean, deviation)

    @classmethod
    def none(cls) -> "Coding":
        return cls.measure(Ragged.none(), ())

    @property
    def width(self) -> int:
        return len(self.source)

    def __call__(self, columns: Tensor) -> Tensor:
        """[cells, K] float32 from the float64 `columns`. What is missing lies at its mean."""
        source, category, mean, deviation = (
            torch.tensor(array, device=columns.device) for array in vars(self).values()
        )
        values = columns.index_select(1, source)
        values = torch.where(category < 0, values, (values == category).double())
        values = ((values - mean) / deviation).float().nan_to_num(0.0).clamp(-8, 8)
        return torch.where(category == _BENT, 2 * (1 + values * values).sqrt() - 2.7, values)


def without_telltales(panel: Panel, notes: list[str]) -> Panel:
    """`panel` with no values in the known columns whose gaps give the series' zeros away.

    A gap is filled from the past. If a column is given only on days with a sale, each change in it
    promises one, and a future that is given for every day would promise too many.
    """
    values, known = panel.values, panel.known
    seen = ~np.isnan(values.data[:, 0])
    zero, telltales = values.data[seen, 0] == 0, []
    if not (panel.columns.known and zero.any()):
        return panel
    cells, inside = known.locate(values.owner[seen], values.ticks[seen])
    for index in range(len(panel.columns.known)):
        column = known.data[cells, index]
        given = inside & ~np.isnan(column)
        if 1 < given.sum() < len(given):
            hidden_zeros = zero[~given].sum() - zero[given].mean() * (~given).sum()
            changes = np.mean(np.diff(column[given]) != 0)
            telltales += [index] * bool(changes * hidden_zeros > _MOST_INFLATION * given.sum())
    if not telltales:
        return panel
    notes.append(
        f"Did not learn from {listed(panel.columns.known[each] for each in telltales)}: the values "
        "are missing where the series are zero, which would make forecasts too high. Give them "
        "for those steps too."
    )
    data = known.data.copy()
    data[:, telltales] = np.nan
    return replace(panel, known=replace(known, data=data))


def find_leads(panel: Panel, coding: Coding, layout: Layout) -> tuple[Lead, ...]:
    """The past inputs whose changes clearly come some rows before those of the series."""
    cells = np.arange(0, len(panel.values.data), 1 + len(panel.values.data) // _SAMPLE)
    series, ticks = panel.values.owner[cells, None], panel.values.ticks[cells, None]
    longest = min(max(2 * layout.horizon, 24), _LONGEST_LEAD, layout.lookback // 2)
    season = layout.near[0].steps if layout.near else 0

    def changes(track: Ragged, lags: int) -> np.ndarray:
        """[cells, lags, 1]: the signs of the changes, less those of a season before."""
        rows = ticks - np.arange(lags + 1)
        values = track.at(series, rows) - (track.at(series, rows - season) if season else 0)
        return np.nan_to_num(np.sign(np.diff(values, axis=1)))

    own, leads = changes(panel.values, 1)[:, 0, 0], []
    for index in np.flatnonzero(coding.category == _NUMBER):
        column = replace(panel.past, data=panel.past.data[:, [coding.source[index]]])
        other = changes(column, longest + 1)[..., 0]
        counts = np.maximum(np.abs(own) @ np.abs(other), 1)
        agreement = np.abs(own @ other) / counts
        lag = int(agreement.argmax())
        if lag and agreement[lag] > max(5.5 / np.sqrt(counts[lag]), 0.1):
            values = np.nan_to_num(column.data[:, 0] - coding.mean[index]) / coding.deviation[index]
            persistence = np.clip(values[1:] @ values[:-1] / (values @ values), 0, 1)
            leads.append(Lead(int(index), lag, float(persistence)))
    return tuple(leads)
