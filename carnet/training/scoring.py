"""Forecasting and scoring many windows. Every window counts, whatever the batch size."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.kernels.cards import free_gpu_memory
from carnet.model.inference import Inference
from carnet.model.module import CARNet
from carnet.model.precision import autocast, compute_dtype
from carnet.model.weights import cast
from carnet.training.losses import masked_error
from carnet.training.step import is_fused
from carnet.training.windows import Windows

_CPU_ROWS = 2**12  # enough to repay packing the weights, and few enough to stay in the cache
_GPU_ROWS = 2**18  # more gains nothing


class Score(NamedTuple):
    mse: float
    mae: float


def lookback_of(model: Any, windows: Windows, given: int | None) -> int:
    """The look-back that was `given`, or else the model's own, or else that of the windows."""
    configured = getattr(getattr(model, "config", None), "lookback", None)
    if not (lookback := given or configured or windows.own_lookback()):
        raise CarnetError(
            "The model has no config.lookback, and the first window has no rows before it. "
            "Pass lookback, the number of rows that the model reads."
        )
    return lookback


class _Reader:
    """One model reading batches of `windows`."""

    def __init__(
        self, model: nn.Module, windows: Windows, lookback: int | None, precision: str
    ) -> None:
        self.model, self.windows = model.eval(), windows
        self.lookback, self.device = lookback_of(model, windows, lookback), windows.values.device
        self.dtype = compute_dtype(precision, self.device)
        windows.check(self.lookback)
        self.inference, self.cycle, self.row_width = None, 1, 8192
        if isinstance(model, CARNet) and is_fused(model):
            config = model.config
            weights = cast(model.state_dict(), config, self.dtype)
            self.inference = Inference(config, weights, windows.parallel.exchange)
            self.cycle, self.row_width = config.cycle, 8 * max(config.d_model, config.d_ff)
        elif windows.parallel.by_channel:
            raise CarnetError("Only a fused CARNet in fp32 can be split by channel.")
        self.row_width += 4 * (self.lookback + windows.horizon)
        self._phases: list[int] = []

    def _encode(self, origins: Tensor, phase: Tensor) -> tuple[Tensor, Tensor | None]:
        """Both arguments are on the host, so finding the distinct phases waits for nothing."""
        assert self.inference is not None
        window = self.windows.inputs(self._send(origins - self.lookback), self.lookback)
        distinct, which = (phase % self.cycle).unique(return_inverse=True)
        if 2 * len(distinct) > len(phase) and len(self.windows) < 4 * self.cycle:
            return self.inference.encode(window, self._send(phase))
        if distinct.tolist() != self._phases:  # a phase's windows may fill several batches
            self._phases = distinct.tolist()
            self._tables = self.inference.tabulate(self._send(distinct))
        return self.inference.encode(window, self._send(phase), self._tables, self._send(which))

    def _send(self, indices: Tensor) -> Tensor:
        return indices.to(self.device, non_blocking=self.device.type == "cuda")

    @torch.no_grad()
    def forecast(self, origins: Tensor, phase: Tensor) -> Tensor:
        if self.inference:
            with autocast(torch.float32, self.device):
                return self.inference.forecast(*self._encode(origins, phase))
        x = self.windows.inputs(self._send(origins - self.lookback), self.lookback).dense()
        with autocast(self.dtype, self.device):
            return self.model(x, self._send(phase)).float()

    @torch.no_grad()
    def error_sums(self, origins: Tensor, phase: Tensor) -> Tensor:
        assert self.inference is not None
        with autocast(torch.float32, self.device):
            truth = self.windows.targets(self._send(origins), 0)
            return self.inference.error_sums(*self._encode(origins, phase), truth)


def _batches(readers: list[_Reader], windows: Windows) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Positions, origins and phases on the host, sorted by phase so that a batch shares a few.

    Ranks that split the channels all get the same batches. Otherwise each window goes to one rank.
    """
    rows, device, parallel = _CPU_ROWS, windows.values.device, windows.parallel
    if device.type == "cuda":
        fitting = free_gpu_memory(device) // (2 * 4 * max(reader.row_width for reader in readers))
        rows = min(parallel.collect(min(_GPU_ROWS, 1 << max(fitting, 1).bit_length() - 1)))
    origins = windows.origins.cpu()
    phase = windows.phase[origins.to(windows.phase.device)].cpu()
    order = (phase % readers[0].cycle).argsort(stable=True)[parallel.samples(len(origins))]
    size = max(1, rows // parallel.widest(windows.values.shape[1]))
    for positions in order.split(size) if len(order) else ():
        yield positions, origins[positions], phase[positions]


def _mean_forecast(readers: list[_Reader], origins: Tensor, phase: Tensor) -> Tensor:
    total = readers[0].forecast(origins, phase)
    for reader in readers[1:]:
        total = total + reader.forecast(origins, phase)
    return total if len(readers) == 1 else total.div_(len(readers))


def forecasts(
    models: Sequence[nn.Module],
    windows: Windows,
    *,
    lookback: int | None = None,
    precision: str = "fp32",
) -> Iterator[tuple[Tensor, Tensor]]:
    """The mean forecast of `models` in batches: positions in `windows.origins`, and [b, H, C].

    Among ranks, each gets its own windows or channels.
    """
    readers = [_Reader(model, windows, lookback, precision) for model in models]
    for positions, origins, phase in _batches(readers, windows):
        yield positions.to(windows.origins.device), _mean_forecast(readers, origins, phase)


def score(
    models: Sequence[nn.Module],
    windows: Windows,
    *,
    lookback: int | None = None,
    precision: str = "fp32",
) -> Score:
    """The errors of the mean forecast of `models`, over all observed cells of `windows`."""
    readers = [_Reader(model, windows, lookback, precision) for model in models]
    parts = []
    for _, origins, phase in _batches(readers, windows):
        if len(readers) == 1 and readers[0].inference:
            parts.append(readers[0].error_sums(origins, phase))
            continue
        truth = windows.targets(origins.to(windows.values.device), 0).dense()
        error = masked_error(_mean_forecast(readers, origins, phase), truth)
        sums = error.square().sum(), error.abs().sum(), truth.isnan().logical_not_().sum().float()
        parts.append(torch.stack(sums)[None])
    own = (torch.cat(parts).cpu() if parts else torch.zeros(1, 3)).double().sum(0)
    squared, absolute, cells = windows.parallel.total(own).tolist()
    if not cells:
        raise CarnetError("The rows to score hold no observed value. Give more or other rows.")
    return Score(squared / cells, absolute / cells)
