"""Windows of a series as an operand. Kernels read them in place, so a batch is never built.

`tl.max_contiguous(offsets, 2)` tells Triton along which axis to lay neighbouring threads; its
versions otherwise choose differently. It cannot widen a load, since `language.VARYING` hides the
alignment of the strides and the channel count.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from carnet.kernels.language import jit, tl
from carnet.kernels.product import strided


class Window(NamedTuple):
    """The batch `values[samples]`, or all of `values` [n, steps, C], which has any strides."""

    values: Tensor
    samples: Tensor | None = None

    @classmethod
    def of_series(cls, series: Tensor, starts: Tensor, steps: int) -> Window:
        """The windows of `series` [N, C] that begin at the rows `starts`."""
        return cls(series.unfold(0, steps, 1).mT, starts)

    @property
    def batch(self) -> int:
        return len(self.values if self.samples is None else self.samples)

    @property
    def rows(self) -> int:
        return self.batch * self.values.shape[2]

    def dense(self) -> Tensor:
        """The batch itself, [B, steps, C]."""
        return self.values if self.samples is None else self.values[self.samples]

    def by_row(self, dtype: torch.dtype) -> Tensor:
        """A copy of the batch as [B·C, steps], for the twins."""
        by_channel = self.dense().mT.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return by_channel.view(self.rows, -1)

    def arguments(self) -> dict[str, Any]:
        """The kernel arguments that `window_rows` takes."""
        strides = ("sample_stride", "step_stride", "channel_stride")
        return {
            **self._asdict(),
            "rows": self.rows,
            "channels": self.values.shape[2],
            **dict(zip(strides, self.values.stride(), strict=True)),
        }


@jit
def window_rows(
    row: tl.tensor,
    values: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    sample_stride: tl.tensor,
    step_stride: tl.tensor,
    channel_stride: tl.tensor,
) -> tl.tuple:
    """Describe rows (sample, channel) of a window for `transposed`."""
    sample = (row // channels).to(tl.int64)
    if samples is not None:
        sample = tl.load(samples + sample, row < rows, 0)
    start = sample * sample_stride + (row % channels).to(tl.int64) * channel_stride
    return values + tl.max_contiguous(start, 2), row < rows, step_stride


@jit
def transposed(source: tl.tuple, step: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The fp32 loader for `window_rows`. Neighbouring threads read neighbouring channels."""
    return strided((source[0], source[1], source[2]), step, stop).to(tl.float32)


@jit
def store_transposed(
    out: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    step: tl.tensor,
    STEPS: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """Write a [rows, steps] tile into contiguous `out` [B, STEPS, C]."""
    start = tl.max_contiguous((row // channels).to(tl.int64) * STEPS * channels + row % channels, 2)
    at = out + start[:, None] + (step.to(tl.int64) * channels)[None, :]
    tl.store(at, tile.to(out.dtype.element_ty), (row < rows)[:, None] & (step < STEPS)[None, :])
