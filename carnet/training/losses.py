"""The training losses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.errors import CarnetError

# (forecast, truth), each [B, H, C], to their mean loss
LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss(NamedTuple):
    """The weights of the mean squared error, the mean absolute error, and its mean spectrum."""

    squared: float = 0.0
    absolute: float = 0.0
    spectral: float = 0.0

    def total(self, error: Tensor) -> Tensor:
        """The loss of `error` [B, H, C], times its number of cells."""
        total = error.new_zeros(())
        if self.squared:
            total = total + self.squared * error.square().sum()
        if self.absolute:
            total = total + self.absolute * error.abs().sum()
        if self.spectral:
            spectrum = torch.view_as_real(torch.fft.rfft(error, dim=1, norm="ortho"))
            magnitude = (spectrum[..., 0].square() + spectrum[..., 1].square() + 1e-24).sqrt()
            total = total + self.spectral * error.shape[1] / spectrum.shape[1] * magnitude.sum()
        return total


LOSSES = {"mse": Loss(squared=1), "l1": Loss(absolute=1), "frequency": Loss(0, 0.5, 0.5)}


def masked_error(forecast: Tensor, truth: Tensor) -> Tensor:
    """forecast - truth, and 0 where the truth is missing."""
    return torch.where(truth.isnan(), 0, forecast.float() - truth)


def summed(loss: Loss | LossFunction, forecast: Tensor, truth: Tensor) -> Tensor:
    """The loss times its number of cells. To a function, a missing truth equals the forecast."""
    if isinstance(loss, Loss):
        return loss.total(masked_error(forecast, truth))
    missing, forecast = truth.isnan(), forecast.float()
    fixed = forecast.detach()
    mean = loss(torch.where(missing, fixed, forecast), torch.where(missing, fixed, truth))
    if not isinstance(mean, Tensor) or mean.ndim or not mean.requires_grad:
        raise CarnetError(
            "The loss function must return one number as a tensor that depends on the forecast, "
            "such as (forecast - truth).abs().mean()."
        )
    return mean * truth.numel()
