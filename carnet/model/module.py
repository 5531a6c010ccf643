"""The public module: one set of parameters, run by either backend."""

from numbers import Integral
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.model import graphs
from carnet.model.autograd import fused_forward, under_transform
from carnet.model.config import CARNetConfig
from carnet.model.forward import Shard
from carnet.model.operators import describe
from carnet.model.reference import Draws, Reference

BACKENDS = ("auto", "reference", "fused")
SMALL = 2**16  # batch × channels × d_model below which a CPU's time goes on calls, not arithmetic
# Multiplications in one half-precision product, up to which a GPU's time goes on launches.
LAUNCH_BOUND = 2**32

_GRAPHS: WeakKeyDictionary[nn.Module, graphs.Graphs] = WeakKeyDictionary()  # copies get their own


def check_batch(config: CARNetConfig, cycle: Tensor, x: Tensor, phase: Tensor | int) -> Tensor:
    """Refuse what kernels would read out of bounds. Returns the phases as int64 [B], beside x."""
    if x.ndim != 3 or x.shape[1] != config.lookback or x.shape[2] != cycle.shape[1]:
        raise CarnetError(
            f"x has shape {list(x.shape)}, but this model takes [batch, lookback, channels] = "
            f"[batch, {config.lookback}, {cycle.shape[1]}]."
        )
    if x.device != cycle.device:
        raise CarnetError(
            f"x is on {x.device} and the model on {cycle.device}. Move one with .to()."
        )
    if isinstance(phase, int | Integral):
        return torch.full((x.shape[0],), int(phase) % config.cycle, device=x.device)
    phase = torch.as_tensor(phase)
    if phase.shape not in ((), x.shape[:1]) or (phase.is_floating_point() and phase.numel()):
        raise CarnetError(
            f"phase must be an integer, or hold one integer for each of the {x.shape[0]} samples, "
            f"but it is {phase.dtype} of shape {list(phase.shape)}."
        )
    return phase.to(x.device, torch.int64).expand(x.shape[0])


class CARNet(Reference):
    """`model(x [B, T, C], phase) -> [B, H, C]`.

    `phase` is the position in the cycle of the first forecast step, taken mod W: an integer, or
    one for each sample. "reference" is plain PyTorch. "fused" runs GPU kernels where it can and
    their PyTorch twins elsewhere. "auto" is "fused", but for small batches on a CPU, where the
    reference is quicker. Ablations, second derivatives and `torch.func` always take the reference.
    All have one state dict, and draw from PyTorch's generator.
    """

    def __init__(self, config: CARNetConfig, backend: str = "auto") -> None:
        if backend not in BACKENDS:
            raise CarnetError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        super().__init__(config)
        self.backend = (
            "fused" if backend != "reference" and config.variant == "full" else "reference"
        )
        self._auto = backend == "auto" or config.variant != "full"
        names = [name for name, _ in self.named_parameters()]
        self._spec = describe(config, names)
        self._parts = [
            (name.split("."), type(part), tuple(part.weight.shape))
            for name, part in self.named_modules()
            if isinstance(part, nn.Linear | nn.LayerNorm)
        ]

    def forward(self, x: Tensor, phase: Tensor | int) -> Tensor:
        phase, x = check_batch(self.config, self.cycle, x, phase), x.to(self.cycle.dtype)
        if self._takes_reference(x):
            return super().forward(x, phase)
        return self.fused(x, phase, self._state())

    def tokens(
        self,
        x: Tensor,
        phase: Tensor | int,
        add: Tensor | None = None,
        channels: Tensor | None = None,
        shard: Shard | None = None,
    ) -> Tensor:
        """The trunk: everything before the projection, as one token [B, c, d] for each channel.

        `add` broadcasts to [B, c, d] and joins the embedding. `channels` [c] says which of the
        model's channels `x` [B, T, c] holds, in any order and with repeats; by default, all.
        Among ranks, `shard` places this one's samples or channels in the whole batch.
        """
        cycle: Tensor = self.cycle
        if channels is not None:  # unlike indexing, this sums its gradient in a fixed order
            cycle = F.embedding(torch.as_tensor(channels, device=cycle.device), cycle.T).T
        phase, x = check_batch(self.config, cycle, x, phase), x.to(cycle.dtype)
        shape = x.shape[0], x.shape[2], self.config.d_model
        if add is not None:
            pairs = zip(add.shape[::-1], shape[::-1], strict=False)
            if add.ndim > 3 or any(size not in (1, wanted) for size, wanted in pairs):
                raise CarnetError(
                    f"add has shape {list(add.shape)}, which does not broadcast to the tokens' "
                    f"[batch, channels, d_model] = {list(shape)}."
                )
            add = add.to(x.device).expand(shape)
        if shard is None and self._takes_reference(x):
            draws = Draws() if self.training else None
            return self.reference_tokens(x, phase, draws, add, cycle).to(x.dtype)
        if shard is not None and (self.backend != "fused" or self.altered() or not x.numel()):
            raise CarnetError("Ranks need the fused model, and a sample and a channel each.")
        return self._fused(cycle, x, add, phase, self._state(), False, shard).view(shape)

    @property
    def capturable(self) -> bool:
        """Whether a pass is known to leave the host alone, so that a CUDA graph can hold it."""
        hooked = self._forward_hooks or self._forward_pre_hooks
        return type(self) is CARNet and not hooked and self._altered_part() is None

    def _takes_reference(self, x: Tensor) -> bool:
        transformed = not torch.compiler.is_compiling() and under_transform()
        return transformed or self.prefers_reference(x, SMALL) or self.altered()

    def _state(self) -> Tensor | None:
        return torch.randint(2**31, (2,), device=self.cycle.device) if self.training else None

    def prefers_reference(self, x: Tensor, small: int) -> bool:
        if self.backend == "reference" or x.numel() == 0:
            return True
        if not self._auto or not x.is_cpu or torch.compiler.is_compiling():
            return False
        return x.shape[0] * x.shape[2] * self.config.d_model < small

    def altered(self) -> bool:
        """Whether a submodule was hooked or replaced, so that only the reference is right.

        The fused passes read the submodules' weights and never call them.
        """
        name = self._altered_part()
        if name is not None and not self._auto:
            raise CarnetError(
                f"The fused model cannot follow a hook on, or a replacement of, `{name}`. "
                "Build it with backend='auto' or 'reference'."
            )
        return name is not None

    def _altered_part(self) -> str | None:
        cycle = self.config.cycle, self.config.channels
        if len(self.layers) != self.config.layers or self.cycle.shape != cycle:
            return "cycle or layers"
        for layer in self.layers:
            if layer._forward_hooks or layer._forward_pre_hooks:
                return "layers"
        for path, kind, shape in self._parts:
            part = self._part(path)
            hooked = part._forward_hooks or part._forward_pre_hooks
            if hooked or type(part) is not kind or part.bias is None or part.weight.shape != shape:
                return ".".join(path)
        return None

    def fused(self, x: Tensor, phase: Tensor, state: Tensor | None) -> Tensor:
        """The fused forecast. It trains given the generator's `state`, int64 (seed, step)."""
        return self._fused(self.cycle, x, None, phase, state, True, None)

    def _fused(
        self,
        cycle: Tensor,
        x: Tensor,
        add: Tensor | None,
        phase: Tensor,
        state: Tensor | None,
        to_forecast: bool,
        shard: Shard | None,
    ) -> Tensor:
        dtype, kind = x.dtype, x.device.type
        if torch.is_autocast_enabled(kind) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        tensors = [cycle]  # by name, which unlike `parameters()` survives tying
        for path, _, _ in self._parts:
            part = self._part(path)
            tensors += [part.weight, part.bias]
        replays = None if shard or torch.compiler.is_compiling() else self._graphs_for(x, dtype)
        settings = self._spec, dtype, to_forecast, shard, replays
        return fused_forward(tensors, x, add, phase, state, *settings).to(x.dtype)

    def _graphs_for(self, x: Tensor, dtype: torch.dtype) -> graphs.Graphs | None:
        width = self.config.d_model
        work = x.shape[0] * x.shape[2] * width * max(width, self.config.d_ff)
        if work * (1 if dtype.itemsize == 2 else 8) > LAUNCH_BOUND or not graphs.suits(x):
            return None
        own = _GRAPHS.setdefault(self, graphs.Graphs())
        return own if own.may_replay(x) else None

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        _GRAPHS.pop(self, None)  # a model that leaves a card leaves no memory there
        return super()._apply(*args, **kwargs)

    def _part(self, path: list[str]) -> Any:
        part: Any = self
        for name in path:
            part = part._modules[name]
        return part
