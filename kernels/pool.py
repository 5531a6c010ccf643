"""Stochastic pooling: reduce theta [B, C, k] over its channels to one core [B, k] per sample."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from carnet.kernels.noise import Noise, uniform


def sample_twin(theta: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """`sample` in PyTorch."""
    keys = uniform(noise, *theta.shape).to(_statistics_dtype(theta))
    keys.log_().neg_().log_().neg_().add_(theta)
    score, picks = _first_maximum(keys)
    core = theta.gather(1, picks[:, None]).squeeze(1)
    return core.contiguous(), score.contiguous(), picks.int().contiguous()


def expect_twin(theta: Tensor) -> tuple[Tensor, Tensor]:
    """`expect` in PyTorch."""
    wide = theta.to(_statistics_dtype(theta))
    peak = wide.amax(1)
    gaps = (wide - peak[:, None]).div_(math.log(2))  # A CPU's exp2 is twice as fast as its exp.
    weights = gaps.exp2()
    mass = weights.sum(1)
    core = peak + gaps.mul_(weights).sum(1) * math.log(2) / mass
    return core.to(theta.dtype).contiguous(), (peak + mass.log()).contiguous()


def sample_backward_twin(d_core: Tensor, picks: Tensor, channels: int) -> Tensor:
    """`sample_backward` in PyTorch."""
    batch, features = d_core.shape
    d_theta = d_core.new_zeros(batch, channels, features)
    return d_theta.scatter_(1, picks[:, None].long(), d_core[:, None])


def sample_backward_slots_twin(
    d_core: Tensor, picks: Tensor, channels: int
) -> tuple[Tensor, Tensor]:
    """`sample_backward_slots` in PyTorch."""
    batch, features = d_core.shape
    drawn = picks.long()
    rows = torch.arange(batch * features, dtype=torch.int32, device=picks.device).view_as(picks)
    slots = rows.new_full((batch, channels), -1)
    slots.scatter_reduce_(1, drawn, rows, "amin", include_self=False)
    first = slots.gather(1, drawn) - rows[:, :1]
    return sample_backward_twin(d_core, first, features), slots.flatten()


def expect_backward_twin(d_core: Tensor, theta: Tensor, core: Tensor, score: Tensor) -> Tensor:
    """`expect_backward` in PyTorch."""
    wide = theta.to(score.dtype)
    if core.dtype != score.dtype:
        core = _unrounded(core, score, *expect_twin(wide))
    d_theta = (wide - score[:, None]).exp_().mul_(d_core[:, None])
    return d_theta.mul_((wide - core[:, None]).add_(1)).to(theta.dtype).contiguous()


def _unrounded(core: Tensor, score: Tensor, own_core: Tensor, own_score: Tensor) -> Tensor:
    """Undo the rounding of a half-precision `core`, which would swamp `1 + theta - core`.

    `own_core` and `own_score` are `expect` again in fp32. Where the scores differ, theta is a
    shard of the channels that made `core`, and `core` stands.
    """
    return own_core.where(own_score.isclose(score, rtol=1e-6, atol=1e-6), core)


def _statistics_dtype(theta: Tensor) -> torch.dtype:
    return torch.promote_types(theta.dtype, torch.float32)


def _first_maximum(keys: Tensor) -> tuple[Tensor, Tensor]:
    """`keys.max(1)`, which on a CPU is ten times slower than channels-last max pooling."""
    if not keys.is_cpu:
        return keys.max(1)
    image = keys[:, :, None].permute(0, 3, 1, 2)
    values, indices = F.max_pool2d(image, (keys.shape[1], 1), return_indices=True)
    return values.flatten(1), indices.flatten(1)


sample = sample_twin
expect = expect_twin
sample_backward = sample_backward_twin
sample_backward_slots = sample_backward_slots_twin
expect_backward = expect_backward_twin


def implementation(device: torch.device) -> tuple[str, str]:
    """Name the code that pools tensors on `device`, and say why."""
    return "twin", "the CUDA extension is not built"
