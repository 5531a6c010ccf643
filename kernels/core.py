"""Back from the redistribution to the core, and on through the draw that made it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import begin, cdiv, kernel, power_of_two, tl
from carnet.kernels.pool import sample_backward_twin
from carnet.kernels.product import lanes, load_tile, store_tile
from carnet.kernels.sums import lane_sums, share_of
from carnet.kernels.tiles import PROGRAMS

MOST_CHANNELS = 1024  # that one program sums. More are first summed in parts, by many programs


class CoreGradients(NamedTuple):
    share: Tensor  # [B, d], of the core's share in the redistribution
    pooled: Tensor  # [B, k] of the core or, given places, [B · each, k] of theta


def _twin(
    d_hidden: Tensor, weight: Tensor, batch: int, places: Tensor | None = None, each: int = 1
) -> CoreGradients:
    """The core enters all of a sample's rows of `d_hidden` [B·C, d] through `weight` [d, k].

    With `places` [B, k], each feature's gradient goes on to that one of its sample's `each` rows.
    """
    d_share = d_hidden.view(batch, -1, d_hidden.shape[1]).sum(1)
    d_core = d_share @ weight
    if places is None:
        return CoreGradients(d_share, d_core)
    return CoreGradients(d_share, sample_backward_twin(d_core, places, each).flatten(0, 1))


@kernel
def _channel_sums(
    x: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    part = tl.program_id(0)
    column = tl.program_id(1) * BD + tl.arange(0, BD)
    own = lanes(x + (part // splits).to(tl.int64) * channels * D, column, D, 1, D)
    start, stop = share_of(channels, part % splits, splits, BK)
    tl.store(out + part.to(tl.int64) * D + column, lane_sums(own, start, stop, BK), column < D)


@kernel
def _core_backward(
    d_hidden: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    d_share: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    each: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BD: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    begin()
    sample = tl.program_id(0).to(tl.int64)
    feature = tl.program_id(1) * BN + tl.arange(0, BN)
    d_core = tl.zeros((BN,), tl.float32)
    for first in range(0, D, BD):
        column = first + tl.arange(0, BD)
        tile = load_tile(weight, STRIDE, column, D, feature, K)
        sums = lane_sums(lanes(d_hidden + sample * channels * D, column, D, 1, D), 0, channels, BK)
        written = (column < D) & (tl.program_id(1) == 0)
        tl.store(d_share + sample * D + column, sums.to(d_share.dtype.element_ty), written)
        d_core += tl.sum(tile * sums[:, None], 0)
    place = tl.zeros((BN,), tl.int32)
    if places is not None:
        place = tl.load(places + sample * K + feature, feature < K)
    for first in range(0, each, 64):
        row = first + tl.arange(0, 64)
        spread = tl.where(row[:, None] == place[None, :], d_core[None, :], 0.0)
        store_tile(out + sample * each * K, K, row, each, feature, K, spread)


def _launcher(
    d_hidden: Tensor, weight: Tensor, batch: int, places: Tensor | None = None, each: int = 1
) -> CoreGradients:
    channels, (width, core) = len(d_hidden) // batch, weight.shape
    result = CoreGradients(d_hidden.new_empty(batch, width), d_hidden.new_empty(batch * each, core))
    if channels > MOST_CHANNELS:
        across = cdiv(width, 64)
        splits = max(2, min(channels // 256, cdiv(2 * PROGRAMS, batch * across)))
        parts = d_hidden.new_empty(batch * splits, width, dtype=torch.float32)
        grid = (batch * splits, across)
        launch(_channel_sums, grid, d_hidden, parts, channels, splits, width, BD=64, BK=64)
        d_hidden, channels = parts, splits
    launch(
        _core_backward,
        (batch, cdiv(core, 32)),
        *(d_hidden, weight, places, *result, channels, each, width, core, weight.stride(0)),
        BD=min(256, power_of_two(width)),
        BN=32,
        BK=32,
        num_warps=8,
    )
    return result


core_backward = Operation(_launcher, _twin)
