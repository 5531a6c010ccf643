"""Back through the first product of core aggregation, whose input is GELU([Z', X])."""

from __future__ import annotations

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import kernel, tl
from carnet.kernels.linear import activate_twin, rows_of
from carnet.kernels.noise import Dropout, drop, drop_twin, dropout_arguments, mask_twin
from carnet.kernels.product import (
    gelu_slope,
    grid_for,
    lanes,
    locate,
    reads_early,
    rounded,
    store_tile,
    strided,
    weighted,
)
from carnet.kernels.tiles import tile_for


def _twin(
    d_out: Tensor,
    weight: Tensor,
    projected: Tensor,
    x: Tensor,
    d_x: Tensor,
    index: Tensor | None,
    dropout: Dropout | None,
) -> Tensor:
    """Return the gradient of `projected`, which is Z', and add that of `x` to `d_x` [B·C, d].

    `weight` is [d, 2d]. With `index`, row m belongs to row `index[m]` of `d_x`: no number is there
    twice, and -1 adds nothing. `dropout` is that of `d_x`'s rows.
    """
    of_cycle, own = weight.chunk(2, 1)
    share = activate_twin(d_out @ own, False, False, x).out
    if index is None:
        d_x += drop_twin(share, dropout)
    else:
        rows, share = index.clamp(min=0).long(), share.mul_(index[:, None] >= 0)
        if dropout:
            share.mul_(mask_twin(d_x, dropout).index_select(0, rows)).mul_(dropout.boost)
        d_x.index_add_(0, rows, share)
    return activate_twin(d_out @ of_cycle, False, False, projected).out


@kernel
def _condition_backward(
    d_out: tl.tensor,
    weight: tl.tensor,
    projected: tl.tensor,
    x: tl.tensor,
    d_x: tl.tensor,
    index: tl.tensor,
    d_projected: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    state: tl.tensor,
    site: tl.tensor,
    first_sample: tl.tensor,
    first_channel: tl.tensor,
    THRESHOLD: tl.constexpr,
    BOOST: tl.constexpr,
    D: tl.constexpr,
    EARLY: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = d_out.dtype.element_ty
    row, column = locate(D, BM, BN)
    half = tl.program_id(1)
    right = lanes(weight + half * D, column, D, 1, 2 * D)
    inputs = lanes(tl.where(half == 0, projected, x), row, rows, D, 1)
    if EARLY:
        slope_at = strided(inputs, column, D)
    total = weighted(lanes(d_out, row, rows, D, 1), right, D, BK)
    if not EARLY:
        slope_at = strided(inputs, column, D)
    total = rounded(total, DTYPE) * gelu_slope(slope_at.to(tl.float32), DTYPE)
    if half == 0:
        store_tile(d_projected, D, row, rows, column, D, total)
    else:
        start, live, _ = rows_of(d_x, index, row, rows, D)
        if index is not None:
            row = tl.load(index + row, live, 0)
        total = drop(
            total, row, column, channels, state, site, first_sample, first_channel, THRESHOLD, BOOST
        )
        at, inside = start[:, None] + column[None, :], live[:, None] & (column < D)[None, :]
        tl.store(at, (tl.load(at, inside).to(tl.float32) + total).to(DTYPE), inside)


def _launcher(
    d_out: Tensor,
    weight: Tensor,
    projected: Tensor,
    x: Tensor,
    d_x: Tensor,
    index: Tensor | None,
    dropout: Dropout | None,
) -> Tensor:
    rows, width = d_out.shape
    d_projected = torch.empty_like(d_out)
    tile = tile_for("sloped", 2 * rows, d_out.dtype, width, width)
    launch(
        _condition_backward,
        (*grid_for(tile, rows, width), 2),
        *(d_out, weight, projected, x, d_x, index, d_projected, rows),
        channels=dropout.channels if dropout else None,
        **dropout_arguments(dropout),
        D=width,
        EARLY=reads_early(tile),
        **tile,
    )
    return d_projected


condition_backward = Operation(_launcher, _twin)
