"""The training losses."""

from typing import NamedTuple

import torch
from torch import Tensor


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
