"""The public module: one set of parameters, run by either backend."""

from typing import Any

import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.model.autograd import describe, fused_forward
from carnet.model.config import CARNetConfig
from carnet.model.reference import Reference

BACKENDS = ("auto", "reference", "fused")
SMALL = 2**16  # batch × channels × d_model below which a CPU's time goes on calls, not arithmetic


def check_batch(config: CARNetConfig, device: torch.device, x: Tensor, phase: Tensor) -> None:
    """Refuse what kernels would otherwise read out of bounds."""
    if x.ndim != 3 or x.shape[1] != config.lookback or x.shape[2] != config.channels:
        raise CarnetError(
            f"x has shape {list(x.shape)}, but this model takes [batch, lookback, channels] = "
            f"[batch, {config.lookback}, {config.channels}]."
        )
    if phase.ndim != 1 or phase.shape[0] != x.shape[0] or phase.is_floating_point():
        raise CarnetError(
            f"phase must hold one integer for each of the {x.shape[0]} samples, but it is "
            f"{phase.dtype} of shape {list(phase.shape)}."
        )
    if x.device != device:
        raise CarnetError(f"x is on {x.device} and the model on {device}. Move one with .to().")


class CARNet(Reference):
    """`model(x [B, T, C], phase [B]) -> [B, H, C]`.

    `phase` is the position in the cycle of each sample's first forecast step, taken mod W.
    "reference" is plain PyTorch. "fused" runs GPU kernels where it can and their PyTorch twins
    elsewhere, and has first derivatives only. "auto" is "fused", but for small batches on a CPU,
    where the reference is quicker. All have one state dict, and draw from PyTorch's generator.
    """

    def __init__(self, config: CARNetConfig, backend: str = "auto") -> None:
        if backend not in BACKENDS:
            raise CarnetError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        super().__init__(config)
        self.backend = "fused" if backend == "auto" else backend
        self._auto = backend == "auto"
        names = [name for name, _ in self.named_parameters()]
        self._spec = describe(config, names)
        self._parts = [
            (name.split("."), type(part), tuple(part.weight.shape))
            for name, part in self.named_modules()
            if isinstance(part, nn.Linear | nn.LayerNorm)
        ]

    def forward(self, x: Tensor, phase: Tensor) -> Tensor:
        check_batch(self.config, self.cycle.device, x, phase)
        x, phase = x.to(self.cycle.dtype), phase.to(x.device, torch.int64)
        if self.prefers_reference(x, SMALL) or self.altered():
            return super().forward(x, phase)
        state = torch.randint(2**31, (2,), device=x.device) if self.training else None
        return self.fused(x, phase, state)

    def prefers_reference(self, x: Tensor, small: int) -> bool:
        if self.backend == "reference" or x.shape[0] == 0:
            return True
        if not self._auto or not x.is_cpu or torch.compiler.is_compiling():
            return False
        return x.shape[0] * x.shape[2] * self.config.d_model < small

    def altered(self) -> bool:
        """Whether a submodule was hooked or replaced, so that only the reference is right.

        The fused passes read the submodules' weights and never call them.
        """
        cycle = self.config.cycle, self.config.channels
        if len(self.layers) != self.config.layers or self.cycle.shape != cycle:
            return self._refuse("cycle or layers")
        for layer in self.layers:
            if layer._forward_hooks or layer._forward_pre_hooks:
                return self._refuse("layers")
        for path, kind, shape in self._parts:
            part = self._part(path)
            hooked = part._forward_hooks or part._forward_pre_hooks
            if hooked or type(part) is not kind or part.bias is None or part.weight.shape != shape:
                return self._refuse(".".join(path))
        return False

    def _refuse(self, name: str) -> bool:
        if not self._auto:
            raise CarnetError(
                f"The fused model cannot follow a hook on, or a replacement of, `{name}`. "
                "Build it with backend='auto' or 'reference'."
            )
        return True

    def fused(self, x: Tensor, phase: Tensor, state: Tensor | None) -> Tensor:
        """The fused pass. It trains given the generator's `state`, int64 (seed, step)."""
        dtype, kind = x.dtype, x.device.type
        if torch.is_autocast_enabled(kind) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        tensors: list[Tensor] = [self.cycle]  # by name, which unlike `parameters()` survives tying
        for path, _, _ in self._parts:
            part = self._part(path)
            tensors += [part.weight, part.bias]
        return fused_forward(tensors, x, phase, state, self._spec, dtype).to(x.dtype)

    def _part(self, path: list[str]) -> Any:
        part: Any = self
        for name in path:
            part = part._modules[name]
        return part
