"""A module's parameters in one buffer, so that one kernel updates them all."""

from itertools import accumulate

import torch
from torch import Tensor, nn


class Flat:
    """Makes the trainable parameters of `model` views of `weights`, until `release`."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        padded = (-(-p.numel() // 16) * 16 for p in self.parameters.values())  # for wide loads
        *starts, size = accumulate(padded, initial=0)
        self.starts = dict(zip(self.parameters, starts, strict=True))
        device = next(iter(self.parameters.values())).device
        self.weights = torch.zeros(size, dtype=torch.float32, device=device)
        self.gradient = torch.zeros_like(self.weights)
        for name, view in self.views(self.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """`buffer`, which is laid out like `weights`, by parameter."""
        return {
            name: buffer[self.starts[name] : self.starts[name] + p.numel()].view(p.shape)
            for name, p in self.parameters.items()
        }

    def release(self, weights: Tensor) -> None:
        """Give each parameter its own storage again, with its value from `weights`."""
        for name, view in self.views(weights).items():
            self.parameters[name].data = view.clone()
