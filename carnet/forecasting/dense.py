"""A fitted model as one module of plain tensors, which ONNX can hold."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from carnet.data import MARKERS
from carnet.forecasting.inputs.batch import Cutoffs, Track, Tracks
from carnet.forecasting.inputs.covariates import Coding
from carnet.forecasting.inputs.scaling import standardise, wild
from carnet.forecasting.pipeline import restore
from carnet.forecasting.state import State


class Dense(nn.Module):
    """The mean forecast [B, horizon, targets] for windows of all of a `state`'s series.

    `values` [B, rows, S] is float64 in the data's units, with NaN where missing, and `position` [B]
    is that of the first forecast step. `known` [B, rows + horizon, S or 1, K] and `past`
    [B, rows, S or 1, P] hold the covariates, with categories as their codes.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self.pipeline, roster = state.pipeline, state.roster
        scaler, count = roster.scaler, len(roster.columns)
        own = [
            np.full(count, pd.to_numeric(each, errors="coerce")) for each in state.recent.missing
        ]
        markers = np.vstack([np.where(scaler.markers, MARKERS, np.nan).T, *own])
        self.markers = nn.Buffer(torch.tensor(markers))
        self.scaling = nn.Buffer(torch.tensor(np.stack([scaler.mean, scaler.unit, scaler.limit])))
        self.landmarks = nn.Buffer(torch.tensor(scaler.landmarks()))
        self.columns = nn.Buffer(torch.tensor(roster.columns))
        groups = self.pipeline.groups(count)
        self.order, self.group = nn.Buffer(torch.tensor(groups.ravel())), groups.shape[1]
        self.targets = nn.Buffer(torch.tensor(np.flatnonzero(roster.targeted)))

    def forward(
        self,
        values: Tensor,
        position: Tensor,
        known: Tensor | None = None,
        past: Tensor | None = None,
    ) -> Tensor:
        pipeline, (samples, rows, count), (mean, unit, limit) = (
            self.pipeline,
            values.shape,
            self.scaling,
        )
        seen = values.abs() < torch.inf
        for marker in self.markers:
            seen = seen & (values != marker)
        series = torch.arange(samples * count, device=values.device)
        over = (seen & (values.abs() > limit)).mT.flatten()
        lone = wild(over, (series * rows)[:, None].expand(-1, rows).flatten())
        cells = standardise(values, mean, unit).where(seen, torch.nan).float().mT.flatten()

        def track(data: Tensor, length: int) -> Track:
            return Track(data, series * length, series * 0, series * 0 + length)

        def coded(columns: Tensor | None, coding: Coding) -> Track | None:
            if columns is None or not coding.width:
                return None
            flat = columns.expand(-1, -1, count, -1).transpose(1, 2).flatten(0, 2)
            return track(coding(flat), columns.shape[1])

        tracks = Tracks(
            track(cells.masked_fill(lone, torch.nan), rows),
            coded(known, pipeline.known),
            coded(past, pipeline.past),
            self.landmarks.repeat(1, samples),
            self.columns.repeat(samples),
        )
        series = series.view(samples, count).index_select(1, self.order).view(-1, self.group)
        position = position[:, None].expand(-1, self.order.shape[0]).reshape(-1, self.group)
        zero = series * 0
        found = pipeline(tracks, Cutoffs(series, zero + rows, position, zero + rows, zero))
        quantiles, floor = (each.unflatten(-1, (samples, -1))[..., :count] for each in found)
        forecast = pipeline.point(restore(quantiles, floor, mean, unit))
        return forecast.transpose(0, 1).index_select(2, self.targets)
