"""The grouped 1×1 product of multi-head core aggregation, forward and backward.

A tile of output columns covers as many heads as fit, and multiplies just their inputs by a
block-diagonal weight tile. Heads narrower than a tensor-core tile therefore share one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import jit, kernel, tl
from carnet.kernels.linear import Activation, activate, activate_twin, allocate
from carnet.kernels.product import (
    grid_for,
    lanes,
    load_vector,
    locate,
    multiply,
    store_tile,
    strided,
)
from carnet.kernels.tiles import tile_for


def _twin(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
) -> Activation:
    """Map each head's slice of contiguous `x` by `weight` [heads, outputs, inputs], any strides.

    The options are those of `linear`.
    """
    heads, outputs, inputs = weight.shape
    by_head = torch.bmm(x.view(-1, heads, inputs).transpose(0, 1), weight.mT)
    total = by_head.transpose(0, 1).reshape(len(x), heads * outputs).contiguous()
    return activate_twin(total if bias is None else total.add_(bias), gelu, keep, slope_at)


@jit
def _block_diagonal(source: tl.tuple, depth: tl.tensor, stop: tl.tensor) -> tl.tensor:
    start, live, stride, head, inputs = source
    inside = live[:, None] & (head[:, None] == (depth // inputs)[None, :])
    return tl.load(start[:, None] + (depth % inputs * stride)[None, :], inside, 0.0)


@kernel
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slope_at: tl.tensor,
    out: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    N: tl.constexpr = HEADS * OUTPUTS
    DTYPE: tl.constexpr = x.dtype.element_ty
    row, column = locate(N, BM, BN)
    head = column // OUTPUTS
    start = tl.min(head) * INPUTS
    stop = tl.minimum(tl.max(head) + 1, HEADS) * INPUTS
    left = lanes(x, row, rows, HEADS * INPUTS, 1)
    columns = weight + head * HEAD_STRIDE + column % OUTPUTS * N_STRIDE
    right = (columns, column < N, K_STRIDE, head, INPUTS)
    total = tl.zeros((BM, BN), tl.float32)
    total = multiply(total, strided, left, _block_diagonal, right, start, stop, BK, DTYPE)
    if bias is not None:
        total += load_vector(bias, column, N)
    total = activate(total, before, slope_at, row, rows, column, N, GELU, DTYPE)
    store_tile(out, N, row, rows, column, N, total)


def _launcher(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    keep: bool = False,
    slope_at: Tensor | None = None,
) -> Activation:
    rows, (heads, outputs, inputs) = len(x), weight.shape
    result = allocate(x, rows, heads * outputs, keep)
    tile = tile_for("product", rows, x.dtype, heads * outputs, heads * inputs)
    launch(
        _grouped,
        grid_for(tile, rows, heads * outputs),
        *(x, weight, bias, slope_at, *result, rows, *weight.shape, *weight.stride()),
        GELU=gelu,
        **tile._asdict(),
    )
    return result


grouped = Operation(_launcher, _twin)
