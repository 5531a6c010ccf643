"""The fused forward pass, written once over operations that are kernels or their twins.

Activations are rows (sample, channel). docs/architecture.md has the algebra that saves work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from carnet.kernels import pool
from carnet.kernels.cycle import Cycle
from carnet.kernels.drawn import take_drawn
from carnet.kernels.embed import embed
from carnet.kernels.fold import fold
from carnet.kernels.heads import score_heads
from carnet.kernels.linear import Activation, Lookup, Term, linear
from carnet.kernels.noise import Dropout, Noise
from carnet.kernels.norm import Normed, residual_norm
from carnet.kernels.streams import Aside
from carnet.kernels.window import Window
from carnet.model.config import CARNetConfig
from carnet.model.saved import BRANCH, Named, Saved, present
from carnet.model.weights import LayerWeights, Weights, conditioning, redistribution

# Each random choice has a site: 0 is the embedding's dropout, then these for each layer in turn.
POOL, UPDATE, EXPAND, CONTRACT = range(4)
HALVES = {UPDATE: ("update", "update_norm"), CONTRACT: ("contract", "output_norm")}

CPU_DEVICES = ("cpu",)
# Only the k drawn rows of a sample have a gradient in the aggregation branch. From these many
# channels for each of them, the backward pass takes just those rows, and a GPU computes their wide
# stages again rather than write them for all rows.
SPARSE_FROM, RECOMPUTED_FROM = 1.25, 8
LAYERS_A_LAUNCH = 4  # whose tensors one kernel takes as arguments


class Exchange(Protocol):
    """What a pass asks of the other devices when each holds some of the channels."""

    def pool(self, core: Tensor, score: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """Merge the devices' pooling. Returns the core and this device's share of it, [B, k]."""

    def total(self, part: Tensor) -> Tensor:
        """The sum of `part` over the devices."""


class Shard(NamedTuple):
    """Where one device's part of a batch lies in the whole, so that it draws what one would."""

    first_sample: int = 0
    first_channel: int = 0
    exchange: Exchange | None = None  # if the channels are split


class LayerTerms(NamedTuple):
    """What a layer takes ready-made, since it does not depend on the window.

    The cycle's share comes as a `folded` weight or, at inference, as `tables` by phase and channel.
    """

    bias: Tensor  # of the redistribution, with what was folded into it
    folded: Tensor | None = None  # [d, T]
    tables: tuple[Lookup, Lookup] | None = None  # for the aggregation, and the redistribution
    embedding: Tensor | None = None  # the embedding folded into the channel's own share, [d, T]


def fold_cycles(weights: Weights) -> list[LayerTerms]:
    """Fold each layer's cycle projection into its redistribution."""
    terms = []
    for first in range(0, len(weights.layers), LAYERS_A_LAUNCH):
        layers = weights.layers[first : first + LAYERS_A_LAUNCH]
        outers = [redistribution(layer)[0] for layer in layers]
        folds = fold(weights.embed.weight, outers, [layer["cycle_projection"] for layer in layers])
        terms += [LayerTerms(bias, weight) for weight, bias in folds]
    return terms


def activate_cycle(layer: LayerWeights, z: Tensor, keep: bool) -> Activation:
    """GELU(Z'), the cycle's half of the aggregation's input."""
    return linear(z, *layer["cycle_projection"], gelu=True, keep=keep)


def _condition_and_mix(
    layer: LayerWeights, active: Tensor, cycle: Activation | Lookup, keep: bool
) -> Named:
    """The aggregation's wide stages, from GELU(X) and the cycle's half or its finished product."""
    of_cycle, own = conditioning(layer)
    if isinstance(cycle, Lookup):
        stages = {"condition": linear(active, own.weight, add=cycle, gelu=True)}
    else:
        terms = [Term(cycle.out, of_cycle.weight)]
        stages = {
            "cycle": cycle,
            "condition": linear(active, *own, terms=terms, gelu=True, keep=keep),
        }
    stages["mix"] = linear(stages["condition"].out, *layer["mix"], gelu=True, keep=keep)
    befores = {f"{name}_before": stage.before for name, stage in stages.items()}
    return present(active=active, **{name: s.out for name, s in stages.items()}, **befores)


def _drawn_branch(layer: LayerWeights, x: Tensor, z: Tensor, kept: Named, picks: Tensor) -> Named:
    """The branch in the drawn rows alone: those of `kept`, and computed again where it has none."""
    places, rows, slots, (x, z, *taken) = take_drawn(x, [z, *kept.values()], picks)
    branch = dict(zip(kept, taken, strict=True))
    if len(branch) < len(BRANCH):
        branch |= _condition_and_mix(layer, branch["active"], activate_cycle(layer, z, True), True)
    return branch | present(drawn_x=x, drawn_z=z, places=places, rows=rows, slots=slots)


@dataclass
class Pass:
    """One batch on its way through the network.

    With the generator's `state` it trains, and without it evaluates. With `keep` it fills `saved`.
    The number of channels is that of the cycle table in `weights`.
    """

    config: CARNetConfig
    weights: Weights
    phase: Tensor
    state: Tensor | None = None
    keep: bool = False
    shard: Shard = field(default_factory=Shard)
    saved: Saved = field(default_factory=Saved)

    def __post_init__(self) -> None:
        self.device, self.channels = self.phase.device, self.weights.cycle.shape[1]
        self.on_cpu, ratio = self.device.type in CPU_DEVICES, self.channels / self.config.d_core
        self.sparse = self.keep and self.state is not None and ratio >= SPARSE_FROM
        self.recomputes = self.sparse and not self.on_cpu and ratio >= RECOMPUTED_FROM

    def noise(self, site: int) -> Noise | None:
        return None if self.state is None else Noise(self.state, site, *self.shard[:2])

    def dropout(self, index: int, choice: int) -> Dropout | None:
        return self._dropout(1 + 4 * index + choice, self.config.dropout)

    @cached_property
    def embedding_dropout(self) -> Dropout | None:
        return self._dropout(0, self.config.embedding_dropout)

    def _dropout(self, site: int, rate: float) -> Dropout | None:
        noise = self.noise(site)
        return Dropout(noise, rate, self.channels) if noise and rate else None

    def encode(
        self, window: Window, add: Tensor | None = None, terms: Sequence[LayerTerms] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The last layer's tokens [B·C, d] and the statistics of instance norm.

        `add` [B·C, d] joins the embedding. Without `terms`, the cycles are folded on the way.
        """
        layers, keep = self.weights.layers, self.keep
        folding = None if terms else Aside(self.device, fold_cycles, self.weights)
        active: Tensor | None  # GELU(x), while a layer follows
        x, active, normed, statistics, z = embed(
            *self.weights.embed,
            window,
            norm=self.config.instance_norm,
            cycle=None if terms and terms[0].tables else Cycle(self.weights.cycle, self.phase),
            add=add,
            dropout=self.embedding_dropout,
            keep=keep or bool(terms and terms[0].embedding is not None),
        )
        keep_branch = keep and not self.recomputes
        upcoming: Aside[Activation] | None = None
        for index, layer in enumerate(layers):
            cycle: Activation | Lookup
            if z is None:
                tables = terms[index].tables
                assert tables is not None
                cycle = tables[0]
            else:
                cycle = upcoming.result() if upcoming else activate_cycle(layer, z, keep_branch)
            assert active is not None
            branch = _condition_and_mix(layer, active, cycle, keep_branch)
            del cycle
            if z is not None and index + 1 < len(layers):  # pooling leaves most of a card idle
                upcoming = Aside(self.device, activate_cycle, layers[index + 1], z, keep_branch)
            saved: Named = {}
            core, drawing = self._aggregate(index, x, z, branch, saved)
            del branch
            if folding and index == 0:
                terms = folding.result()
            saved |= present(folded=terms[index].folded)
            hidden = self._redistribute(layer, terms[index], x, normed, z, core)
            x = self._finish(index, UPDATE, hidden, x, saved).out
            dropout = self.dropout(index, EXPAND)
            hidden = linear(x, *layer["expand"], gelu=True, keep=keep, dropout=dropout)
            x, active, *_ = self._finish(index, CONTRACT, hidden, x, saved)
            if keep:
                self.saved.layers.append(saved | (drawing.result() if drawing else {}))
        if keep:
            self.saved.ends = present(normed=normed, statistics=statistics, z=z)
        return x, statistics

    def _aggregate(
        self, index: int, x: Tensor, z: Tensor | None, branch: Named, saved: Named
    ) -> tuple[Tensor, Aside[Named] | None]:
        """The core from the `branch` so far, and the work on its drawn rows if there is any."""
        layer, drawing = self.weights.layers[index], None
        theta, heads, before = score_heads(branch["mix"], layer["heads"], layer["score"], self.keep)
        theta = theta.view(-1, self.channels, self.config.d_core)
        if noise := self.noise(1 + 4 * index + POOL):
            core, score, saved["picks"] = pool.sample(theta, noise)
        else:
            core, score = pool.expect(theta)
            saved |= {"theta": theta, "score": score}
        if self.recomputes:
            branch = {"active": branch["active"]}
        branch |= present(heads=heads, heads_before=before)
        if self.sparse:
            drawing = Aside(self.device, _drawn_branch, layer, x, z, branch, saved["picks"])
        elif self.keep:
            saved |= branch
        if self.shard.exchange:
            core, saved["share"] = self.shard.exchange.pool(core, score, noise is not None)
        saved["core"] = core
        return core, drawing

    def _redistribute(
        self,
        layer: LayerWeights,
        ready: LayerTerms,
        x: Tensor,
        normed: Tensor | None,
        z: Tensor | None,
        core: Tensor,
    ) -> Activation:
        """GELU([Z', X, core]·Wᵀ + b), as a sum of each part's product."""
        _, own, of_core = redistribution(layer)
        weight, terms = own.weight, [Term(core, of_core.weight)]
        if ready.embedding is not None and normed is not None:
            x, weight = normed, ready.embedding
        if ready.folded is not None and z is not None:
            terms.append(Term(z, ready.folded))
        table = ready.tables[1] if ready.tables else None
        return linear(x, weight, ready.bias, terms=terms, add=table, gelu=True, keep=self.keep)

    def _finish(
        self, index: int, choice: int, hidden: Activation, x: Tensor, saved: Named
    ) -> Normed:
        """A half-layer's last product, residual and LayerNorm."""
        (last, norm), layer = HALVES[choice], self.weights.layers[index]
        activate = choice == CONTRACT and index + 1 < self.config.layers
        dropout = self.dropout(index, choice)
        done = residual_norm(hidden.out, layer[last], x, layer[norm], dropout, self.keep, activate)
        if self.keep:
            kept = present(x=x, hidden=hidden.out, hidden_before=hidden.before)
            kept |= present(summed=done.summed, statistics=done.statistics)
            saved |= {f"{last}_{name}": tensor for name, tensor in kept.items()}
        return done
