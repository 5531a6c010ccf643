"""Adam over one flat buffer, with the low-precision copy and the running average in one pass.

It ends a step, so it can also add up the loss and fetch the next batch's numbers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl
from carnet.kernels.product import lanes
from carnet.kernels.sums import lane_sums

# The authors' 0.95 is a leftover of a One-Cycle scheduler that they build and never step.
BETAS = (0.95, 0.999)
EPSILON = 1e-8

# A row of a schedule starts with these, and goes on with the numbers of its batch.
SEED, STEP, POSITION, ARRIVALS = range(4)


class Moments(NamedTuple):
    """Adam's state. `step` is an int64 and `rate` an fp32 scalar, so a graph replays with both."""

    first: Tensor
    second: Tensor
    step: Tensor
    rate: Tensor


class Progress(NamedTuple):
    """After the update, `totals` gains the sum of `parts`, and `current` moves on.

    Its STEP grows by one, and from POSITION on it becomes the schedule's next row. A row's POSITION
    is its own number, and its ARRIVALS, which the kernel counts in, is zero.
    """

    schedule: Tensor  # int64 [steps, n]; the first row follows the last
    current: Tensor  # [n], which `Moments.step` may be a view of
    parts: Tensor  # fp32 [any, m], with m at most 4
    totals: Tensor  # [m]


def _twin(
    weights: Tensor,
    gradient: Tensor,
    moments: Moments,
    copy: Tensor | None,
    average: Tensor | None,
    pull: float,
    progress: Progress | None = None,
) -> None:
    """Take update number `moments.step`, from 1, and move `average` by `pull` towards it."""
    torch._fused_adam_(  # what torch.optim.Adam(fused=True) calls, less its bookkeeping
        *([weights], [gradient], [moments.first], [moments.second], [], [moments.step.float()]),
        lr=moments.rate if weights.is_cuda else float(moments.rate),
        beta1=BETAS[0],
        beta2=BETAS[1],
        weight_decay=0.0,
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )
    if copy is not None:
        copy.copy_(weights)
    if average is not None:
        average.lerp_(weights, pull)
    if progress:
        schedule, current, parts, totals = progress
        totals += parts.sum(0)
        following = schedule.index_select(0, (current[POSITION, None] + 1) % len(schedule))
        current[POSITION:] = following[0, POSITION:]
        current[STEP] += 1


@jit
def _one_minus_exp(z: tl.tensor) -> tl.tensor:
    series = -z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z / 720)))))
    return tl.where(z > -0.25, series, 1 - tl.exp(z))  # the difference cancels near 0


@jit
def _advance(
    schedule: tl.tensor,
    current: tl.tensor,
    steps: tl.tensor,
    size: tl.tensor,
    FIELDS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Count this program as having read the step number. The last one to do so overwrites it."""
    tl.debug_barrier()
    STEP, POSITION, ARRIVALS = FIELDS[0], FIELDS[1], FIELDS[2]  # Triton 3.6 cannot unpack it
    if tl.atomic_add(current + ARRIVALS, 1) == tl.num_programs(0) - 1:
        step, position = tl.load(current + STEP), tl.load(current + POSITION)
        tl.debug_barrier()
        tl.store(current + STEP, step + 1)
        following = schedule + (position + 1) % steps * size
        for first in range(POSITION, size, BN):
            at = first + tl.arange(0, BN)
            tl.store(current + at, tl.load(following + at, at < size), at < size)


@kernel
def _adam(
    weights: tl.tensor,
    gradient: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    step: tl.tensor,
    rate: tl.tensor,
    copy: tl.tensor,
    average: tl.tensor,
    pull: tl.tensor,
    count: tl.tensor,
    schedule: tl.tensor,
    current: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    steps: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    TOTALS: tl.constexpr,
    FIELDS: tl.constexpr,
    BETAS: tl.constexpr,
    LOG_BETAS: tl.constexpr,
    EPSILON: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    live = at < count
    g = tl.load(gradient + at, live, 0.0)
    m = BETAS[0] * tl.load(first + at, live, 0.0) + (1 - BETAS[0]) * g
    v = BETAS[1] * tl.load(second + at, live, 0.0) + (1 - BETAS[1]) * g * g
    t = tl.load(step).to(tl.float32)
    stride = tl.load(rate) / _one_minus_exp(t * LOG_BETAS[0])
    spread = tl.sqrt_rn(v / _one_minus_exp(t * LOG_BETAS[1])) + EPSILON
    w = tl.load(weights + at, live, 0.0) - stride * m / spread
    if schedule is not None:
        _advance(schedule, current, steps, size, FIELDS, 128)
    tl.store(first + at, m, live)
    tl.store(second + at, v, live)
    tl.store(weights + at, w, live)
    if copy is not None:
        tl.store(copy + at, w.to(copy.dtype.element_ty), live)
    if average is not None:
        old = tl.load(average + at, live, 0.0)
        tl.store(average + at, old + pull * (w - old), live)
    if totals is not None:  # noqa: SIM102 (one test is made by the compiler, one by the program)
        if tl.program_id(0) == 0:
            column = tl.arange(0, 4)
            sums = lane_sums(lanes(parts, column, TOTALS, 1, TOTALS), 0, rows, BN // 4)
            sums += tl.load(totals + column, column < TOTALS)
            tl.store(totals + column, sums, column < TOTALS)


def _launcher(
    weights: Tensor,
    gradient: Tensor,
    moments: Moments,
    copy: Tensor | None,
    average: Tensor | None,
    pull: float,
    progress: Progress | None = None,
) -> None:
    sizes = (*progress.schedule.shape, *progress.parts.shape) if progress else (None,) * 4
    launch(
        _adam,
        (cdiv(len(weights), 1024),),
        *(weights, gradient, *moments, copy, average, pull, len(weights)),
        *(*(progress or (None,) * 4), *sizes, (STEP, POSITION, ARRIVALS)),
        *(BETAS, tuple(map(math.log, BETAS)), EPSILON),
        BN=1024,
    )


adam = Operation(_launcher, _twin)
