"""CARNet in plain PyTorch: the definition that the fused model is held to."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from carnet.model.config import CARNetConfig


class Draws:
    """The random choices of training. Parity checks put given ones in their place."""

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def pick(self, theta: Tensor) -> Tensor:
        """One channel for each sample and feature, drawn from softmax(theta) by Gumbel-max."""
        uniform = torch.rand_like(theta, dtype=torch.float32)
        return (theta - (-uniform.log()).log()).argmax(1)


def pool(theta: Tensor, draws: Draws | None) -> Tensor:
    """Reduce `theta` [B, C, k] over channels: by a draw in training, else by its expectation."""
    if draws is None:
        return (theta.softmax(1) * theta).sum(1)
    return theta.gather(1, draws.pick(theta.detach())[:, None])[:, 0]


def standardise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Instance norm of `x` [B, T, C] over time, with the mean and deviation that undo it."""
    mean = x.mean(1, keepdim=True)
    deviation = ((x - mean).square().mean(1, keepdim=True) + 1e-5).sqrt()
    return (x - mean) / deviation, mean, deviation


class GroupedLinear(nn.Linear):
    """A 1×1 grouped convolution: each head maps its own slice of the features."""

    def __init__(self, inputs: int, outputs: int, heads: int) -> None:
        super().__init__(inputs // heads, outputs)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.unflatten(0, (self.heads, -1))
        y = torch.einsum("bchi,hoi->bcho", x.unflatten(2, (self.heads, -1)), weight).flatten(2)
        return y + self.bias.to(y.dtype)


class Layer(nn.Module):
    """Aggregate the channels into a core, redistribute it to them, then a feed-forward block."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        d, k, variant = config.d_model, config.d_core, config.variant
        self.variant, self.rate = variant, config.dropout
        self.cycle_projection = nn.Linear(config.lookback, d)
        if variant != "no_ccca":
            self.condition = nn.Linear(2 * d, d)
        self.mix = nn.Linear(d, d)
        if variant != "no_mhca":
            self.heads = GroupedLinear(d, k, config.heads)
        self.score = nn.Linear(d if variant == "no_mhca" else k, k)
        self.redistribute = nn.Linear((d if variant == "no_cccr" else 2 * d) + k, d)
        self.update = nn.Linear(d, d)
        self.update_norm = nn.LayerNorm(d)
        self.expand = nn.Linear(d, config.d_ff)
        self.contract = nn.Linear(config.d_ff, d)
        self.output_norm = nn.LayerNorm(d)

    def forward(self, x: Tensor, z: Tensor, draws: Draws | None) -> Tensor:
        def drop(t: Tensor) -> Tensor:
            return draws.dropout(t, self.rate) if draws else t

        both = torch.cat([self.cycle_projection(z), x], 2)
        v = x if self.variant == "no_ccca" else F.gelu(self.condition(F.gelu(both)))
        s = F.gelu(self.mix(v))
        theta = self.score(s if self.variant == "no_mhca" else F.gelu(self.heads(s)))
        core = pool(theta, draws)[:, None].expand_as(theta)
        joined = torch.cat([v if self.variant == "no_cccr" else both, core], 2)
        x = self.update_norm(x + drop(self.update(F.gelu(self.redistribute(joined)))))
        return self.output_norm(x + drop(self.contract(drop(F.gelu(self.expand(x))))))


class Reference(nn.Module):
    """The parameters of a CARNet, and its forward pass as the authors' code computes it."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.config = config
        self.cycle = nn.Parameter(torch.zeros(config.cycle, config.channels))
        self.embed = nn.Linear(config.lookback, config.d_model)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.project = nn.Linear(config.d_model, config.horizon)

    def forward(self, x: Tensor, phase: Tensor) -> Tensor:
        return self.reference(x, phase, Draws() if self.training else None)

    def reference(self, x: Tensor, phase: Tensor, draws: Draws | None) -> Tensor:
        """[B, T, C] and [B] to [B, H, C]. Without `draws` it evaluates."""
        if self.config.instance_norm:
            x, mean, deviation = standardise(x)
        y = self.project(self._encode(x, phase, draws, None, self.cycle)).mT.to(x.dtype)
        return y * deviation + mean if self.config.instance_norm else y

    def reference_tokens(
        self,
        x: Tensor,
        phase: Tensor,
        draws: Draws | None,
        add: Tensor | None = None,
        cycle: Tensor | None = None,
    ) -> Tensor:
        """The same as far as the projection's input [B, C, d], with another `cycle` if given."""
        x = standardise(x)[0] if self.config.instance_norm else x
        return self._encode(x, phase, draws, add, self.cycle if cycle is None else cycle)

    def cycle_at(self, cycle: Tensor, positions: Tensor) -> Tensor:
        return cycle[positions]

    def _encode(
        self, x: Tensor, phase: Tensor, draws: Draws | None, add: Tensor | None, cycle: Tensor
    ) -> Tensor:
        steps = torch.arange(self.config.lookback, device=x.device)
        z = self.cycle_at(cycle, (phase[:, None] + steps) % self.config.cycle).mT
        hidden = self.embed(x.mT) if add is None else self.embed(x.mT) + add
        if draws:
            hidden = draws.dropout(hidden, self.config.embedding_dropout)
        for layer in self.layers:
            hidden = layer(hidden, z, draws)
        return hidden
