"""Refuse a job that cannot fit in memory before any of it is allocated."""

import psutil
import torch

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.training.devices import free_gpu_memory


def check_training(config: CARNetConfig, batch_size: int, rows: int, device: torch.device) -> None:
    """Compare a lower bound on the bytes that training holds with what `device` has free."""
    d, core, wide = config.d_model, config.d_core, config.d_ff
    weights = config.layers * d * (7 * d + core + 2 * wide + config.lookback)
    weights += d * (config.lookback + config.horizon) + config.cycle * config.channels
    # Windows are read in place, and the aggregation keeps only the rows that it drew.
    step = 4 * batch_size * config.channels * config.layers * (4 * d + wide)
    _check(
        {
            f"{rows:,} rows of {config.channels:,} channels. Use fewer rows or channels": (
                4 * rows * config.channels
            ),
            f"{weights:,} weights. Use a shorter cycle or a smaller model": 16 * weights,
            f"a batch of {batch_size:,} x {config.channels:,} channels. Use a smaller batch_size "
            "or d_model, or fewer channels": step,
        },
        device,
    )


def check_windows(windows: int, horizon: int, targets: int, quantiles: int) -> None:
    """The same for a backtest: its knots, and the model's and the baseline's `quantiles`."""
    cause = f"{windows:,} windows of {horizon:,} steps and {targets:,} channels"
    mend = "Use fewer windows or targets, or a shorter horizon"
    _check(
        {f"{cause}. {mend}": (100 + 24 * quantiles) * windows * horizon * targets},
        torch.device("cpu"),
    )


def _check(needs: dict[str, int], device: torch.device) -> None:
    """`needs` maps each cause, with its mend, to its bytes. The largest is named."""
    on_gpu = device.type == "cuda"
    free = free_gpu_memory(device) if on_gpu else psutil.virtual_memory().available
    if (total := sum(needs.values())) > free:
        raise CarnetError(
            f"This job needs {total / 1e9:,.1f} GB of {'GPU ' * on_gpu}memory where "
            f"{free / 1e9:,.1f} GB is free, mostly for {max(needs, key=needs.__getitem__)}."
        )
