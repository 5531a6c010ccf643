"""The fused passes as one autograd node.

Given `Graphs`, each pass is replayed. A graph's memory serves every call, so the node then keeps
only its inputs, and the backward pass starts by running the forward pass again.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.model import operators
from carnet.model.draws import GivenDraws
from carnet.model.forward import Shard
from carnet.model.graphs import Graphs
from carnet.model.precision import autocast
from carnet.model.reference import Reference
from carnet.model.saved import Saved


def _forward(
    settings: tuple, inputs: Sequence[Any], shard: Shard | None = None, graphs: Graphs | None = None
) -> tuple[Tensor, list[Any]]:
    """`operators.forward` for the `inputs` x, add, phase, state and then the parameters."""
    if graphs:
        return graphs(_answer, (settings,), inputs)[0], []
    arguments: Any = list(inputs[4:]), *inputs[:4], *settings
    # Eager calls skip the operators, whose dispatch costs as much as a small layer.
    if shard is None and torch.compiler.is_compiling():
        y, *saved = operators.forward_operator(*arguments)
        return y, saved
    arguments += (shard or Shard(),)
    return operators.forward(*arguments)


def _backward(
    settings: tuple, inputs: Sequence[Any], saved: list[Any], d_out: Tensor, shard: Shard | None
) -> list[Tensor]:
    arguments: Any = list(inputs[4:]), saved, d_out, *inputs[2:4], *settings
    if shard is None and torch.compiler.is_compiling():
        return operators.backward_operator(*arguments)
    arguments += (shard or Shard(),)
    return operators.backward(*arguments)


def _answer(settings: tuple, *inputs: Any) -> list[Tensor]:
    return [_forward(settings, inputs)[0]]


def _gradients(settings: tuple, d_out: Tensor, *inputs: Any) -> list[Tensor]:
    saved = _forward((*settings[:-1], True), inputs)[1]
    found = _backward(settings, inputs, saved, d_out, None)
    return [gradient.to(found[0].dtype) for gradient in found]  # of one dtype, to copy as one


@cache
def _blank(spec: str) -> Reference:
    with torch.device("meta"):
        return Reference(operators.described(spec)[0])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        spec: str,
        dtype: torch.dtype,
        to_forecast: bool,
        shard: Shard | None,
        graphs: Graphs | None,
        *inputs: Any,
    ) -> Tensor:
        ctx.settings, ctx.shard, ctx.graphs = (spec, dtype, to_forecast), shard, graphs
        ctx.count, ctx.of_window = len(inputs) - 4, inputs[0].requires_grad
        y, saved = _forward((*ctx.settings, True), inputs, shard, graphs)
        ctx.save_for_backward(*inputs, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        kept, count, settings = ctx.saved_tensors, ctx.count, (*ctx.settings, ctx.of_window)
        inputs, add = kept[: 4 + count], kept[1]
        found: list[Any]
        if not torch.compiler.is_compiling() and _is_differentiated(d_out):
            found = _through_reference(ctx, d_out)
        elif ctx.graphs:
            found = ctx.graphs(_gradients, (settings,), [d_out, *inputs])
        else:
            found = _backward(settings, inputs, list(kept[4 + count :]), d_out, ctx.shard)
        d_add = None if add is None or found[count] is None else found[count].view(add.shape)
        d_x = found[count + 1] if ctx.of_window else None
        unused = 0 if ctx.settings[2] else 2  # the projection's weight and bias come last
        return *[None] * 5, d_x, d_add, None, None, *found[: count - unused], *[None] * unused


def _is_differentiated(d_out: Tensor) -> bool:
    """Whether the backward pass is itself differentiated, or run for a batch of gradients."""
    batched = torch._C._functorch.is_legacy_batchedtensor(d_out)
    return torch.is_grad_enabled() or batched or under_transform()


def under_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def _through_reference(ctx: Any, d_out: Tensor) -> list[Tensor | None]:
    """What `operators.backward` gives, by autograd through the reference with the same draws."""
    if ctx.shard is not None:
        raise CarnetError("A pass that is split among ranks has first derivatives only.")
    (spec, dtype, to_forecast), (x, add, phase, state, *rest) = ctx.settings, ctx.saved_tensors
    names, network = operators.described(spec)[1], deepcopy(_blank(spec))
    draws = None if state is None else GivenDraws(picks_of(ctx), state)
    with torch.enable_grad(), autocast(torch.float32 if dtype == x.dtype else dtype, x.device):
        # Each gets a node of its own, or a tied weight's gradient would count twice.
        given = *rest[: ctx.count], add, x
        inputs: list[Any] = [None if t is None else t.view_as(t) for t in given]
        for name, tensor in zip(names, inputs, strict=False):
            owner, _, key = name.rpartition(".")
            network.get_submodule(owner)._parameters[key] = tensor
        if to_forecast:
            y = network.reference(inputs[-1], phase, draws)
        else:
            y = network.reference_tokens(inputs[-1], phase, draws, inputs[-2]).flatten(0, 1)
        y = y.to(d_out.dtype)
    wanted = [t is not None and t.requires_grad for t in inputs]
    chosen = [t for t, needed in zip(inputs, wanted, strict=True) if needed]
    graph = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(y, chosen, d_out, create_graph=graph, allow_unused=True))
    return [next(found) if needed else None for needed in wanted]


def picks_of(node: Any) -> list[Tensor]:
    """The channels [B, k] that each layer drew in the training pass whose `grad_fn` is `node`."""
    inputs, saved = node.saved_tensors[: 4 + node.count], node.saved_tensors[4 + node.count :]
    with torch.no_grad():
        saved = saved or _forward((*node.settings, True), inputs)[1]
    return [layer["picks"] for layer in Saved.of(saved).layers]


def fused_forward(
    parameters: list[Tensor],
    x: Tensor,
    add: Tensor | None,
    phase: Tensor,
    state: Tensor | None,
    spec: str,
    dtype: torch.dtype,
    to_forecast: bool,
    shard: Shard | None = None,
    graphs: Graphs | None = None,
) -> Tensor:
    """The differentiable forecast or tokens, with products in `dtype`. Given `state`, it trains."""
    settings, inputs = (spec, dtype, to_forecast), [x, add, phase, state, *parameters]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        if not torch.compiler.is_compiling():
            _blank(spec)  # now, since a batched backward pass forbids building a module
        return _Node.apply(*settings, shard, graphs, *inputs)
    return _forward((*settings, False), inputs, shard, graphs)[0]
