"""The measurements. Each yields the results of some contenders on one shape."""

import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from io import StringIO
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bench.speed import counts
from bench.speed.contenders import Fused, Work, contender
from bench.speed.results import Result
from bench.speed.shapes import Shape
from bench.speed.timing import interleaved, peaks, profiled, wait, with_peak
from carnet.cli.reproduce import reproduce as reproduce_command
from carnet.kernels import dispatch
from carnet.model.module import CARNet
from carnet.model.parity import gap, random_model
from carnet.model.precision import autocast, has_bf16
from carnet.model.predictor import Predictor

Names = Sequence[str]
Rows = Iterator[Result]

SCORE_TOLERANCE = 0.008  # of a reproduced MSE or MAE


def _compared(values: Mapping[str, float], metric: str, unit: float, ratio: str) -> Rows:
    """`values`, and how many times less each is than the yardstick's, or else than eager's."""
    peer = "yardstick" if "yardstick" in values else "eager"
    for name, value in values.items():
        yield Result(name, metric, value / unit)
        if peer in values and name != peer:
            yield Result(name, f"{ratio} {peer}", values[peer] / value)


def _timed(times: Mapping[str, float]) -> Rows:
    return _compared(times, "ms", 1e-3, "speed against")


def race(task: str, shape: Shape, names: Names, device: torch.device) -> Rows:
    """The time and peak memory of "step" or "forward"."""
    series = shape.series(device)
    field = [contender(name, shape, series) for name in names]
    works, held = {}, {}
    for each in field:
        works[each.name], held[each.name] = with_peak(getattr(each, task), device)
    times = interleaved(works, device)
    for each in field:
        if not all(parameter.isfinite().all() for parameter in each.model.parameters()):
            raise RuntimeError(f"The weights of {each.name} are not finite on {shape.name}.")
    yield from _timed(times)
    yield from _compared(held, "peak MiB", 2**20, "memory saving against")


def _totals(name: str, launches: list[counts.Launch], kernel: str = "") -> Rows:
    yield Result(name, "launches", len(launches), kernel)
    yield Result(name, "GFLOP", sum(each.flops for each in launches) / 1e9, kernel)
    yield Result(name, "MB", sum(each.bytes for each in launches) / 1e6, kernel)


def step(shape: Shape, names: Names, device: torch.device) -> Rows:
    """The training step: time, memory, counts and share of the roofline."""
    yield from (measured := list(race("step", shape, names, device)))
    series = shape.series(device)
    for name, _, ms, _ in (row for row in measured if row.metric == "ms"):
        counted = contender("eager" if name == "yardstick" else name, shape, series)
        if device.type == "cuda" and isinstance(counted, Fused):
            launches = counts.kernels(shape)
        else:
            (work := counted.step())()  # the first call also sets up
            launches = counts.operators(work)
        if name == "yardstick":  # only its products are known to be the reference's
            launches = [each for each in launches if each.flops]
        yield from (
            r for r in _totals(name, launches) if name != "yardstick" or r.metric == "GFLOP"
        )
        peak = peaks(device, counted.dtype)
        yield Result(name, "% of roofline", 1e5 * counts.roofline(launches, peak) / ms)
        yield Result(name, "peak TFLOP/s", peak.flops / 1e12)
        yield Result(name, "peak GB/s", peak.bytes / 1e9)


def count(shape: Shape, names: Names, device: torch.device) -> Rows:
    """What the fused step and forward launch on a GPU, in all and by kernel. It needs no GPU."""
    for task in ("step", "forward"):
        launches = counts.kernels(shape, task)
        yield from _totals(task, launches)
        for kernel in dict.fromkeys(each.kernel for each in launches):
            yield from _totals(task, [each for each in launches if each.kernel == kernel], kernel)


def profile(shape: Shape, names: Names, device: torch.device) -> Rows:
    """The step's launches and their time by kernel, as the profiler sees them."""
    for name in names:
        work = contender(name, shape, shape.series(device)).step()
        by_kernel = defaultdict(list)
        for kernel, time in profiled(work, device):
            by_kernel[""].append(time)
            by_kernel[kernel[:80]].append(time)
        for kernel, times in by_kernel.items():
            yield Result(name, "launches", len(times), kernel)
            yield Result(name, "µs", 1e6 * sum(times), kernel)


def score(shape: Shape, names: Names, device: torch.device) -> Rows:
    """Scoring a test split. A CPU takes its windows of one phase, which is like any other."""
    series = shape.series(device)
    if device.type == "cpu":
        series = series.at(series.origins[:: shape.config.cycle])
    works = {
        (name, index): work
        for name in names
        for index, work in enumerate(contender(name, shape, series).scorers())
    }
    times = interleaved(works, device)
    yield from _timed({n: min(t for key, t in times.items() if key[0] == n) for n in names})
    yield from (Result(name, "windows", len(series)) for name in names)


def loop(shape: Shape, names: Names, device: torch.device) -> Rows:
    """`carnet.CARNet` and the reference in the same eager training loop."""
    return race("step", shape, ["module", "eager"], device)


def latency(shape: Shape, names: Names, device: torch.device) -> Rows:
    """One window through `Predictor`, from tensor to finished tensor."""
    inputs = replace(shape, batch=1).inputs(shape.series(device))
    model = random_model(shape.config).to(device)

    def answer(predictor: Predictor) -> None:
        predictor(*inputs)
        wait(device)

    precisions = ("fp32", "bf16") if has_bf16(device) else ("fp32",)
    works = {precision: partial(answer, Predictor(model, precision)) for precision in precisions}
    for precision, time in interleaved(works, device).items():
        yield Result(f"fused-{precision}", "µs", 1e6 * time)


def startup(shape: Shape, names: Names, device: torch.device) -> Rows:
    """The first step of a new process, with an empty cache of kernels and then with a full one."""
    command = [sys.executable, "-m", "bench.speed.startup", shape.name, str(device)]
    with TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            printed = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache})
            for metric, value in json.loads(printed).items():
                yield Result("fused", f"{state}: {metric}", value)


def fit(shape: Shape, names: Names, device: torch.device) -> Rows:
    """An epoch of `Forecaster.fit`, against the time of its steps and its validation alone."""
    from carnet import Forecaster  # the only part that needs pandas

    config, trained, held = shape.config, 7 * shape.windows // 2, shape.windows // 2
    data = replace(shape, windows=trained + config.horizon - 1 + held).series(device)
    fused = Fused("fused", shape, data.at(data.origins[-held:]))
    sizes = {k: v for k, v in asdict(config).items() if k not in ("channels", "variant")}
    forecaster = Forecaster(
        **sizes,
        recipe="paper",
        epochs=4,
        patience=4,
        batch_size=shape.batch,
        device=str(device),
        precision="bf16" if fused.precision == "bf16" else "fp32",
    ).fit(data.values.cpu().numpy(), val_size=held + config.horizon - 1)
    later = forecaster.state_.candidates[0].history[1:]  # the first compiles and captures
    epoch = median(each.seconds for each in later)
    yield Result("fused", "ms an epoch", 1e3 * epoch)
    works: dict[str, Work] = {"step": fused.step(), "validation": fused.scorers()[0]}
    totals = {"back to back": interleaved(works, device)}
    totals["in kernels"] = {k: sum(t for _, t in profiled(w, device)) for k, w in works.items()}
    for how, times in totals.items():
        if total := trained // shape.batch * times["step"] + times["validation"]:
            yield Result("fused", f"% over its work {how}", 100 * (epoch / total - 1))


def reproduce(shape: Shape, names: Names, device: torch.device) -> Rows:
    """The paper's run on the real dataset at horizon 96, held to the authors' scores."""
    with redirect_stdout(printed := StringIO()):
        reproduce_command(shape.name, horizon=96, device=str(device), as_json=True)
    run = json.loads(printed.getvalue())
    yield from (Result("fused", key, run[key]) for key in ("mse", "mae", "epochs", "seconds"))
    for key in ("mse", "mae"):
        if not abs(run[key] - run[f"authors_{key}"]) <= SCORE_TOLERANCE:
            raise RuntimeError(
                f"The {key} is {run[key]}, and the authors' {run[f'authors_{key}']}."
            )


def once(shape: Shape, names: Names, device: torch.device) -> Rows:
    """One step, forecast and scored batch with no graph, for a sanitizer to watch."""
    series = shape.series(device)
    fused = Fused("fused", shape, series.at(series.origins[: shape.batch]))
    with dispatch.supervised(dispatch.unchecked):  # or it would mostly watch the twins
        for task in (fused.step, fused.forward, lambda: fused.scorers()[0]):
            task()()
    wait(device)
    yield Result("fused", "finished", 1)


def parity(gradients: bool, shape: Shape, names: Names, device: torch.device) -> Rows:
    """The last sample of a huge batch, against the reference on that sample alone."""
    fused = Fused("fused", shape, shape.series(device))
    x, phase = shape.inputs(fused.series)
    model = random_model(shape.config).to(device).eval().requires_grad_(gradients)
    d_out = torch.randn(shape.config.horizon, shape.config.channels, device=device)

    def results(net: CARNet, backend: str, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        net.backend = backend
        with autocast(dtype, device):
            y = net(x, phase[-len(x) :])[-1].clone()
        return [y, *(torch.autograd.grad(y, [*net.parameters()], d_out.to(y)) if gradients else ())]

    ours = results(model, "fused", x, fused.dtype)
    stock = results(model, "reference", x[-1:], fused.dtype)
    exact = results(deepcopy(model).double(), "reference", x[-1:].double(), torch.float32)
    labels = ["output", *dict(model.named_parameters())]
    gaps = [gap(*each, fused.dtype) for each in zip(labels, ours, stock, exact, strict=False)]
    config = shape.config
    width = max(config.d_model, config.d_ff)
    yield Result("fused", "log2 elements", math.log2(shape.batch * config.channels * width))
    yield Result(
        "fused", "worst error / allowed", max(g.error / g.allowed for g in gaps if g.allowed)
    )
    if failed := [each for each in gaps if not each.ok]:
        raise RuntimeError(f"Parity fails on {shape.name}: {failed}")
