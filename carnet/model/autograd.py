"""The fused passes as one autograd node, and as two opaque operators for torch.compile."""

import json
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.kernels.dispatch import forced, precise
from carnet.kernels.noise import Noise
from carnet.kernels.project import project
from carnet.kernels.window import Window
from carnet.model.backward import Backward
from carnet.model.config import CARNetConfig
from carnet.model.forward import Pass, Shortcuts, fold_cycles
from carnet.model.inference import Inference
from carnet.model.weights import arrange, cast


def describe(config: CARNetConfig, names: list[str]) -> str:
    """A model's sizes and parameter names as text, since an operator takes no objects."""
    return json.dumps([asdict(config), names])


@cache
def _described(spec: str) -> tuple[CARNetConfig, list[str]]:
    sizes, names = json.loads(spec)
    return CARNetConfig(**sizes), names


def _forward(
    parameters: list[Tensor],
    x: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    """The forecast and, if `keep`, the tape and then the folded weights. `state` trains."""
    config, names = _described(spec)
    with torch.autocast(x.device.type, enabled=False):
        weights = cast(dict(zip(names, parameters, strict=True)), config, dtype)
        if state is None and not keep:
            inference = Inference(config, weights)
            return [inference.forecast(*inference.encode(Window(x), phase.contiguous()))]
        noise = None if state is None else Noise(state)
        shortcuts = fold_cycles(config, weights)
        run = Pass(config, weights, shortcuts, phase.contiguous(), noise, keep)
        encoded, statistics = run.encode(Window(x))
        y = project(encoded, weights.project, statistics, config.channels)
    return [y, *run.tape, *(s.cycle for s in shortcuts if keep and isinstance(s.cycle, Tensor))]


def _folds(config: CARNetConfig) -> int:
    return 0 if config.variant == "no_cccr" else config.layers


def _backward(
    parameters: list[Tensor],
    saved: list[Tensor],
    d_out: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    of_input: bool,
) -> list[Tensor]:
    """The gradients of `parameters` and then, if `of_input`, that of x."""
    config, names = _described(spec)
    gradients = [p.new_empty(p.shape, dtype=precise(dtype)) for p in parameters]
    with torch.autocast(d_out.device.type, enabled=False):
        weights = cast(dict(zip(names, parameters, strict=True)), config, dtype)
        tape = [tensor.contiguous() for tensor in saved]
        folded = [tape.pop() for _ in range(_folds(config))][::-1]
        shortcuts = [Shortcuts(weights.embed.bias, weight) for weight in folded]  # no bias is read
        noise = None if state is None else Noise(state)
        run = Pass(config, weights, shortcuts, phase.contiguous(), noise, tape=tape)
        backward = Backward(run, arrange(dict(zip(names, gradients, strict=True)), config))
        d_x = backward.from_forecast(d_out, of_input)
    return gradients if d_x is None else [*gradients, d_x]


_forward_operator = torch.library.custom_op("carnet::forward", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("carnet::backward", _backward, mutates_args=())


@_forward_operator.register_fake
def _(
    parameters: list[Tensor],
    x: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    # The twins give the shapes for one sample. All but the folded weights grow with the batch.
    config = _described(spec)[0]

    def blank(like: Tensor, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=like.dtype, device=x.device)

    weights = [blank(p, *map(int, p.shape)) for p in parameters]
    sample = blank(x, 1, config.lookback, config.channels)
    with forced(kernels=False):
        one = _forward(weights, sample, blank(phase, 1), state, spec, dtype, keep)
    growing = len(one) - _folds(config) * keep
    return [
        x.new_empty(len(t) * (x.shape[0] if i < growing else 1), *t.shape[1:], dtype=t.dtype)
        for i, t in enumerate(one)
    ]


@_backward_operator.register_fake
def _(
    parameters: list[Tensor],
    saved: list[Tensor],
    d_out: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    of_input: bool,
) -> list[Tensor]:
    config = _described(spec)[0]
    shapes: list[Any] = [p.shape for p in parameters]
    shapes += [(d_out.shape[0], config.lookback, config.channels)] * of_input
    return [d_out.new_empty(shape, dtype=precise(dtype)) for shape in shapes]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        phase: Tensor,
        state: Tensor | None,
        spec: str,
        dtype: torch.dtype,
        *parameters: Tensor,
    ) -> Tensor:
        run = _forward_operator if torch.compiler.is_compiling() else _forward
        y, *saved = run(list(parameters), x, phase, state, spec, dtype, True)
        ctx.save_for_backward(phase, state, *parameters, *saved)
        ctx.settings, ctx.count = (spec, dtype, x.requires_grad), len(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise CarnetError(
                "The fused model has no second derivatives. For create_graph=True, build it with "
                "backend='reference'."
            )
        run = _backward_operator if torch.compiler.is_compiling() else _backward
        phase, state, *rest = ctx.saved_tensors
        count = ctx.count
        gradients = run(rest[:count], rest[count:], d_out, phase, state, *ctx.settings)
        d_x = gradients[count] if len(gradients) > count else None
        return d_x, None, None, None, None, *gradients[:count]


def fused_forward(
    parameters: list[Tensor],
    x: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
) -> Tensor:
    """The differentiable forecast, with products in `dtype`. Given `state`, it trains.

    Eager calls skip the operators, whose dispatch costs as much as a small layer.
    """
    if torch.is_grad_enabled() and any(t.requires_grad for t in [x, *parameters]):
        return _Node.apply(x, phase, state, spec, dtype, *parameters)
    run = _forward_operator if torch.compiler.is_compiling() else _forward
    return run(parameters, x, phase, state, spec, dtype, False)[0]
