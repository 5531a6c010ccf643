"""What `carnet check` tries: each way of running the fused model, with each class of tiles."""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from carnet.kernels import dispatch, pool, tiles
from carnet.kernels.checking.agreement import ROUNDINGS, gap
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet
from carnet.model.parity import compare, random_batch, random_model
from carnet.model.precision import autocast, compute_dtype, has_bf16
from carnet.model.predictor import Predictor
from carnet.training.plan import Plan
from carnet.training.scoring import Scorer, score
from carnet.training.step import Step
from carnet.training.windows import Windows


def obstacles(device: torch.device) -> list[str]:
    """Why a card that should run the kernels does not. Other devices have no obstacle."""
    nvidia = device.type == "cuda" and not torch.version.hip and sys.platform == "linux"
    if not (nvidia and has_bf16(device)):
        return []
    choices = dispatch.implementation(device), pool.implementation(device)
    return [why for name, why in choices if name == "twin"]


class Trial(NamedTuple):
    """One size and precision. Each of its `checks` yields what it finds wrong."""

    device: torch.device
    precision: str
    batch: int
    config: CARNetConfig

    def checks(self) -> dict[str, Callable[[], Iterator[str]]]:
        return {
            "gradients": self.gradients,
            "training": self.training,
            "scoring": self.scoring,
            "prediction": self.prediction,
        }

    def gradients(self) -> Iterator[str]:
        """The output and every gradient against the reference."""
        x, phase = (t.to(self.device) for t in random_batch(self.config, self.batch))
        states: list[Tensor | None] = [torch.tensor([1, 2], device=self.device)]
        if self.size_class == 0:
            states.append(None)  # evaluation differs in its pooling alone, so one class will do
        for state in states:
            gaps = compare(self._model(), x, phase, self._dtype, state)
            yield from (f"the {each.name} is off" for each in gaps if not each.ok)

    def training(self) -> Iterator[str]:
        """Whole steps, with the fused loss and Adam, as a graph and without one."""
        (loss, weights), *repeats = (self._train(graph) for graph in (False, True, True))
        if not all(again == loss and other.equal(weights) for again, other in repeats):
            yield "the same steps gave other bits"
        with dispatch.forced(kernels=False):
            wanted = self._train(graph=False)[0]
        # One draw that rounding turns moves a whole sample, so this only catches what is gross.
        if not abs(loss / wanted - 1) < 0.05:
            yield f"the loss is {loss:.5g}, and the twins' {wanted:.5g}"

    def scoring(self) -> Iterator[str]:
        model, windows = self._model(), self._windows(self.batch)
        scorer = Scorer([model], windows, precision=self.precision)
        ours, *again = (scorer() for _ in range(3))
        if again != [ours, ours]:
            yield "the same windows gave other bits"
        model.backend = "reference"
        wanted = score([model], windows)
        allowed = ROUNDINGS * max(torch.finfo(self._dtype).eps, 2**-12)  # TF32 may be on
        if not all(abs(a / b - 1) < allowed for a, b in zip(ours, wanted, strict=True)):
            yield f"the {ours} should be {wanted}"

    @torch.no_grad()
    def prediction(self) -> Iterator[str]:
        """`Predictor` on two batches in turn, until it replays a graph."""
        model = self._model().eval()
        predictor = Predictor(model, self.precision)
        batches = [random_batch(self.config, self.batch, seed) for seed in (0, 1)]
        answers = [predictor(x.to(self.device), phase) for x, phase in batches * 3]
        if not all(map(torch.equal, answers, answers[2:])):
            yield "the same batch gave other bits"
        x, phase = batches[-1]
        with autocast(self._dtype, self.device):
            stock = model.reference(x.to(self.device), phase.to(self.device), None)
        exact = deepcopy(model).cpu().double().reference(x.double(), phase, None)
        if not gap("forecast", answers[-1], stock, exact, self._dtype).ok:
            yield "the forecast is off"

    @property
    def size_class(self) -> int:
        return tiles.size_class(self.batch * self.config.channels, self.config.d_model)

    @property
    def _dtype(self) -> torch.dtype:
        return compute_dtype(self.precision, self.device)

    def _model(self) -> CARNet:
        return random_model(self.config).to(self.device)

    def _windows(self, count: int) -> Windows:
        config, generator = self.config, torch.Generator().manual_seed(0)
        rows = config.lookback + count + config.horizon
        values = torch.randn(rows, config.channels, generator=generator).to(self.device)
        truth = values.masked_fill(values > 2, torch.nan)
        phase = torch.arange(rows, device=self.device)
        origins = phase[config.lookback :][:count]
        return Windows(values, truth, phase, origins, config.horizon)

    def _train(self, graph: bool) -> tuple[float, Tensor]:
        steps = 12 if self.device.type == "cuda" else 2
        windows = self._windows(steps * self.batch)
        plan = Plan(batch_size=self.batch, precision=self.precision, average=True)
        step = Step(self._model(), windows, plan, self.config.lookback)
        step.begin(torch.arange(len(windows)), 1e-4)
        for _ in range(steps):
            step() if graph else step._step()
        return step.mean_loss(), step.flat.weights


def trials(device: torch.device, quick: bool) -> Iterator[Trial]:
    """Rows for each class of tiles where kernels run, at widths that cut no tile down."""
    if dispatch.implementation(device)[0] == "triton":
        sizes = [(32, CARNetConfig(7, 96, 96, 24, 256, 256, 512, dropout=0.1))]
        # Between them, the backward pass is dense, copies the drawn rows, and computes them again.
        for fewest, width, core, layers in zip(
            tiles.CLASSES, (512, 256, 512, 256), (128, 64, 512, 96), (1, 2, 1, 1), strict=False
        ):
            channels = fewest // (16 * width) + 9
            sizes.append((16, CARNetConfig(channels, 96, 96, 168, width, core, width, 8, layers)))
    else:
        sizes = [(5, CARNetConfig(n, 48, 24, 24, 64, 32, 96, layers=2)) for n in (7, 67)]
    precisions = ["bf16", "fp32"] if has_bf16(device) else ["fp32"]
    for precision in precisions[: 1 if quick else None]:
        yield from (Trial(device, precision, *size) for size in sizes)
