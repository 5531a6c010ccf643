"""Layers that several baselines share."""

from torch import Tensor, nn
from torch.nn import functional

from carnet import CARNetConfig


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def patches(x: Tensor, length: int) -> Tensor:
    """[B, C, T] to [B, C, patches, length]. The first step is repeated to fill the first patch."""
    return functional.pad(x, (-x.shape[2] % length, 0), "replicate").unflatten(2, (-1, length))


class Attention(nn.MultiheadAttention):
    """What each of `queries` [N, Q, d] reads from `memory` [N, M, d]."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__(config.d_model, config.heads, config.dropout, batch_first=True)

    def read(self, queries: Tensor, memory: Tensor) -> Tensor:
        return self(queries, memory, memory, need_weights=False)[0]


class AddAndNorm(nn.Module):
    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.dropout, self.norm = nn.Dropout(config.dropout), nn.LayerNorm(config.d_model)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(update))


class AttentionBlock(nn.Module):
    """Attention to `memory`, then a feed-forward network, each added and normalised."""

    def __init__(self, config: CARNetConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = mlp(config.d_model, config.d_ff, config.d_model)
        self.first, self.second = AddAndNorm(config), AddAndNorm(config)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.first(x, self.attention.read(x, memory))
        return self.second(x, self.feed_forward(x))
