"""Stochastic pooling: reduce theta [B, C, k] over its channels to one core [B, k] per sample.

Each operation runs `<name>_extension` (csrc/) where it can and `<name>_twin` (PyTorch) elsewhere.
Statistics are fp32, or float64 for float64. Every output is fresh and contiguous.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from carnet.errors import CarnetError
from carnet.kernels import extension
from carnet.kernels.dispatch import Operation, precise
from carnet.kernels.noise import Noise, uniform


def implementation(device: torch.device) -> tuple[str, str]:
    """Name the code that pools tensors on `device`, "cuda" or "twin", and say why."""
    if device.type != "cuda":
        state = extension.obstacle() or "the CUDA extension is built"
        return "twin", f"not a CUDA device ({state})"
    card = torch.cuda.current_device() if device.index is None else device.index
    obstacle = extension.obstacle(card)
    return ("twin", obstacle) if obstacle else ("cuda", "the CUDA extension runs on this card")


def sample_extension(theta: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """`sample` in CUDA."""
    splits, scratch, core, score = _reduction_buffers(theta)
    picks = torch.empty_like(core, dtype=torch.int32)
    arguments = theta.contiguous(), noise, splits, scratch, core, score, picks
    extension.launch("sample", theta, theta.shape[1], *arguments)
    return core, score, picks


def expect_extension(theta: Tensor) -> tuple[Tensor, Tensor]:
    """`expect` in CUDA."""
    splits, scratch, core, score = _reduction_buffers(theta)
    arguments = theta.contiguous(), splits, scratch, core, score
    extension.launch("expect", theta, theta.shape[1], *arguments)
    return core, score


def sample_backward_extension(d_core: Tensor, picks: Tensor, channels: int) -> Tensor:
    """`sample_backward` in CUDA."""
    batch, features = d_core.shape
    _check_sizes(batch, channels, features, picks)
    d_theta = d_core.new_empty(batch, channels, features)
    inputs = d_core.contiguous(), picks.int().contiguous()
    extension.launch("sample_backward", d_core, channels, *inputs, d_theta)
    return d_theta


def expect_backward_extension(d_core: Tensor, theta: Tensor, core: Tensor, score: Tensor) -> Tensor:
    """`expect_backward` in CUDA."""
    batch, channels, features = theta.shape
    _check_sizes(batch, channels, features, d_core, core, score)
    d_core, core = _unrounded(d_core, theta, core, score)
    d_theta = theta.new_empty(theta.shape)
    inputs = [x.contiguous() for x in (d_core.to(theta.dtype), theta, core.float(), score.float())]
    extension.launch("expect_backward", theta, channels, *inputs, d_theta)
    return d_theta


def sample_twin(theta: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """Draw one channel per sample and feature with probability softmax(theta).

    Returns, each [B, k]: the drawn theta; its score, theta plus Gumbel noise, by which shards can
    be merged; and its channel as int32. Ties go to the lowest channel, and NaN always wins.
    """
    keys = uniform(noise, *theta.shape).to(precise(theta.dtype))
    keys.log_().neg_().log_().neg_().add_(theta)
    score, picks = _first_maximum(keys)
    core = theta.gather(1, picks[:, None]).squeeze(1)
    return core.contiguous(), score.contiguous(), picks.int().contiguous()


def expect_twin(theta: Tensor) -> tuple[Tensor, Tensor]:
    """Return the expectation of `sample`'s core, and the logsumexp over channels as its score."""
    wide = theta.to(precise(theta.dtype))
    peak = wide.amax(1)
    gaps = (wide - peak[:, None]).div_(math.log(2))  # A CPU's exp2 is twice as fast as its exp.
    weights = gaps.exp2()
    mass = weights.sum(1)
    core = peak + gaps.mul_(weights).sum(1) * math.log(2) / mass
    return core.to(theta.dtype).contiguous(), (peak + mass.log()).contiguous()


def sample_backward_twin(d_core: Tensor, picks: Tensor, channels: int) -> Tensor:
    """Return d_theta [B, C, k]: `d_core` at the drawn channels, and zero elsewhere."""
    batch, features = d_core.shape
    d_theta = d_core.new_zeros(batch, channels, features)
    return d_theta.scatter_(1, picks[:, None].long(), d_core[:, None])


def expect_backward_twin(d_core: Tensor, theta: Tensor, core: Tensor, score: Tensor) -> Tensor:
    """Return d_theta [B, C, k] = d_core * softmax(theta) * (1 + theta - core)."""
    wide = theta.to(score.dtype)
    d_core, core = _unrounded(d_core, wide, core, score)
    d_theta = (wide - score[:, None]).exp_().mul_(d_core[:, None])
    return d_theta.mul_((wide - core[:, None]).add_(1)).to(theta.dtype).contiguous()


def _unrounded(d_core: Tensor, theta: Tensor, core: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
    """`d_core` and `core`, mended for the rounding of the forward pass's results.

    That of `score` scales a whole softmax, and that of a half-precision `core` would swamp
    `1 + theta - core`. Where the softmax does not sum to 1, theta is a shard, and both stand.
    """
    weights = (theta.to(score.dtype) - score[:, None]).exp_()
    mass = weights.sum(1)
    whole = (mass - 1).abs() <= 8 * torch.finfo(score.dtype).eps * (1 + score.abs())
    if core.itemsize < 4:
        core = (weights.mul_(theta).sum(1) / mass).where(whole, core)
    return (d_core / mass).where(whole, d_core), core


def _first_maximum(keys: Tensor) -> tuple[Tensor, Tensor]:
    """`keys.max(1)`, which on a CPU is ten times slower than channels-last max pooling."""
    if not keys.is_cpu:
        return keys.max(1)
    image = keys[:, :, None].permute(0, 3, 1, 2)
    values, indices = F.max_pool2d(image, (keys.shape[1], 1), return_indices=True)
    return values.flatten(1), indices.flatten(1)


def _on_extension(tensor: Tensor) -> bool:
    # A tensor that is being traced has no memory to hand over.
    real = type(tensor) is Tensor and not torch.compiler.is_compiling()
    supported = real and tensor.is_cuda and tensor.dtype in extension.DTYPES
    return supported and extension.obstacle(tensor.get_device()) is None


def _reduction_buffers(theta: Tensor) -> tuple[int, Tensor, Tensor, Tensor]:
    """Choose how many blocks share the channels, and allocate their scratch, core and score."""
    batch, channels, features = theta.shape
    _check_sizes(batch, channels, features)
    splits = 1
    if channels > 1024:  # Fewer are done sooner than a second launch, which merges the splits.
        blocks = max(1, batch * math.ceil(features / 128))
        splits = min(channels // 128, math.ceil(1024 / blocks))
    scratch = theta.new_empty(batch, splits if splits > 1 else 0, features, 3, dtype=torch.float32)
    core = theta.new_empty(batch, features)
    return splits, scratch, core, torch.empty_like(core, dtype=torch.float32)


def _check_sizes(batch: int, channels: int, features: int, *pooled: Tensor) -> None:
    """Refuse what would send a kernel out of bounds, or overflow an int32 pick or slot."""
    if channels < 1 or max(channels, batch * features) >= 2**31:
        raise CarnetError(
            "Pooling needs at least one channel, and fewer than 2^31 channels and core values, "
            f"but got sizes {batch, channels, features}."
        )
    if any(tensor.shape != (batch, features) for tensor in pooled):
        shapes = [tuple(tensor.shape) for tensor in pooled]
        raise CarnetError(f"Pooling needs tensors of shape {batch, features}, but got {shapes}.")


_pooling = partial(Operation, launches=lambda first: _on_extension(first))
sample = _pooling(sample_extension, sample_twin)
expect = _pooling(expect_extension, expect_twin)
sample_backward = _pooling(sample_backward_extension, sample_backward_twin)
expect_backward = _pooling(expect_backward_extension, expect_backward_twin)
