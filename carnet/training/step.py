"""One training step: batch, forward, loss, backward and Adam, with no word from the host."""

import weakref
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.kernels.adam import ARRIVALS, POSITION, SEED, STEP, Moments, Progress, adam
from carnet.kernels.project import Slope, project, project_backward, project_errors
from carnet.model.backward import Backward
from carnet.model.forward import Pass, Shard
from carnet.model.module import CARNet
from carnet.model.precision import autocast, compute_dtype
from carnet.model.replay import Replayed
from carnet.model.weights import arrange, is_matrix
from carnet.training import ranks
from carnet.training.flat import Flat
from carnet.training.losses import LOSSES, Loss, summed
from carnet.training.plan import Plan
from carnet.training.windows import Windows

_HEADER = ARRIVALS + 1  # the numbers of a schedule's row before those of its batch


def is_fused(model: nn.Module) -> bool:
    """Whether `model` is just the fused passes, so that they can be run without it."""
    return (
        type(model) is CARNet
        and model.backend == "fused"
        and not model.altered()
        and model.capturable
        and all(p.dtype == torch.float32 for p in model.parameters())
    )


class Step:
    """`begin` an epoch, then call this `count` times. On a GPU each call replays one graph.

    All that changes between steps is in device memory: the learning rate, the step number that
    keys the draws, and a schedule with a row for each batch's windows.

    A graph repeats the device's work and none of Python's. So a module is captured only if its
    attribute `capturable` is true, and the same goes for a loss function. Among ranks, each takes
    its own samples or channels of the same batch, and no graph is used.
    """

    def __init__(self, model: nn.Module, windows: Windows, plan: Plan, lookback: int) -> None:
        self.model, self.windows, self.lookback = model, windows, lookback
        self.count, self.size = plan.batches(len(windows))
        self.parallel = parallel = windows.parallel
        self._samples = parallel.samples(self.size)
        self._own = own = self._samples.stop - self._samples.start
        self.device = device = windows.values.device
        self.dtype = compute_dtype(plan.precision, device)
        self.loss = plan.loss if callable(plan.loss) else LOSSES[plan.loss]
        # Every scored cell weighs the same, whichever batch it falls in.
        first, last = map(int, windows.origins.aminmax())
        scored = windows.truth[first : last + windows.horizon].isnan().logical_not_()
        per_row = max(int(parallel.over_channels(scored.count_nonzero())), 1) / len(scored)
        self.scale = 1 / (self.size * windows.horizon * per_row)

        self.fused = is_fused(model) and all(p.requires_grad for p in model.parameters())
        if parallel.count > 1 and not self.fused:
            raise CarnetError("Only a fused CARNet with no frozen weights trains on several ranks.")
        # The projection's kernel can compute a pointwise loss, with no forecast built.
        pointwise = isinstance(self.loss, Loss) and not self.loss.spectral
        self._pointwise = self.loss if self.fused and pointwise else None
        self.flat = flat = Flat(model)
        # The cycle table comes first, and is all that ranks with different channels do not share.
        shared = flat.starts["embed.weight"] if parallel.by_channel else 0
        self._shared_gradient = flat.gradient[shared:]
        if parallel.count > 1:
            ranks.copy_first(flat.weights[shared:])

        half = own + own % 2  # keeps the phases aligned, whatever the batch size
        self._starts = slice(_HEADER, _HEADER + own)
        self._phases = slice(_HEADER + half, _HEADER + half + own)
        self._schedule = torch.zeros(
            self.count, _HEADER + 2 * half, dtype=torch.long, device=device
        )
        self._current = torch.zeros_like(self._schedule[0])
        self.counters = self._current[:ARRIVALS]  # seed, step, and position in the epoch
        self.counters[SEED], self.counters[STEP] = plan.seed, 1
        self._totals = flat.weights.new_zeros(3 if self._pointwise else 1)
        zeros = torch.zeros_like(flat.weights), torch.zeros_like(flat.weights)
        self.moments = Moments(*zeros, self.counters[STEP], flat.weights.new_zeros(()))
        self.average = flat.weights.clone() if plan.average else None
        self._copy: Tensor | None = None
        if isinstance(model, CARNet) and self.fused:
            named = flat.views(flat.weights)
            if self.dtype != torch.float32:
                self._copy = flat.weights.to(self.dtype)
                named |= {n: t for n, t in flat.views(self._copy).items() if is_matrix(n, t)}
            self._config = model.config
            self._weights = arrange(named, model.config)
            self._gradients = arrange(flat.views(flat.gradient), model.config)

        parts = [model] if isinstance(self.loss, Loss) else [model, self.loss]
        captured = parallel.count == 1 and all(getattr(p, "capturable", False) for p in parts)
        weak: Any = weakref.proxy(self)  # a reference cycle would keep the graph's memory
        work = partial(Step._step, weak)
        self._replay = Replayed(work, device) if captured else work

    def begin(self, order: Tensor, rate: float) -> None:
        """Take the next batches from the windows numbered `order`, at the learning rate `rate`."""
        chosen = order[: self.count * self.size].to(self.windows.origins.device)
        origins = self.windows.origins[chosen].to(self.device).view(self.count, self.size)
        origins, schedule = origins[:, self._samples], self._schedule
        schedule[:, POSITION] = torch.arange(self.count, device=self.device)
        schedule[:, self._starts] = origins - self.lookback
        schedule[:, self._phases] = self.windows.phase.to(self.device)[origins]
        self._current[POSITION:] = schedule[0, POSITION:]
        self.moments.rate.fill_(rate)
        if self._copy is not None:
            self._copy.copy_(self.flat.weights)
        self._totals.zero_()
        self.model.train()

    def __call__(self) -> None:
        self._replay()

    def mean_loss(self) -> float:
        """The mean loss of the steps since `begin`. It waits for them."""
        total = self._totals.cpu().double()
        if isinstance(loss := self._pointwise, Loss):
            total = total @ total.new_tensor([loss.squared, loss.absolute, 0])
        return float(self.parallel.total(total)) * self.scale / self.count

    def close(self, weights: Tensor) -> None:
        """Leave the model with `weights`, laid out like `flat.weights`, and free the graph."""
        self.flat.release(weights)
        vars(self).pop("_replay", None)

    @torch.no_grad()
    def _step(self) -> None:
        flat, starts, phase = self.flat, self._current[self._starts], self._current[self._phases]
        if self._own:
            # Inference mode makes each call cheaper, but autograd and gloo's threads cannot use it.
            bare = self._pointwise and self.parallel.count == 1
            mode = torch.inference_mode() if bare else nullcontext()
            with mode, autocast(torch.float32, self.device):
                sums = (self._fused if self.fused else self._autograd)(starts, phase)
        else:  # there are more ranks than samples
            sums = flat.gradient.zero_().new_zeros(1, len(self._totals))
        self.parallel.total(self._shared_gradient)
        progress = Progress(self._schedule, self._current, sums, self._totals)
        update = self.moments, self._copy, self.average, 1 / self.count
        adam(flat.weights, flat.gradient, *update, progress)

    def _fused(self, starts: Tensor, phase: Tensor) -> Tensor:
        head, truth = self._weights.project, self.windows.targets(starts, self.lookback)
        shard = Shard(self._samples.start, self.parallel.columns.start, self.parallel.exchange)
        run = Pass(self._config, self._weights, phase, self.counters[:POSITION], True, shard)
        x, statistics = run.encode(self.windows.inputs(starts, self.lookback))
        if isinstance(loss := self._pointwise, Loss):
            slope = Slope(loss.squared * self.scale, loss.absolute * self.scale)
            sums, d_rows = project_errors(x, head, statistics, truth, slope)
            assert d_rows is not None
        else:
            forecast = project(x, head, statistics, run.channels).requires_grad_()
            sums, (d_out,) = self._differentiate(forecast, truth.dense(), [forecast])
            d_rows = project_backward(x, statistics, d_out)
        Backward(run, self._gradients).from_projection(x, d_rows)
        return sums

    def _autograd(self, starts: Tensor, phase: Tensor) -> Tensor:
        with torch.enable_grad(), autocast(self.dtype, self.device):
            forecast = self.model(self.windows.inputs(starts, self.lookback).dense(), phase)
        truth = self.windows.targets(starts, self.lookback).dense()
        sums, found = self._differentiate(forecast, truth, list(self.flat.parameters.values()))
        torch._foreach_copy_(list(self.flat.views(self.flat.gradient).values()), found)
        return sums

    @torch.enable_grad()
    def _differentiate(
        self, forecast: Tensor, truth: Tensor, inputs: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        total = summed(self.loss, forecast, truth)
        found = torch.autograd.grad(total * self.scale, inputs, materialize_grads=True)
        return total.detach().float().view(1, 1), found
