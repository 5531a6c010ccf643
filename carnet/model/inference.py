"""Forecasting with fixed weights, where more of the work can be done ahead or shared."""

from functools import cached_property

import torch
from torch import Tensor

from carnet.kernels.condition import condition
from carnet.kernels.cycle import Cycle
from carnet.kernels.fold import Affine, fold
from carnet.kernels.linear import Lookup, linear
from carnet.kernels.project import project, project_errors
from carnet.kernels.window import Window
from carnet.model.config import CARNetConfig
from carnet.model.forward import Exchange, Pass, Shortcuts, Tabled, fold_cycles
from carnet.model.weights import Weights, redistribution

Tables = list[tuple[Tensor | None, Tensor | None]]


class Inference:
    """Evaluation passes over `weights`, which must not change while this is in use."""

    def __init__(
        self, config: CARNetConfig, weights: Weights, exchange: Exchange | None = None
    ) -> None:
        self.config, self.weights, self.exchange = config, weights, exchange
        self._embeddings: dict[bool, Affine] = {}  # the folded bias differs with tables

    def tabulate(self, phases: Tensor) -> Tables:
        """Each layer's two cycle terms for the rows (phase, channel) of `phases`."""
        config = self.config
        cycle = Cycle(self.weights.cycle, phases, config.lookback, self.weights.embed.dtype)
        tables: Tables = []
        for layer in self.weights.layers:
            active, projected = condition(cycle, *layer["cycle_projection"], None, True)
            assert projected is not None
            first = second = None
            if config.variant != "no_ccca":
                first = linear(active, *layer["condition"].inputs(0, config.d_model)).out
            if config.variant != "no_cccr":
                second = linear(projected, redistribution(layer, config)[0].weight).out
            tables.append((first, second))
        return tables

    def encode(
        self,
        window: Window,
        phase: Tensor,
        tables: Tables | None = None,
        which: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`Pass.encode`. With `tables`, sample b is at their phase number `which[b]`, or b."""
        config = self.config
        few = window.rows < config.lookback  # then folding a weight costs more than it saves
        if tables is None and few:
            tables = self.tabulate(phase)
        if tables is None:
            shortcuts = list(self._folded)
        else:
            rows = None
            if which is not None:
                channel = torch.arange(config.channels, device=which.device)
                rows = channel.add(which[:, None], alpha=config.channels).flatten()
            shortcuts = [
                Shortcuts(
                    layer["redistribute"].bias,
                    Tabled(*(None if table is None else Lookup(table, rows) for table in pair)),
                )
                for layer, pair in zip(self.weights.layers, tables, strict=True)
            ]
        narrower = config.lookback < config.d_model and config.variant != "no_cccr"
        if narrower and window.rows >= 4 * config.d_model:
            if (tabled := tables is not None) not in self._embeddings:
                own = redistribution(self.weights.layers[0], config)[1]._replace(
                    bias=shortcuts[0].bias
                )
                self._embeddings[tabled] = fold(own, self.weights.embed)
            weight, bias = self._embeddings[tabled]
            shortcuts[0] = shortcuts[0]._replace(bias=bias, embedding=weight)
        return Pass(config, self.weights, shortcuts, phase, exchange=self.exchange).encode(window)

    def forecast(self, x: Tensor, statistics: Tensor | None) -> Tensor:
        """The forecast [B, H, C] from the results of `encode`."""
        return project(x, self.weights.project, statistics, self.config.channels)

    def error_sums(self, x: Tensor, statistics: Tensor | None, truth: Window) -> Tensor:
        """Partial sums [n, 3] of e², |e| and the scored cells, with no forecast built."""
        return project_errors(x, self.weights.project, statistics, truth, None).sums

    @cached_property
    def _folded(self) -> list[Shortcuts]:
        return fold_cycles(self.config, self.weights)
