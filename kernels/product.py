"""What the Triton kernels share: the tile loop, its plain loaders, and GELU.

A loader takes a tuple that describes its lanes (the rows or columns of the output tile) and returns
their [lanes, depth] slice, with zeros outside the operand.
"""

from __future__ import annotations

from carnet.kernels.language import cdiv, jit, tl


def grid_for(tile: dict[str, int], rows: int, width: int) -> tuple[int]:
    """The grid that `locate` reads."""
    return (cdiv(rows, tile["BM"]) * cdiv(width, tile["BN"]),)


def reads_early(tile: dict[str, int]) -> bool:
    """Whether there are registers to load an epilogue's operands while the product runs."""
    return tile["BM"] * tile["BN"] <= 32 * 32 * tile["num_warps"]


@jit
def locate(N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """This program's rows and columns. Neighbours share rows, which then come from the cache."""
    across: tl.constexpr = (N + BN - 1) // BN
    row = tl.program_id(0) // across * BM + tl.arange(0, BM)
    column = tl.program_id(0) % across * BN + tl.arange(0, BN)
    return row, column


@jit
def lanes(
    base: tl.tensor, lane: tl.tensor, count: tl.tensor, stride: tl.tensor, depth_stride: tl.tensor
) -> tl.tuple:
    """Describe the lanes `lane` of a strided matrix with `count` of them."""
    return base + lane.to(tl.int64) * stride, lane < count, depth_stride


@jit
def strided(source: tl.tuple, depth: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The loader for `lanes`."""
    start, live, stride = source
    at = start[:, None] + (depth.to(tl.int64) * stride)[None, :]
    return tl.load(at, live[:, None] & (depth < stop)[None, :], 0.0)


@jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The fp32 tile `total` plus a · bᵀ, multiplied in DTYPE.

    A loop in which `a` is computed, and not just loaded, must have `num_stages=1`. Hopper reads
    such an operand from registers, and a pipelined loop overwrites them too soon.
    checking/hazard.py finds that.
    """
    a, b = a.to(DTYPE), tl.trans(b.to(DTYPE))
    if DTYPE.is_fp32():
        # One chain of roundings over the whole depth would err more than stock PyTorch, so each
        # block is summed apart. The compiler would fold a plain `+` back into the chain.
        total = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(a, b, total)
    return total


@jit
def multiply(
    total: tl.tensor,
    left: tl.tuple,
    RIGHT: tl.constexpr,
    right: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Add left · rightᵀ over the depths from `start` to `stop` to the fp32 tile `total`."""
    for first in range(start, stop, BK):
        depth = first + tl.arange(0, BK)
        total = add_product(total, strided(left, depth, stop), RIGHT(right, depth, stop), DTYPE)
    return total


@jit
def weighted(left: tl.tuple, weight: tl.tuple, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """The tile of left · weightᵀ, in the dtype of `weight` (from `lanes`) with fp32 sums."""
    total = tl.zeros((left[1].shape[0], weight[1].shape[0]), tl.float32)
    return multiply(total, left, strided, weight, 0, K, BK, weight[0].dtype.element_ty)


@jit
def load_vector(base: tl.tensor, column: tl.tensor, N: tl.tensor) -> tl.tensor:
    """A bias or a gain as an fp32 row."""
    return tl.load(base + column, column < N, 0.0).to(tl.float32)[None, :]


@jit
def load_tile(
    base: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    """An fp32 tile of a matrix with contiguous rows, with zeros outside it."""
    return strided(lanes(base, row, rows, stride, 1), column, N).to(tl.float32)


@jit
def store_tile(
    base: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
) -> None:
    at = base + row.to(tl.int64)[:, None] * stride + column[None, :]
    tl.store(at, tile.to(base.dtype.element_ty), (row < rows)[:, None] & (column < N)[None, :])


@jit
def rounded(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The fp32 `tile` of a product as DTYPE holds it, which is also what the twins go on with.

    Triton then moves the tile out of the product's layout once, at half the size, and not each
    operand of the epilogue into it.
    """
    return tile.to(DTYPE).to(tl.float32)


@jit
def chosen(values: tl.tuple, FIRSTS: tl.constexpr) -> tl.tensor:
    """The value for this program's job, where job i has the programs from `FIRSTS[i]` on."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(tl.program_id(0) >= FIRSTS[i], values[i], value)
    return value


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@jit
def gelu(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """GELU of fp32 `x` for a result in DTYPE.

    erf would add two fifths to a kernel's time. The tanh form is within 5e-4 of it, less than bf16
    rounds away, so bf16 takes the hardware's tanh.
    """
    if DTYPE.is_bf16():
        signed = _tanh(x * (0.7978845608028654 + 0.035677408136300125 * x * x))
    else:
        signed = tl.erf(x * 0.7071067811865476)
    return 0.5 * x * (1 + signed)


@jit
def gelu_slope(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The derivative of `gelu`."""
    if DTYPE.is_bf16():
        signed = _tanh(x * (0.7978845608028654 + 0.035677408136300125 * x * x))
        density = (1 - signed * signed) * (0.3989422804014327 + 0.05351611220445019 * x * x)
    else:
        signed = tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return 0.5 * (1 + signed) + x * density
