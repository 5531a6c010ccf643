"""Adam over one flat buffer, with the low-precision copy and the running average in one pass."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels.dispatch import Operation, launch
from carnet.kernels.language import cdiv, jit, kernel, tl

# The authors' 0.95 is a leftover of a One-Cycle scheduler that they build and never step.
BETAS = (0.95, 0.999)
EPSILON = 1e-8


class Moments(NamedTuple):
    """Adam's state. `step` is an int64 and `rate` an fp32 scalar, so a graph replays with both."""

    first: Tensor
    second: Tensor
    step: Tensor
    rate: Tensor


def _twin(
    weights: Tensor,
    gradient: Tensor,
    moments: Moments,
    copy: Tensor | None,
    average: Tensor | None,
    pull: float,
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


@jit
def _one_minus_exp(z: tl.tensor) -> tl.tensor:
    series = -z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z / 720)))))
    return tl.where(z > -0.25, series, 1 - tl.exp(z))  # the difference cancels near 0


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
    tl.store(first + at, m, live)
    tl.store(second + at, v, live)
    tl.store(weights + at, w, live)
    if copy is not None:
        tl.store(copy + at, w.to(copy.dtype.element_ty), live)
    if average is not None:
        old = tl.load(average + at, live, 0.0)
        tl.store(average + at, old + pull * (w - old), live)


def _launcher(
    weights: Tensor,
    gradient: Tensor,
    moments: Moments,
    copy: Tensor | None,
    average: Tensor | None,
    pull: float,
) -> None:
    launch(
        _adam,
        (cdiv(len(weights), 1024),),
        *(weights, gradient, *moments, copy, average, pull, len(weights)),
        *(BETAS, tuple(map(math.log, BETAS)), EPSILON),
        BN=1024,
    )


adam = Operation(_launcher, _twin)
