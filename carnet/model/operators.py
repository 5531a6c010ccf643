"""The fused passes as functions of plain tensors, and as two opaque operators for torch.compile."""

import json
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from carnet.kernels.dispatch import forced, precise
from carnet.kernels.project import project, project_backward
from carnet.kernels.window import Window
from carnet.model.backward import Backward
from carnet.model.config import CARNetConfig
from carnet.model.forward import Pass, Shard
from carnet.model.inference import Inference
from carnet.model.saved import Saved
from carnet.model.weights import arrange, cast


def describe(config: CARNetConfig, names: list[str]) -> str:
    """A model's sizes and parameter names as text, since an operator takes no objects."""
    return json.dumps([asdict(config), names])


@cache
def described(spec: str) -> tuple[CARNetConfig, list[str]]:
    sizes, names = json.loads(spec)
    return CARNetConfig(**sizes), names


def forward(
    parameters: list[Tensor],
    x: Tensor,
    add: Tensor | None,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    keep: bool,
    shard: Shard,
) -> tuple[Tensor, list[Tensor | None]]:
    """The forecast or the tokens [B·C, d] and, if `keep`, `Saved.flat`. `state` trains."""
    config, names = described(spec)
    phase, saved = phase.contiguous(), Saved()
    with torch.autocast(x.device.type, enabled=False):
        weights = cast(dict(zip(names, parameters, strict=True)), config, dtype)
        add = None if add is None else add.reshape(-1, config.d_model).contiguous()
        if state is None and not keep:
            inference = Inference(config, weights, shard.exchange)
            y, statistics = inference.encode(Window(x), phase, add=add)
        else:
            run = Pass(config, weights, phase, state, keep, shard, saved)
            y, statistics = run.encode(Window(x), add)
        if to_forecast:
            saved.ends["tokens"] = y
            y = project(y, weights.project, statistics, x.shape[2])
    return y, saved.flat() if keep else []


def backward(
    parameters: list[Tensor],
    flat: list[Tensor | None],
    d_out: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    of_window: bool,
    shard: Shard,
) -> list[Tensor]:
    """The gradients of `parameters`, of `add` as [B·C, d], and then of x if `of_window`.

    Those of the projection hold anything unless the pass went on `to_forecast`.
    """
    config, names = described(spec)
    gradients = [p.new_empty(p.shape, dtype=precise(dtype)) for p in parameters]
    saved, d_rows = Saved.of(flat), None
    with torch.autocast(d_out.device.type, enabled=False):
        weights = cast(dict(zip(names, parameters, strict=True)), config, dtype)
        run = Pass(config, weights, phase.contiguous(), state, shard=shard, saved=saved)
        back = Backward(run, arrange(dict(zip(names, gradients, strict=True)), config))
        if to_forecast:
            d_rows = project_backward(saved.ends["tokens"], saved.ends.get("statistics"), d_out)
            gradients.append(back.from_projection(saved.ends["tokens"], d_rows))
        else:
            gradients.append(back.from_tokens(d_out.contiguous()))
        if of_window:
            gradients.append(back.of_window(gradients[-1], saved.ends.get("tokens"), d_rows))
    return gradients


# An operator's lists hold no None, so an empty tensor stands for one.


@torch.library.custom_op("carnet::forward", mutates_args=())
def forward_operator(
    parameters: list[Tensor],
    x: Tensor,
    add: Tensor | None,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    keep: bool,
) -> list[Tensor]:
    y, flat = forward(parameters, x, add, phase, state, spec, dtype, to_forecast, keep, Shard())
    return [y, *(x.new_empty(0) if tensor is None else tensor for tensor in flat)]


@torch.library.custom_op("carnet::backward", mutates_args=())
def backward_operator(
    parameters: list[Tensor],
    saved: list[Tensor],
    d_out: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    of_window: bool,
) -> list[Tensor]:
    flat = [tensor if tensor.numel() else None for tensor in saved]
    settings = spec, dtype, to_forecast, of_window
    return backward(parameters, flat, d_out, phase, state, *settings, Shard())


@forward_operator.register_fake
def _(
    parameters: list[Tensor],
    x: Tensor,
    add: Tensor | None,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    keep: bool,
) -> list[Tensor]:
    # The twins give the shapes for one sample. All but the folded weights grow with the batch.
    def blank(like: Tensor, *shape: Any) -> Tensor:
        return torch.empty([int(n) for n in shape], dtype=like.dtype, device=x.device)

    def grown(name: str, one: Tensor | None) -> Tensor:
        if one is None:
            return x.new_empty(0)
        rows = len(one) * (1 if name == "folded" else x.shape[0])
        return x.new_empty(rows, *one.shape[1:], dtype=one.dtype)

    weights, sample = [blank(p, *p.shape) for p in parameters], blank(x, 1, *x.shape[1:])
    with forced(kernels=False):
        settings = spec, dtype, to_forecast, keep
        y, flat = forward(weights, sample, None, blank(phase, 1), state, *settings, Shard())
    return [grown("", y), *map(grown, Saved.names(described(spec)[0].layers), flat)]


@backward_operator.register_fake
def _(
    parameters: list[Tensor],
    saved: list[Tensor],
    d_out: Tensor,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    of_window: bool,
) -> list[Tensor]:
    config, batch, channels = described(spec)[0], phase.shape[0], parameters[0].shape[1]
    found = [d_out.new_empty(p.shape, dtype=precise(dtype)) for p in parameters]
    found.append(d_out.new_empty(batch * channels, config.d_model, dtype=dtype))
    if of_window:
        found.append(d_out.new_empty(batch, config.lookback, channels, dtype=precise(dtype)))
    return found
