"""CARNet given no other channel: the control that shows what mixing channels is worth."""

from torch import Tensor

from carnet.model.reference import Reference


class IsolatedCARNet(Reference):
    """The same weights and cycle table, but each channel is a sample, so its core is its own."""

    capturable = True

    def forward(self, x: Tensor, phase: Tensor) -> Tensor:
        batch, _, channels = x.shape
        y = super().forward(_one_each(x), phase.repeat_interleave(channels))
        return y.reshape(batch, channels, -1).mT

    def cycle_at(self, cycle: Tensor, positions: Tensor) -> Tensor:
        return _one_each(super().cycle_at(cycle, positions[:: self.config.channels]))


def _one_each(x: Tensor) -> Tensor:
    """[B, T, C] to [B·C, T, 1]."""
    return x.mT.flatten(0, 1)[..., None]
