"""A trained model at its lowest latency."""

import weakref
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from carnet.kernels.cards import is_capturing
from carnet.kernels.window import Window
from carnet.model import graphs
from carnet.model.forward import Exchange
from carnet.model.inference import Inference
from carnet.model.module import SMALL, CARNet, check_batch
from carnet.model.precision import autocast, compute_dtype
from carnet.model.weights import cast

_TABLE_CELLS = 2**22  # the cycle terms of every phase are kept while they are fewer than this


class Predictor:
    """`predictor(x, phase)` is `model.eval()(x, phase)` for the weights as they are now.

    It casts and folds them once, keeps the cycle's terms for every phase of a small model, and on
    a GPU replays small batches as a graph. It has no gradients. Threads may share it, and on a GPU
    take turns. With `exchange`, `model` and `x` have this device's channels, and no graph is used.
    """

    def __init__(
        self, model: CARNet, precision: str = "fp32", exchange: Exchange | None = None
    ) -> None:
        self.model, self.precision = deepcopy(model).float().eval(), precision
        self.device = model.cycle.device
        self._dtype = compute_dtype(precision, self.device)
        config = model.config
        self._exchange, self._inference, self._tables = exchange, None, None
        if model.backend == "fused" and not model.altered():
            with torch.no_grad(), autocast(torch.float32, self.device):
                weights = cast(self.model.state_dict(), config, self._dtype)
                self._inference = Inference(config, weights, exchange)
                if config.cycle * config.channels * config.d_model * config.layers <= _TABLE_CELLS:
                    phases = torch.arange(config.cycle, device=self.device)
                    self._tables = self._inference.tabulate(phases)
        weak: Any = weakref.proxy(self)  # a reference cycle would keep the graphs' memory
        self._graphs, self._listed = graphs.Graphs(), lambda x, phase: [weak._forecast(x, phase)]
        with self._graphs.turn(self.device):
            pass  # so that the first call waits for the work above

    def __reduce__(self) -> tuple[type, tuple[CARNet, str, Exchange | None]]:
        return Predictor, (self.model, self.precision, self._exchange)

    @torch.no_grad()
    def __call__(self, x: Tensor, phase: Tensor | int) -> Tensor:
        phase = check_batch(self.model.config, self.model.cycle, x, phase)
        x, phase = x.float(), phase.contiguous()
        if not self._exchange and graphs.suits(x):
            return self._graphs(self._listed, (), [x, phase])[0]
        if is_capturing(self.device) or not (x.is_cuda or self._exchange):
            return self._forecast(x, phase)
        with self._graphs.turn(self.device):
            return self._forecast(x, phase)

    def _forecast(self, x: Tensor, phase: Tensor) -> Tensor:
        # With its tables ready, the fused pass wins sooner than in the module.
        small = not self._exchange and self.model.prefers_reference(x, SMALL // 4)
        if small or self._inference is None:
            with autocast(self._dtype, self.device):
                return self.model.reference(x, phase, None)
        which = None if self._tables is None else phase
        with autocast(torch.float32, self.device):
            encoded = self._inference.encode(Window(x), phase, self._tables, which)
            return self._inference.forecast(*encoded)
