"""Who is measured. Each contender builds calls that do one whole piece of work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from bench.paper.baselines import itransformer
from bench.speed.shapes import Shape, draw
from carnet.kernels.adam import BETAS
from carnet.kernels.language import cdiv
from carnet.model.module import CARNet
from carnet.model.precision import autocast, compute_dtype
from carnet.model.predictor import Predictor
from carnet.model.replay import Replayed
from carnet.training.plan import Plan
from carnet.training.scoring import Score, Scorer
from carnet.training.step import Step
from carnet.training.trainer import seeded
from carnet.training.windows import Windows

Work = Callable[[], Any]

NAMES = ("fused", "fused-bf16", "yardstick", "eager", "module", "attention")
EPOCH = 512  # steps, after which the batches repeat
RATE = 1e-4
SCORING_ROWS = {"cuda": (2**15, 2**18), "cpu": (2**11, 2**13)}  # stock PyTorch tries each


@dataclass
class Contender:
    """Products are in bf16 on a GPU, and in fp32 on a CPU but for "fused-bf16"."""

    name: str
    shape: Shape
    series: Windows

    def __post_init__(self) -> None:
        self.device = self.series.values.device
        low = self.device.type == "cuda" or self.name == "fused-bf16"
        self.precision = "bf16" if low else "fp32"
        self.dtype = compute_dtype(self.precision, self.device)

    def new_model(self) -> nn.Module:
        """Every CARNet starts from the same weights. The latest stays as `model`."""
        backend = "reference" if self.name in ("yardstick", "eager") else "fused"
        build: Callable[[], nn.Module] = partial(CARNet, self.shape.config, backend)
        if self.name == "attention":
            build = partial(itransformer, self.shape.resized(layers=1).config)
        self.model = seeded(build, 0).to(self.device)
        return self.model


class Fused(Contender):
    """The package's own training, forecasting and scoring."""

    def step(self) -> Work:
        batch, calls = self.shape.batch, count()
        plan = Plan(batch_size=batch, precision=self.precision)
        windows = self.series.at(draw(self.series, EPOCH * batch))
        step = Step(self.new_model(), windows, plan, self.shape.config.lookback)
        step.begin(order := torch.arange(len(windows)), RATE)

        def work() -> None:
            step()
            if next(calls) % EPOCH == EPOCH - 1:
                step.begin(order, RATE)

        return work

    def forward(self) -> Work:
        """Like the yardstick's, a graph over inputs that stay in place, with no copy in or out."""
        model = self.new_model()
        assert isinstance(model, CARNet)
        forecast = partial(
            Predictor(model, self.precision)._forecast, *self.shape.inputs(self.series)
        )
        return Replayed(torch.no_grad()(forecast), self.device)

    def scorers(self) -> list[Work]:
        return [Scorer([self.new_model()], self.series, precision=self.precision)]


def _errors(model: Callable, series: Windows, origins: Tensor, lookback: int) -> Tensor:
    steps = torch.arange(-lookback, series.horizon, device=origins.device)
    x = series.values[origins[:, None] + steps[:lookback]]
    return model(x, series.phase[origins]) - series.values[origins[:, None] + steps[lookback:]]


class Stock(Contender):
    """A module in a plain PyTorch loop. The yardstick compiles it, and replays it as a graph."""

    def _compiled(self, function: Callable) -> Callable:
        if self.name != "yardstick":
            return function
        # Compiling ahead shares the card, so no choice of launch sizes is kept from then.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def _replayed(self, work: Work) -> Work:
        return Replayed(work, self.device) if self.name == "yardstick" else work

    def _frozen(self) -> nn.Module:
        """The model for evaluation, with its matrices cast once instead of in every call."""
        model = self.new_model().eval().requires_grad_(False)
        for module in model.modules():
            if isinstance(module, nn.Linear) and self.name == "yardstick":
                module.to(self.dtype)
        return model

    def step(self) -> Work:
        model, series, lookback = self.new_model(), self.series, self.shape.config.lookback
        batches = draw(series, EPOCH * self.shape.batch).view(EPOCH, -1)
        cursor = batches.new_zeros(1)
        fast: dict[str, Any] = {"fused": True, "capturable": self.device.type == "cuda"}
        options = fast if self.name == "yardstick" else {}
        optimizer = torch.optim.Adam(model.parameters(), RATE, BETAS, **options)

        @self._compiled
        def loss() -> Tensor:
            return _errors(model, series, batches[cursor % EPOCH][0], lookback).square().mean()

        def work() -> None:
            with autocast(self.dtype, self.device):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            cursor.add_(1)

        return self._replayed(work)

    def forward(self) -> Work:
        model, inputs = self._compiled(self._frozen()), self.shape.inputs(self.series)

        def work() -> Tensor:
            with torch.no_grad(), autocast(self.dtype, self.device):
                return model(*inputs)

        return self._replayed(work)

    def scorers(self) -> list[Work]:
        """One for each batch size on trial."""
        sizes = (max(1, n // self.shape.config.channels) for n in SCORING_ROWS[self.device.type])
        return [self._scorer(n) for n in sorted({cdiv(len(self.series), size) for size in sizes})]

    def _scorer(self, batches: int) -> Work:
        """The batches are equal, so one compilation serves. Their padding is not counted."""
        model, series, config = self._frozen(), self.series, self.shape.config
        size, total = cdiv(len(series), batches), len(series)
        numbers = [torch.arange(n, n + size, device=self.device) for n in range(0, total, size)]

        @self._compiled
        def sums(number: Tensor) -> Tensor:
            error = _errors(model, series, series.origins[number % total], config.lookback)
            error = error * (number < total)[:, None, None]
            return torch.stack([error.square().sum(), error.abs().sum()])

        def means() -> Tensor:
            with torch.no_grad(), autocast(self.dtype, self.device):
                parts = [sums(number) for number in numbers]
            return torch.stack(parts).sum(0) / (total * config.horizon * config.channels)

        replay = self._replayed(means)
        return lambda: Score(*replay().tolist())


def contender(name: str, shape: Shape, series: Windows) -> Fused | Stock:
    return Fused(name, shape, series) if name.startswith("fused") else Stock(name, shape, series)
