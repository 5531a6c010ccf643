"""The fused forward pass, written once over operations that are kernels or their twins.

Activations are rows (sample, channel). docs/architecture.md has the algebra that saves work.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from carnet.kernels import pool
from carnet.kernels.condition import condition
from carnet.kernels.cycle import Cycle
from carnet.kernels.embed import embed
from carnet.kernels.fold import Affine, fold
from carnet.kernels.grouped import grouped
from carnet.kernels.linear import Activation, Lookup, linear
from carnet.kernels.noise import Dropout, Noise
from carnet.kernels.norm import residual_norm
from carnet.kernels.redistribute import Folded, redistribute
from carnet.kernels.window import Window
from carnet.model.config import CARNetConfig
from carnet.model.weights import LayerWeights, Weights, by_head, redistribution

# Each random choice has a site: 0 is the embedding's dropout, then these for each layer in turn.
POOL, UPDATE, EXPAND, CONTRACT = range(4)

COPYING_DEVICES = ("cpu",)


class Exchange(Protocol):
    """What a pass asks of the other devices when each holds some of the channels."""

    def pool(self, core: Tensor, score: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """Merge the devices' pooling. Returns the core and this device's share of it, [B, k]."""

    def total(self, part: Tensor) -> Tensor:
        """The sum of `part` over the devices."""


class Tabled(NamedTuple):
    """A layer's two cycle terms, which at inference depend on phase and channel alone."""

    condition: Lookup | None
    redistribute: Lookup | None


class Shortcuts(NamedTuple):
    """What a layer takes ready-made, since it does not depend on the input."""

    bias: Tensor  # of the redistribution, with what was folded into it
    cycle: Tensor | Tabled | None  # the folded weight [d, T], or tables
    embedding: Tensor | None = None  # the embedding folded into the channel's share, [d, T]


def fold_cycles(config: CARNetConfig, weights: Weights) -> list[Shortcuts]:
    """Fold each layer's cycle projection into its redistribution."""
    if config.variant == "no_cccr":
        return [Shortcuts(layer["redistribute"].bias, None) for layer in weights.layers]
    folds = (fold(redistribution(w, config)[0], w["cycle_projection"]) for w in weights.layers)
    return [Shortcuts(bias, weight) for weight, bias in folds]


@dataclass
class Pass:
    """One batch on its way through the network. With `noise` it trains, without it evaluates.

    With `keep`, the forward pass stacks on `tape` what the backward pass takes off again.
    """

    config: CARNetConfig
    weights: Weights
    shortcuts: Sequence[Shortcuts]
    phase: Tensor
    noise: Noise | None = None
    keep: bool = False
    exchange: Exchange | None = None
    tape: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        config, weights = self.config, self.weights
        self.cycle = Cycle(weights.cycle, self.phase, config.lookback, weights.embed.dtype)
        # Only the k drawn rows of a sample have a gradient in the aggregation branch, unless an
        # ablation uses its input or output elsewhere. A GPU is short of bandwidth and recomputes
        # those rows. A CPU is short of arithmetic and copies them, which pays off sooner.
        copies = self.phase.device.type in COPYING_DEVICES
        self.sparse = (
            self.noise is not None
            and config.channels >= (1.25 if copies else 2) * config.d_core
            and config.variant in ("full", "no_mhca")
        )
        self.recomputes = self.sparse and not copies

    def site(self, index: int, choice: int) -> Noise | None:
        return None if self.noise is None else self.noise._replace(site=1 + 4 * index + choice)

    def dropout(self, index: int, choice: int) -> Dropout | None:
        noise, rate = self.site(index, choice), self.config.dropout
        return Dropout(noise, rate, self.config.channels) if noise and rate else None

    @cached_property
    def embedding_dropout(self) -> Dropout | None:
        rate = self.config.embedding_dropout
        return Dropout(self.noise, rate, self.config.channels) if self.noise and rate else None

    def save(self, *tensors: Tensor | None) -> None:
        if self.keep:
            self.tape += [tensor for tensor in tensors if tensor is not None]

    def encode(self, window: Window) -> tuple[Tensor, Tensor | None]:
        """The last layer's output [B·C, d] and the statistics of instance norm."""
        wanted = self.keep or self.shortcuts[0].embedding is not None
        x, normed, statistics = embed(
            *self.weights.embed, window, self.config.instance_norm, self.embedding_dropout, wanted
        )
        self.save(normed)
        for index, layer in enumerate(self.weights.layers):
            hidden = self._redistribute(index, x, normed)
            x = self._finish(hidden, x, layer["update"], layer["update_norm"], index, UPDATE)
            dropout = self.dropout(index, EXPAND)
            hidden = linear(x, *layer["expand"], gelu=True, keep=self.keep, dropout=dropout)
            x = self._finish(hidden, x, layer["contract"], layer["output_norm"], index, CONTRACT)
        self.save(x, statistics)
        return x, statistics

    def aggregation(
        self, layer: LayerWeights, cycle: Cycle | Lookup, x: Tensor, keep: bool
    ) -> Iterator[tuple[str, Activation]]:
        """The aggregation branch up to the input of `score`: each map's name and activation."""
        if self.config.variant != "no_ccca":
            if isinstance(cycle, Lookup):
                own = layer["condition"].weight[:, self.config.d_model :]
                stage = linear(x, own, gelu_input=True, lookup=cycle, gelu=True)
            else:
                stage = condition(cycle, *layer["cycle_projection"], x, keep)
                yield "cycle_projection", stage
                stage = linear(stage.out, *layer["condition"], gelu=True, keep=keep)
            yield "condition", stage
            x = stage.out
        yield "mix", (stage := linear(x, *layer["mix"], gelu=True, keep=keep))
        if self.config.variant != "no_mhca":
            weight = by_head(layer, self.config)
            yield "heads", grouped(stage.out, weight, layer["heads"].bias, gelu=True, keep=keep)

    def _redistribute(self, index: int, x: Tensor, normed: Tensor | None) -> Activation:
        config, layer, ready = self.config, self.weights.layers[index], self.shortcuts[index]
        tabled = ready.cycle if isinstance(ready.cycle, Tabled) else Tabled(None, None)
        keep = self.keep and not self.recomputes
        _, own, of_core = redistribution(layer, config)
        source, weight, last = x, own.weight, x
        kept: list[Tensor | None] = []
        for name, stage in self.aggregation(layer, tabled.condition or self.cycle, x, keep):
            last = stage.out
            if keep:
                kept += stage
            if name == "condition" and config.variant == "no_cccr":
                source = last
        core = self._pool(index, linear(last, *layer["score"]).out, kept)
        if ready.embedding is not None and normed is not None:
            source, weight = normed, ready.embedding
        share = Folded(self.cycle, ready.cycle) if isinstance(ready.cycle, Tensor) else None
        sample_bias = linear(core, of_core.weight, ready.bias).out
        return redistribute(source, weight, sample_bias, share or tabled.redistribute, self.keep)

    def _pool(self, index: int, theta: Tensor, kept: list[Tensor | None]) -> Tensor:
        """The core. The branch's `kept` activations go on the tape, in the rows that matter."""
        theta = theta.view(-1, self.config.channels, self.config.d_core)
        if noise := self.site(index, POOL):
            core, score, picks = pool.sample(theta, noise)
            if kept and self.sparse:
                rows = self.cycle.picked(picks).rows()
                kept = [t if t is None else t.index_select(0, rows) for t in kept]
            self.save(*kept, picks)
        else:
            core, score = pool.expect(theta)
            self.save(*kept, theta, score)
        if self.exchange:
            core, share = self.exchange.pool(core, score, noise is not None)
            self.save(share)
        self.save(core)
        return core

    def _finish(
        self, hidden: Activation, x: Tensor, last: Affine, norm: Affine, index: int, choice: int
    ) -> Tensor:
        result = residual_norm(hidden.out, last, x, norm, self.dropout(index, choice), self.keep)
        self.save(x, *hidden, *result[1:])
        return result.out
