"""A benchmark's splits as PyTorch datasets, for training loops of one's own."""

from os import PathLike

import torch
from torch import Tensor
from torch.utils.data import Dataset

from carnet.model.config import CARNetConfig
from carnet.paper.protocol import Benchmark, load_benchmark_or_file
from carnet.training.windows import Windows


class WindowDataset(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Items are `x` [lookback, C], `phase` [] and `y` [horizon, C], standardised, in time order.

    `y * deviation + mean` is in the file's units. `windows` is the same split in the form that
    the package's trainer and `score` take.
    """

    def __init__(self, data: Benchmark, windows: Windows, lookback: int) -> None:
        self.windows, self.lookback, self.channels = windows, lookback, data.dataset.channels
        self.mean, self.deviation = torch.tensor(data.mean), torch.tensor(data.deviation)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Windows overlap, so an item is a copy: changing it in place harms no other."""
        windows = self.windows
        origin = int(windows.origins[index])
        x = windows.values[origin - self.lookback : origin]
        y = windows.truth[origin : origin + windows.horizon]
        return x.clone(), windows.phase[origin].clone(), y.clone()


def standard_splits(
    source: str | PathLike[str], lookback: int = 96, horizon: int = 96
) -> tuple[WindowDataset, WindowDataset, WindowDataset]:
    """The training, validation and test windows of a benchmark such as "ETTh1", or of a file."""
    sizes = CARNetConfig(1, lookback, horizon)  # which refuses sizes that make no sense
    data = load_benchmark_or_file(source)
    splits = data.splits(sizes.lookback, sizes.horizon, torch.device("cpu"))
    training, validation, test = (WindowDataset(data, part, sizes.lookback) for part in splits)
    return training, validation, test
