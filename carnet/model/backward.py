"""The fused backward pass. It mirrors forward.py, and uses up what that saved."""

import torch
from torch import Tensor

from carnet.kernels import pool
from carnet.kernels.condition import condition_backward
from carnet.kernels.core import core_backward
from carnet.kernels.cycle import table_gradient
from carnet.kernels.embed import embed_backward
from carnet.kernels.fold import FoldGradient, fold_backward
from carnet.kernels.heads import score_heads_backward
from carnet.kernels.linear import Lookup, Term, linear
from carnet.kernels.noise import Dropout
from carnet.kernels.norm import norm_backward
from carnet.kernels.streams import Aside
from carnet.kernels.sums import Partial, add_partials
from carnet.kernels.weight_gradients import WeightGradient, weight_gradients
from carnet.model.forward import CONTRACT, EXPAND, HALVES, LAYERS_A_LAUNCH, UPDATE, Pass
from carnet.model.saved import Named
from carnet.model.weights import Weights, conditioning, redistribution

HELD_CELLS = 2**24  # of an activation, from which each layer's are given up as soon as can be


class Backward:
    """Writes the gradients of the finished pass `run` into `gradients`, which may hold anything.

    The gradients of activations flow at once. Those of the weights and of the cycle queue up, and
    several layers' are computed together.
    """

    def __init__(self, run: Pass, gradients: Weights) -> None:
        self.run, self.gradients, self.ends = run, gradients, run.saved.ends
        self.wide = gradients.cycle.dtype
        self.jobs: list[WeightGradient] = []
        self.partials: list[Partial] = []
        self.folds: list[FoldGradient] = []
        self.cycle_terms: list[Term] = []
        self.d_z: Tensor | None = None  # summed over the layers, [B·C, T]

    def from_projection(self, tokens: Tensor, d_rows: Tensor) -> Tensor:
        """`from_tokens`, from the gradient [B·C, H] of the projection's product."""
        self.jobs.append(WeightGradient(d_rows, tokens, *self.gradients.project))
        return self.from_tokens(linear(d_rows, self.run.weights.project.weight.T).out)

    def from_tokens(self, d_x: Tensor) -> Tensor:
        """From the last tokens' gradient [B·C, d] to the embedding's, before its dropout."""
        at_once = self.run.on_cpu or d_x.numel() >= HELD_CELLS
        for index in reversed(range(self.run.config.layers)):
            saved = self.run.saved.layers.pop()
            d_x = self._mixing(index, saved, self._feed_forward(index, saved, d_x))
            if index == 0:
                self.jobs.append(WeightGradient(d_x, self.ends["normed"], *self.gradients.embed))
            if index == 0 or at_once or len(self.folds) == LAYERS_A_LAUNCH:
                self._work_off(d_x, index == 0)
        return d_x

    def of_window(self, d_embedded: Tensor, tokens: Tensor | None, d_rows: Tensor | None) -> Tensor:
        """The gradient of x [B, T, C]. Give the last two if the pass went on to a forecast."""
        weights, ends = self.run.weights, self.ends
        d_normed = linear(d_embedded, weights.embed.weight.T, dtype=self.wide).out
        forecast = None if tokens is None else linear(tokens, *weights.project, dtype=self.wide).out
        normed, statistics = ends["normed"], ends.get("statistics")
        return embed_backward(d_normed, normed, statistics, d_rows, forecast, self.run.channels)

    def _finish(
        self, index: int, choice: int, saved: Named, d_out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Undo `Pass._finish`. Returns the gradients of its x and of the GELU's input."""
        run, layer, grads = self.run, self.run.weights.layers[index], self.gradients.layers[index]
        last, norm = HALVES[choice]
        summed, statistics = saved.pop(f"{last}_summed"), saved.pop(f"{last}_statistics")
        d = norm_backward(d_out, summed, statistics, layer[norm], run.dropout(index, choice))
        self.partials += [Partial(d.gain, grads[norm].weight), Partial(d.shift, grads[norm].bias)]
        self.jobs.append(WeightGradient(d.product, saved.pop(f"{last}_hidden"), *grads[last]))
        before = saved.pop(f"{last}_hidden_before")
        dropout = run.dropout(index, EXPAND) if choice == CONTRACT else None
        d_hidden = linear(d.product, layer[last].weight.T, slope_at=before, dropout=dropout).out
        return d.residual, d_hidden

    def _feed_forward(self, index: int, saved: Named, d_out: Tensor) -> Tensor:
        d_x, d_hidden = self._finish(index, CONTRACT, saved, d_out)
        expand, d_expand = (w.layers[index]["expand"] for w in (self.run.weights, self.gradients))
        self.jobs.append(WeightGradient(d_hidden, saved.pop("contract_x"), *d_expand))
        return _through(d_hidden, expand.weight, d_x, None)

    def _mixing(self, index: int, saved: Named, d_out: Tensor) -> Tensor:
        """Redistribution, pooling and aggregation."""
        run, layer, grads = self.run, self.run.weights.layers[index], self.gradients.layers[index]
        of_cycle, own, of_core = redistribution(layer)
        d_of_cycle, d_own, d_of_core = redistribution(grads)
        x, z = saved["update_x"], self.ends["z"]
        d_x, d_hidden = self._finish(index, UPDATE, saved, d_out)
        dropout = run.embedding_dropout if index == 0 else None
        # The one large product runs beside the branch's small ones, and they add to it at the end.
        direct = Aside(run.device, _through, d_hidden, own.weight, d_x, dropout)

        d_share, d_theta = self._pool(saved, d_hidden, of_core.weight)
        weights = layer["heads"].weight, layer["score"].weight
        befores = saved.pop("heads_before"), saved.pop("mix_before")
        d_heads, d_mix = score_heads_backward(d_theta, *weights, *befores)
        d_condition = linear(
            d_mix, layer["mix"].weight.T, slope_at=saved.pop("condition_before")
        ).out
        d_x = direct.result()
        inputs = saved.pop("cycle_before"), saved.get("drawn_x", x)
        d_cycle = condition_backward(
            d_condition, layer["condition"].weight, *inputs, d_x, saved.get("rows"), dropout
        )

        projection, d_projection = layer["cycle_projection"], grads["cycle_projection"]
        d_folded = torch.empty_like(saved["folded"], dtype=self.wide)
        d_with_cycle, d_with_own = conditioning(grads)
        self.jobs += [
            WeightGradient(d_hidden, x, *d_own),
            WeightGradient(d_hidden, z, d_folded),
            WeightGradient(d_theta, saved["heads"], *grads["score"]),
            WeightGradient(d_heads, saved["mix"], *grads["heads"]),
            WeightGradient(d_mix, saved["condition"], *grads["mix"]),
            WeightGradient(d_condition, saved["active"], *d_with_own),
            WeightGradient(d_condition, saved["cycle"], d_with_cycle.weight),
            WeightGradient(d_cycle, saved.get("drawn_z", z), *d_projection),
            WeightGradient(d_share, saved["core"], d_of_core.weight),
        ]
        self.folds.append(FoldGradient(of_cycle, projection, d_of_cycle, d_projection, d_folded))
        self.cycle_terms += [
            Term(d_hidden, saved["folded"].T),
            Term(d_cycle, projection.weight.T, saved.get("slots")),
        ]
        return d_x

    def _pool(self, saved: Named, d_hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the core's share [B, d], and of theta in the branch's rows."""
        core, exchange = saved["core"], self.run.shard.exchange
        places = saved.get("places", saved.get("picks"))
        each = len(saved["heads"]) // len(core)
        if places is not None and not exchange:
            return core_backward(d_hidden, weight, len(core), places, each)
        d_share, d_core = core_backward(d_hidden, weight, len(core))
        if exchange:
            d_core = (exchange.total(d_core) * saved["share"]).to(core.dtype)
        if places is None:
            d_theta = pool.expect_backward(d_core, saved["theta"], core, saved["score"])
        else:
            d_theta = pool.sample_backward(d_core, places, each)
        return d_share, d_theta.flatten(0, 1)

    def _work_off(self, like: Tensor, last: bool) -> None:
        """Compute what has queued up."""
        queued = self.partials, self.cycle_terms, self.d_z
        rest = Aside(self.run.device, self._norms_and_cycle, like, *queued, last)
        weight_gradients(like, self.jobs)
        fold_backward(like, self.folds)
        self.d_z = rest.result()
        self.jobs, self.partials, self.folds, self.cycle_terms = [], [], [], []

    def _norms_and_cycle(
        self, like: Tensor, norms: list[Partial], terms: list[Term], d_z: Tensor | None, last: bool
    ) -> Tensor:
        add_partials(like, norms, True)
        add = None if d_z is None else Lookup(d_z)
        d_z = linear(terms[0].x, terms[0].weight, terms=terms[1:], add=add, dtype=self.wide).out
        if last:
            table_gradient(d_z, self.run.phase, self.gradients.cycle)
        return d_z


def _through(d_hidden: Tensor, weight: Tensor, d_x: Tensor, dropout: Dropout | None) -> Tensor:
    """The gradient of a half-layer's input: through its first product, plus the residual's."""
    return linear(d_hidden, weight.T, add=Lookup(d_x), dropout=dropout).out
