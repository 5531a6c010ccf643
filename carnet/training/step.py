"""One training step: batch, forward, loss, backward and Adam, with no word from the host."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from carnet.errors import CarnetError
from carnet.kernels.adam import Moments, adam
from carnet.kernels.noise import Noise
from carnet.kernels.project import Slope, project, project_errors
from carnet.model.backward import Backward
from carnet.model.forward import Pass, fold_cycles
from carnet.model.module import CARNet
from carnet.model.precision import autocast, compute_dtype
from carnet.model.replay import Replayed
from carnet.model.weights import arrange, is_matrix
from carnet.training import ranks
from carnet.training.devices import keep_freed_memory
from carnet.training.flat import Flat
from carnet.training.losses import LOSSES, masked_error
from carnet.training.plan import Plan
from carnet.training.windows import Windows


def is_fused(model: nn.Module) -> bool:
    """Whether `model` is just the fused passes, so that they can be run without it."""
    return (
        type(model) is CARNet
        and model.backend == "fused"
        and not model.altered()
        and all(p.dtype == torch.float32 for p in model.parameters())
    )


class Step:
    """`begin` an epoch, then call this `count` times. On a GPU each call replays one graph.

    All that changes between steps is in device memory: the epoch's batches, a cursor into them,
    the step number that keys the draws, and the learning rate.

    Among ranks, each takes its own samples or channels of the same batch, and no graph is used.
    """

    def __init__(self, model: nn.Module, windows: Windows, plan: Plan, lookback: int) -> None:
        self.model, self.windows, self.lookback = model, windows, lookback
        self.count, self.size = plan.batches(len(windows))
        self.parallel = parallel = windows.parallel
        self._samples = parallel.samples(self.size)
        self._own = own = self._samples.stop - self._samples.start
        self.device = device = windows.values.device
        self.dtype, self.loss = compute_dtype(plan.precision, device), LOSSES[plan.loss]
        # Every scored cell weighs the same, whichever batch it falls in.
        first, last = map(int, windows.origins.aminmax())
        scored = windows.truth[first : last + windows.horizon].isnan().logical_not_()
        per_row = max(int(parallel.over_channels(scored.count_nonzero())), 1) / len(scored)
        self.scale = 1 / (self.size * windows.horizon * per_row)

        self.fused = is_fused(model) and all(p.requires_grad for p in model.parameters())
        if parallel.count > 1 and not self.fused:
            raise CarnetError("Only a fused CARNet with no frozen weights trains on several ranks.")
        keep_freed_memory()
        self.flat = flat = Flat(model)
        # The cycle table comes first, and is all that ranks with different channels do not share.
        shared = flat.starts["embed.weight"] if parallel.by_channel else 0
        self._shared_gradient = flat.gradient[shared:]
        if parallel.count > 1:
            ranks.copy_first(flat.weights[shared:])
        self.counters = torch.tensor([plan.seed, 1, 0], device=device)  # seed, step, cursor
        self._advance = torch.tensor([0, 1, 1], device=device)
        self._batches = torch.zeros(self.count, 2, own + own % 2, dtype=torch.long, device=device)
        zeros = torch.zeros_like(flat.weights), torch.zeros_like(flat.weights)
        self.moments = Moments(*zeros, self.counters[1], flat.weights.new_zeros(()))
        self.average = flat.weights.clone() if plan.average else None
        self._totals: Tensor | None = None
        self._copy: Tensor | None = None
        if isinstance(model, CARNet) and self.fused:
            named = flat.views(flat.weights)
            if self.dtype != torch.float32:
                self._copy = flat.weights.to(self.dtype)
                named |= {n: t for n, t in flat.views(self._copy).items() if is_matrix(n, t)}
            self._config = model.config
            self._weights = arrange(named, model.config)
            self._gradients = arrange(flat.views(flat.gradient), model.config)
        self._replay = self._step if parallel.count > 1 else Replayed(self._step, device)

    def begin(self, order: Tensor, rate: float) -> None:
        """Take the next batches from the windows numbered `order`, at the learning rate `rate`."""
        chosen = order[: self.count * self.size].to(self.windows.origins.device)
        origins = self.windows.origins[chosen].to(self.device).view(self.count, self.size)
        origins = origins[:, self._samples]
        self._batches[:, 0, : self._own] = origins - self.lookback
        self._batches[:, 1, : self._own] = self.windows.phase.to(self.device)[origins]
        self.counters[2] = 0
        self.moments.rate.fill_(rate)
        if self._copy is not None:
            self._copy.copy_(self.flat.weights)
        if self._totals is not None:
            self._totals.zero_()
        self.model.train()

    def __call__(self) -> None:
        self._replay()

    def mean_loss(self) -> float:
        """The mean loss of the steps since `begin`. It waits for them."""
        assert self._totals is not None
        total = self._totals.cpu().double()
        if total.ndim:
            total = total.sum(0) @ total.new_tensor([self.loss.squared, self.loss.absolute, 0])
        return float(self.parallel.total(total)) * self.scale / self.count

    @torch.no_grad()
    def _step(self) -> None:
        starts, phase = self._batches.index_select(0, self.counters[2:])[0, :, : self._own]
        flat = self.flat
        if self._own:
            # Inference mode makes each call cheaper, but autograd and gloo's threads cannot use it.
            bare = self.fused and not self.loss.spectral and self.parallel.count == 1
            mode = torch.inference_mode() if bare else nullcontext()
            with mode, autocast(torch.float32, self.device):
                totals = (self._fused if self.fused else self._autograd)(starts, phase)
        else:  # there are more ranks than samples
            totals = flat.gradient.zero_().new_zeros(())
        self.parallel.total(self._shared_gradient)
        adam(flat.weights, flat.gradient, self.moments, self._copy, self.average, 1 / self.count)
        self._totals = totals.clone() if self._totals is None else self._totals.add_(totals)
        self.counters += self._advance

    def _fused(self, starts: Tensor, phase: Tensor) -> Tensor:
        config, weights, loss = self._config, self._weights, self.loss
        truth = self.windows.targets(starts, self.lookback)
        noise = Noise(self.counters[:2], 0, self._samples.start, self.parallel.columns.start)
        shortcuts, exchange = fold_cycles(config, weights), self.parallel.exchange
        run = Pass(config, weights, shortcuts, phase, noise, keep=True, exchange=exchange)
        x, statistics = run.encode(self.windows.inputs(starts, self.lookback))
        if loss.spectral:
            forecast = project(x, weights.project, statistics, config.channels).requires_grad_()
            total, (d_out,) = self._differentiate(forecast, truth.dense(), [forecast])
            Backward(run, self._gradients).from_forecast(d_out)
            return total
        slope = Slope(loss.squared * self.scale, loss.absolute * self.scale)
        sums, d_rows = project_errors(x, weights.project, statistics, truth, slope)
        assert d_rows is not None
        Backward(run, self._gradients).from_rows(d_rows)
        return sums

    def _autograd(self, starts: Tensor, phase: Tensor) -> Tensor:
        with torch.enable_grad(), autocast(self.dtype, self.device):
            forecast = self.model(self.windows.inputs(starts, self.lookback).dense(), phase)
        truth = self.windows.targets(starts, self.lookback).dense()
        total, found = self._differentiate(forecast, truth, list(self.flat.parameters.values()))
        torch._foreach_copy_(list(self.flat.views(self.flat.gradient).values()), found)
        return total

    @torch.enable_grad()
    def _differentiate(
        self, forecast: Tensor, truth: Tensor, inputs: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        total = self.loss.total(masked_error(forecast, truth))
        found = torch.autograd.grad(total * self.scale, inputs, materialize_grads=True)
        return total.detach(), found
