"""Forecasting with fixed weights, where more of the work can be done ahead or shared."""

from functools import cached_property

from torch import Tensor

from carnet.kernels.cycle import Cycle, gather_twin
from carnet.kernels.fold import Affine, fold
from carnet.kernels.linear import Lookup, linear
from carnet.kernels.project import project, project_errors
from carnet.kernels.window import Window
from carnet.model.config import CARNetConfig
from carnet.model.forward import Exchange, LayerTerms, Pass, Shard, activate_cycle, fold_cycles
from carnet.model.weights import Weights, conditioning, redistribution

Tables = list[tuple[Tensor, Tensor]]


class Inference:
    """Evaluation passes over `weights`, which must not change while this is in use."""

    def __init__(
        self, config: CARNetConfig, weights: Weights, exchange: Exchange | None = None
    ) -> None:
        self.config, self.weights, self.shard = config, weights, Shard(exchange=exchange)
        self.channels = weights.cycle.shape[1]
        self._embeddings: dict[bool, Affine] = {}  # the folded bias differs with tables

    def tabulate(self, phases: Tensor) -> Tables:
        """Each layer's two cycle terms for the rows (phase, channel) of `phases`."""
        weights = self.weights
        z = gather_twin(Cycle(weights.cycle, phases), self.config.lookback, weights.dtype)
        tables: Tables = []
        for layer in weights.layers:
            active, projected = activate_cycle(layer, z, True)
            assert projected is not None
            first = linear(active, *conditioning(layer)[0]).out
            tables.append((first, linear(projected, redistribution(layer)[0].weight).out))
        return tables

    def encode(
        self,
        window: Window,
        phase: Tensor,
        tables: Tables | None = None,
        which: Tensor | None = None,
        add: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`Pass.encode`. With `tables`, sample b takes their phase `which[b]`, wrapped, or b."""
        config, layers = self.config, self.weights.layers
        few = window.rows < config.lookback  # then folding a weight costs more than it saves
        if tables is None and few:
            tables = self.tabulate(phase)
        if tables is None:
            terms = list(self._folded)
        else:
            terms = [
                LayerTerms(layer["redistribute"].bias, tables=(Lookup(a, which), Lookup(b, which)))
                for layer, (a, b) in zip(layers, tables, strict=True)
            ]
        if add is None and config.lookback < config.d_model <= window.rows // 4:
            if (tabled := tables is not None) not in self._embeddings:
                own = redistribution(layers[0])[1]._replace(bias=terms[0].bias)
                (self._embeddings[tabled],) = fold(own.weight, [own], [self.weights.embed])
            weight, bias = self._embeddings[tabled]
            terms[0] = terms[0]._replace(bias=bias, embedding=weight)
        return Pass(config, self.weights, phase, shard=self.shard).encode(window, add, terms)

    def forecast(self, x: Tensor, statistics: Tensor | None) -> Tensor:
        """The forecast [B, H, C] from the results of `encode`."""
        return project(x, self.weights.project, statistics, self.channels)

    def error_sums(self, x: Tensor, statistics: Tensor | None, truth: Window) -> Tensor:
        """Partial sums [n, 3] of e², |e| and the scored cells, with no forecast built."""
        return project_errors(x, self.weights.project, statistics, truth, None).sums

    @cached_property
    def _folded(self) -> list[LayerTerms]:
        return fold_cycles(self.weights)
