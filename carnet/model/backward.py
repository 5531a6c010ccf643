"""The fused backward pass. It mirrors forward.py, and takes its tape off in reverse."""

import torch
from torch import Tensor

from carnet.kernels import pool
from carnet.kernels.cycle import table_gradient
from carnet.kernels.embed import embed_backward
from carnet.kernels.fold import fold_backward
from carnet.kernels.grouped import grouped
from carnet.kernels.linear import Activation, Lookup, linear
from carnet.kernels.noise import drop_twin
from carnet.kernels.norm import norm_backward
from carnet.kernels.project import project_backward
from carnet.kernels.sums import Partial, sample_sums
from carnet.kernels.weight_gradients import Job, weight_gradients
from carnet.model.forward import CONTRACT, EXPAND, UPDATE, Pass
from carnet.model.weights import Weights, by_head, redistribution


class Backward:
    """Writes every gradient of the finished pass `run` into `gradients`, which may hold anything.

    The gradients of activations flow at once. Those of weights queue up as `jobs`, and each layer's
    are computed together.
    """

    def __init__(self, run: Pass, gradients: Weights) -> None:
        self.run, self.config, self.gradients = run, run.config, gradients
        self.statistics = run.tape.pop() if run.config.instance_norm else None
        self.encoded = run.tape.pop()
        self.jobs: list[Job] = []
        self.partials: list[Partial] = []
        self.d_z: Tensor | None = None  # summed over the layers, [B·C, T]

    def from_forecast(self, d_out: Tensor, of_input: bool = False) -> Tensor | None:
        """Start from the forecast's gradient [B, H, C]. Returns that of x if `of_input`."""
        return self.from_rows(project_backward(self.encoded, self.statistics, d_out), of_input)

    def from_rows(self, d_rows: Tensor, of_input: bool = False) -> Tensor | None:
        """Start from the gradient [B·C, H] of the projection's product."""
        weights, wide = self.run.weights, self.gradients.cycle.dtype
        self.jobs.append(Job(d_rows, self.encoded, *self.gradients.project))
        d_x = linear(d_rows, weights.project.weight.T).out
        for index in reversed(range(self.config.layers)):
            d_x = self._feed_forward(index, d_x)
            d_x = self._mixing(index, d_x)
        assert self.d_z is not None
        table_gradient(self.run.cycle, self.d_z, self.gradients.cycle)
        (normed,) = self._take(1)
        if not of_input:
            return None
        d_normed = linear(d_x, weights.embed.weight.T, dtype=wide).out
        forecast = linear(self.encoded, *weights.project, dtype=wide).out
        channels = self.config.channels
        return embed_backward(d_normed, normed, self.statistics, d_rows, forecast, channels)

    def _take(self, count: int) -> list[Tensor]:
        return [self.run.tape.pop() for _ in range(count)][::-1]

    def _finish(
        self, index: int, choice: int, last: str, norm: str, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Undo `Pass._finish`: its x, the gradient of that, and that of the GELU's input."""
        run, layer, grads = self.run, self.run.weights.layers[index], self.gradients.layers[index]
        x, hidden, before, summed, statistics = self._take(5)
        d = norm_backward(d_out, summed, statistics, layer[norm], run.dropout(index, choice))
        self.partials += [Partial(d.gain, grads[norm].weight), Partial(d.shift, grads[norm].bias)]
        self.jobs.append(Job(d.product, hidden, *grads[last]))
        dropout = run.dropout(index, EXPAND) if choice == CONTRACT else None
        d_hidden = linear(d.product, layer[last].weight.T, slope_at=before, dropout=dropout).out
        return x, d.residual, d_hidden

    def _feed_forward(self, index: int, d_out: Tensor) -> Tensor:
        x, d_x, d_hidden = self._finish(index, CONTRACT, "contract", "output_norm", d_out)
        self.jobs.append(Job(d_hidden, x, *self.gradients.layers[index]["expand"]))
        return linear(d_hidden, self.run.weights.layers[index]["expand"].weight.T, add=d_x).out

    def _mixing(self, index: int, d_out: Tensor) -> Tensor:
        """Redistribution, pooling and aggregation, and then the layer's queued jobs."""
        run, config = self.run, self.config
        layer, grads = run.weights.layers[index], self.gradients.layers[index]
        of_cycle, own, of_core = redistribution(layer, config)
        d_of_cycle, d_own, d_of_core = redistribution(grads, config)
        x, d_x, d_hidden = self._finish(index, UPDATE, "update", "update_norm", d_out)
        dropout = run.embedding_dropout if index == 0 else None

        (core,) = self._take(1)
        d_bias = sample_sums(d_hidden, len(core))
        self.jobs.append(Job(d_bias, core, d_of_core.weight))
        d_theta, picks, slots = self._pool(linear(d_bias, of_core.weight.T).out, core)
        cycle = run.cycle if picks is None else run.cycle.picked(picks)
        if run.recomputes:
            stages = dict(run.aggregation(layer, cycle, x, True))
        else:
            names: list[str] = [n for n in ("heads", "mix", "condition") if n in layer]
            names += ["cycle_projection"] * ("condition" in layer)
            stages = dict([(name, Activation(*self._take(2))) for name in names][::-1])

        from_v = config.variant == "no_cccr"
        self.jobs.append(Job(d_hidden, stages["condition"].out if from_v else x, *d_own))
        d_v = linear(d_hidden, own.weight.T).out if from_v else None
        d_branch = self._aggregation(index, stages, x, d_theta, d_v)
        d_projected, d_branch = d_branch[:, : -config.d_model], d_branch[:, -config.d_model :]

        wide, lookup = self.gradients.cycle.dtype, None
        if config.variant != "no_ccca":
            self.jobs.append(Job(d_projected, cycle, *grads["cycle_projection"]))
            weight, add = layer["cycle_projection"].weight.T, self.d_z if from_v else None
            lookup = Lookup(
                linear(d_projected, weight, add=add, dtype=wide).out, slots, sparse=True
            )
        if from_v:
            assert lookup is not None
            self.d_z, d_x = lookup.table, drop_twin(d_x + d_branch, dropout)
        else:
            folded = run.shortcuts[index].cycle
            assert isinstance(folded, Tensor)
            d_folded = torch.empty_like(folded, dtype=wide)
            self.jobs.append(Job(d_hidden, run.cycle, d_folded))
            self.d_z = linear(d_hidden, folded.T, add=self.d_z, lookup=lookup, dtype=wide).out
            lookup = Lookup(d_branch, slots, sparse=True)
            d_x = linear(d_hidden, own.weight.T, add=d_x, lookup=lookup, dropout=dropout).out

        if index == 0:
            self.jobs.append(Job(d_x, run.tape[0], *self.gradients.embed))
        weight_gradients(d_x, self.jobs, self.partials)
        self.jobs, self.partials = [], []
        if not from_v:
            d_projection = grads["cycle_projection"]
            if config.variant == "no_ccca":
                torch._foreach_zero_(list(d_projection))
            fold_backward(of_cycle, layer["cycle_projection"], d_folded, d_of_cycle, d_projection)
        return d_x

    def _pool(self, d_core: Tensor, core: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient of theta's rows and, if those are the drawn ones only, picks and slots."""
        run, channels = self.run, self.config.channels
        if run.exchange:
            d_core = (run.exchange.total(d_core) * self._take(1)[0]).to(core.dtype)
        if run.noise is None:
            theta, score = self._take(2)
            return pool.expect_backward(d_core, theta, core, score).flatten(0, 1), None, None
        (picks,) = self._take(1)
        if not run.sparse:
            return pool.sample_backward(d_core, picks, channels).flatten(0, 1), None, None
        d_theta, slots = pool.sample_backward_slots(d_core, picks, channels)
        return d_theta.flatten(0, 1), picks, slots

    def _aggregation(
        self, index: int, stages: dict[str, Activation], x: Tensor, d: Tensor, d_v: Tensor | None
    ) -> Tensor:
        """From theta's gradient `d` to that of [Z', X] before the GELU, or of X in `no_ccca`."""
        layer, grads = self.run.weights.layers[index], self.gradients.layers[index]
        inputs = list(stages.values())
        if "condition" not in stages:
            inputs.insert(0, Activation(x, None))
        for name, (out, before) in zip(reversed([*stages, "score"]), inputs[::-1], strict=False):
            heads = self.config.heads if name == "heads" else 1
            self.jobs.append(Job(d, out, *grads[name], heads))
            if name == "heads":
                d = grouped(d, by_head(layer, self.config).mT, slope_at=before).out
            else:
                add = d_v if name == "mix" else None
                d = linear(d, layer[name].weight.T, add=add, slope_at=before).out
        return d
