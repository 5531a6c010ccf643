"""Back from the redistribution to the core, and on through the draw that made it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, kernel, tl
from carnet.kernels.pool import sample_backward_twin
from carnet.kernels.product import lanes, multiply, store_tile, strided
from carnet.kernels.sums import lane_sums, share_of
from carnet.kernels.tiles import WARPS, cut, tile_for

MOST_CHANNELS = 32  # that one program sums. More are first summed in parts, by many programs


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
    part = tl.program_id(0)
    column = tl.program_id(1) * BD + tl.arange(0, BD)
    own = lanes(x + (part // splits).to(tl.int64) * channels * D, column, D, 1, D)
    start, stop = share_of(channels, part % splits, splits, BK)
    sums = lane_sums(own, start, stop, BK).to(out.dtype.element_ty)
    tl.store(out + part.to(tl.int64) * D + column, sums, column < D)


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
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # Of a sample's programs, the first take features of the core and the rest those of the share.
    DTYPE: tl.constexpr = d_hidden.dtype.element_ty
    ACROSS: tl.constexpr = (K + BN - 1) // BN
    sample, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d_hidden += sample * channels * D
    if part < ACROSS:
        feature, place = part * BN + tl.arange(0, BN), tl.zeros((BN,), tl.int32)
        if places is not None:
            place = tl.load(places + sample * K + feature, feature < K)
        right, total = lanes(weight, feature, K, 1, STRIDE), tl.zeros((BM, BN), tl.float32)
        for first in range(0, channels, BM):
            left = lanes(d_hidden, first + tl.arange(0, BM), channels, D, 1)
            total = multiply(total, left, strided, right, 0, D, BK, DTYPE)
        d_core = tl.sum(total, 0)
        for first in range(0, each, 64):
            row = first + tl.arange(0, 64)
            spread = tl.where(row[:, None] == place[None, :], d_core[None, :], 0.0)
            store_tile(out + sample * each * K, K, row, each, feature, K, spread)
    else:
        column = (part - ACROSS) * BD + tl.arange(0, BD)
        sums = lane_sums(lanes(d_hidden, column, D, 1, D), 0, channels, BM)
        tl.store(d_share + sample * D + column, sums.to(DTYPE), column < D)


def _launcher(
    d_hidden: Tensor, weight: Tensor, batch: int, places: Tensor | None = None, each: int = 1
) -> CoreGradients:
    channels, (width, core) = len(d_hidden) // batch, weight.shape
    result = CoreGradients(d_hidden.new_empty(batch, width), d_hidden.new_empty(batch * each, core))
    if channels > MOST_CHANNELS:
        columns = cut(512 // d_hidden.itemsize, width)  # that one warp loads at once
        across = cdiv(width, columns)
        splits = min(cdiv(channels, 16), cdiv(WARPS, batch * across))
        parts = d_hidden.new_empty(batch * splits, width)
        arguments = d_hidden, parts, channels, splits, width, columns
        launch(_channel_sums, (batch * splits, across), *arguments, BK=8, num_warps=1)
        d_hidden, channels = parts, splits
    tile = tile_for("product", 1, d_hidden.dtype, core, width) | {"BM": MOST_CHANNELS}
    launch(
        _core_backward,
        (batch, cdiv(core, tile["BN"]) + cdiv(width, 128)),
        *(d_hidden, weight, places, *result, channels, each, width, core, weight.stride(0)),
        BD=128,
        **tile,
    )
    return result


core_backward = Operation(_launcher, _twin)
