"""The shapes that are measured, and a random series for each."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from carnet.model.config import CARNetConfig
from carnet.training.windows import Windows


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    config: CARNetConfig
    windows: int = 256  # of its test split

    def resized(self, **sizes: Any) -> "Shape":
        return replace(self, config=replace(self.config, **sizes))

    def series(self, device: torch.device) -> Windows:
        config = self.config
        rows = config.lookback + self.windows + config.horizon - 1
        generator = torch.Generator(device).manual_seed(0)
        values = torch.randn(rows, config.channels, generator=generator, device=device)
        row = torch.arange(rows, device=device)
        origins = row[config.lookback : config.lookback + self.windows]
        return Windows(values, values, row % config.cycle, origins, config.horizon)

    def inputs(self, series: Windows) -> tuple[Tensor, Tensor]:
        """One batch of x and phase."""
        origins, lookback = draw(series, self.batch), self.config.lookback
        x = series.inputs(origins - lookback, lookback).dense()
        return x.contiguous(), series.phase[origins]


def draw(series: Windows, count: int) -> Tensor:
    """`count` random origins of `series`, the same for every caller."""
    chosen = torch.randint(len(series), (count,), generator=torch.Generator().manual_seed(0))
    return series.origins[chosen.to(series.origins.device)]


def _shapes(*rows: tuple) -> dict[str, Shape]:
    return {
        name: Shape(name, batch, CARNetConfig(c, t, h, w, d, k, f, 8, layers, norm), windows)
        for name, batch, c, t, h, w, d, k, f, layers, norm, windows in rows
    }


# Name, B, C, T, H, W, d, k, f, layers, instance norm, test windows.
TUNED = _shapes(
    ("ETTh1", 32, 7, 96, 96, 24, 256, 256, 512, 1, True, 2785),
    ("Weather", 16, 21, 96, 96, 144, 512, 128, 512, 1, True, 10444),
    ("Solar", 16, 137, 96, 96, 144, 512, 128, 512, 3, False, 10417),
    ("ECL", 16, 321, 96, 96, 168, 256, 128, 256, 3, True, 5165),
    ("PEMS03", 16, 358, 96, 12, 288, 512, 512, 512, 3, False, 5230),
    ("Traffic", 16, 862, 96, 96, 168, 512, 128, 512, 3, True, 3413),
    ("Wide8k", 16, 8192, 96, 96, 168, 256, 128, 256, 3, True, 1024),
)
UNTUNED = _shapes(
    ("Widths", 16, 200, 96, 96, 168, 384, 144, 768, 2, True, 4096),
    ("Lookback336", 16, 321, 336, 96, 168, 128, 64, 128, 2, True, 4096),
    ("Long720", 32, 21, 720, 720, 144, 512, 128, 512, 1, True, 4096),
    ("Batch1", 1, 862, 96, 96, 168, 512, 128, 512, 3, True, 1024),
    ("Batch256", 256, 21, 96, 96, 144, 256, 256, 512, 1, True, 4096),
)
LARGE = _shapes(
    ("C100k", 16, 100_000, 96, 96, 168, 256, 128, 256, 3, True, 64),
    ("C1M", 1, 1_000_000, 96, 96, 168, 256, 128, 256, 3, True, 16),
    # Element 2^31 lies in the last sample: of every activation, and of the feed-forward block's.
    ("C1Mx9", 9, 1_000_000, 96, 96, 168, 256, 128, 256, 1, True, 16),
    ("F4096", 6, 100_000, 96, 96, 168, 64, 32, 4096, 1, True, 16),
)
SHAPES = TUNED | UNTUNED | LARGE | _shapes(("Tiny", 4, 5, 16, 8, 6, 16, 8, 24, 1, True, 40))
