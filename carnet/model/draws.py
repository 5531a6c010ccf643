"""The fused model's random choices, handed to the reference."""

from collections.abc import Iterable, Iterator
from itertools import count

import torch
from torch import Tensor

from carnet.kernels.noise import Dropout, Noise, drop_twin
from carnet.model.reference import Draws


class GivenDraws(Draws):
    """Given `picks` for each layer, and the fused model's dropout masks for `state`, if any."""

    def __init__(self, picks: Iterable[Tensor], state: Tensor | None = None) -> None:
        self.picks: Iterator[Tensor] = iter(picks)
        self.state, self.sites = state, count()

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        site = next(self.sites)
        if self.state is None or not rate:
            return x
        dropout = Dropout(Noise(self.state.to(x.device), site), rate, x.shape[1])
        return drop_twin(x.flatten(0, 1), dropout).view(x.shape)

    def pick(self, theta: Tensor) -> Tensor:
        next(self.sites)
        return next(self.picks).to(theta.device, torch.int64)
