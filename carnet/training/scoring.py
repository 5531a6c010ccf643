"""Forecasting and scoring many windows. Every window counts, whatever the batch size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.kernels.cards import free_gpu_memory
from carnet.model.inference import Inference
from carnet.model.module import CARNet
from carnet.model.precision import autocast, compute_dtype
from carnet.model.replay import Replayed
from carnet.model.weights import cast
from carnet.training.losses import masked_error
from carnet.training.step import is_fused
from carnet.training.windows import Windows

_CPU_ROWS = 2**12  # enough to repay packing the weights, and few enough to stay in the cache
_GPU_ROWS = 2**18  # more gains nothing
_GRAPH_CELLS = 2**25  # rows × d_model, up to which launches take longer than the work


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


class _Batch(NamedTuple):
    """Some windows, on the device. Where they share a few phases, `which` numbers those."""

    starts: Tensor
    phase: Tensor
    phases: Tensor | None = None  # to tabulate, unless they are those of the batch before
    which: Tensor | None = None


class _Reader:
    """One model reading batches of `windows`, in the order that it prepared them."""

    def __init__(
        self, model: nn.Module, windows: Windows, lookback: int | None, precision: str
    ) -> None:
        self.model, self.windows = model, windows
        self.lookback, self.device = lookback_of(model, windows, lookback), windows.values.device
        self.dtype = compute_dtype(precision, self.device)
        windows.check(self.lookback)
        self.config, self.cycle, self.row_width = None, 1, 8192
        if isinstance(model, CARNet) and is_fused(model):
            self.config = config = model.config
            self.cycle, self.row_width = config.cycle, 8 * max(config.d_model, config.d_ff)
        elif windows.parallel.by_channel:
            raise CarnetError("Only a fused CARNet in fp32 can be split by channel.")
        self.row_width += 4 * (self.lookback + windows.horizon)
        self._phases: list[int] = []

    def prepare(self, origins: Tensor, phase: Tensor) -> _Batch:
        """Both arguments are on the host, so finding the distinct phases waits for nothing."""
        parts: list[Any] = [origins - self.lookback, phase]
        distinct, which = (phase % self.cycle).unique(return_inverse=True)
        shared = 2 * len(distinct) <= len(phase) or len(self.windows) >= 4 * self.cycle
        if self.config and shared:
            parts += [None if distinct.tolist() == self._phases else distinct, which]
            self._phases = distinct.tolist()
        queued = self.device.type == "cuda"
        parts = [t if t is None else t.to(self.device, non_blocking=queued) for t in parts]
        return _Batch(*parts)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Take the model's weights as they are now."""
        self.model.eval()
        if self.config:
            weights = cast(self.model.state_dict(), self.config, self.dtype)
            self._inference = Inference(self.config, weights, self.windows.parallel.exchange)
        try:
            yield
        finally:
            for name in ("_inference", "_tables"):
                vars(self).pop(name, None)

    def _encode(self, batch: _Batch) -> tuple[Tensor, Tensor | None]:
        if batch.phases is not None:
            self._tables = self._inference.tabulate(batch.phases)
        tables = None if batch.which is None else self._tables
        window = self.windows.inputs(batch.starts, self.lookback)
        return self._inference.encode(window, batch.phase, tables, batch.which)

    @torch.no_grad()
    def forecast(self, batch: _Batch) -> Tensor:
        if self.config:
            with autocast(torch.float32, self.device):
                return self._inference.forecast(*self._encode(batch))
        x = self.windows.inputs(batch.starts, self.lookback).dense()
        with autocast(self.dtype, self.device):
            return self.model(x, batch.phase).float()

    @torch.no_grad()
    def error_sums(self, batch: _Batch) -> Tensor:
        with autocast(torch.float32, self.device):
            truth = self.windows.targets(batch.starts, self.lookback)
            return self._inference.error_sums(*self._encode(batch), truth)


def _batches(readers: list[_Reader], windows: Windows) -> Iterator[tuple[Tensor, list[_Batch]]]:
    """Positions in the origins and each reader's batch, sorted by phase so that one shares a few.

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
        yield positions, [each.prepare(origins[positions], phase[positions]) for each in readers]


@contextmanager
def _reading(readers: list[_Reader]) -> Iterator[None]:
    with ExitStack() as stack:
        for reader in readers:
            stack.enter_context(reader.reading())
        yield


def _mean_forecast(readers: list[_Reader], batches: list[_Batch]) -> Tensor:
    total = readers[0].forecast(batches[0])
    for reader, batch in zip(readers[1:], batches[1:], strict=True):
        total = total + reader.forecast(batch)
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
    with _reading(readers):
        for positions, batches in _batches(readers, windows):
            yield positions.to(windows.origins.device), _mean_forecast(readers, batches)


def _error_sums(readers: list[_Reader], prepared: list[list[_Batch]]) -> Tensor:
    """Partial sums [n, 3] of e², |e| and the scored cells."""
    first, parts = readers[0], []
    with _reading(readers):
        for batches in prepared:
            if len(readers) == 1 and first.config:
                parts.append(first.error_sums(batches[0]))
                continue
            truth = first.windows.targets(batches[0].starts, first.lookback).dense()
            error, scored = masked_error(_mean_forecast(readers, batches), truth), ~truth.isnan()
            sums = error.square().sum(), error.abs().sum(), scored.sum().float()
            parts.append(torch.stack(sums)[None])
    return torch.cat(parts) if parts else torch.zeros(1, 3)


class Scorer:
    """Each call is `score` for the weights of that moment, which must stay in the same tensors.

    The batches are made once, and on a GPU a small job is replayed as a graph.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        windows: Windows,
        *,
        lookback: int | None = None,
        precision: str = "fp32",
    ) -> None:
        readers = [_Reader(model, windows, lookback, precision) for model in models]
        prepared = [batches for _, batches in _batches(readers, windows)]
        self._parallel, rows = windows.parallel, len(windows) * windows.values.shape[1]
        self._sums: Callable[[], Tensor] = partial(_error_sums, readers, prepared)
        small = all(r.config and rows * r.config.d_model <= _GRAPH_CELLS for r in readers)
        if small and self._parallel.count == 1 and (device := windows.values.device).type == "cuda":
            pinned = 4 * rows * max(reader.row_width for reader in readers)
            if 16 * pinned <= free_gpu_memory(device):  # other runs may want a graph too
                self._sums = Replayed(self._sums, device, 1)

    def __call__(self) -> Score:
        own = self._sums().cpu().double().sum(0)
        squared, absolute, cells = self._parallel.total(own).tolist()
        if not cells:
            raise CarnetError("The rows to score hold no observed value. Give more or other rows.")
        return Score(squared / cells, absolute / cells)


def score(
    models: Sequence[nn.Module],
    windows: Windows,
    *,
    lookback: int | None = None,
    precision: str = "fp32",
) -> Score:
    """The errors of the mean forecast of `models`, over all observed cells of `windows`."""
    return Scorer(models, windows, lookback=lookback, precision=precision)()
