"""Holding the fused model to the reference, by the rule in kernels/checking/agreement.py."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor

from carnet.kernels.checking.agreement import Gap, gap
from carnet.model.autograd import picks_of
from carnet.model.config import CARNetConfig
from carnet.model.draws import GivenDraws
from carnet.model.module import CARNet
from carnet.model.precision import autocast


def random_model(config: CARNetConfig, seed: int = 0) -> CARNet:
    """A model with nothing left at a zero or a one that could hide a fault."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = CARNet(config, "fused")
        for name, parameter in model.named_parameters():
            if name == "cycle" or "norm" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.5)
    return model


def random_batch(config: CARNetConfig, batch: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """x and phase, with a constant channel, a repeated phase and phases outside [0, W)."""
    generator = torch.Generator().manual_seed(seed)
    x = 1 + 2 * torch.randn(batch, config.lookback, config.channels, generator=generator)
    x[0, :, 0] = 0.75
    phase = torch.randint(-config.cycle, 2 * config.cycle, (batch,), generator=generator)
    phase[-1] = phase[0]
    return x, phase


def _results(model: CARNet, x: Tensor, y: Tensor, d_out: Tensor) -> Mapping[str, Tensor]:
    named = {"x": x, **dict(model.named_parameters())}
    found = torch.autograd.grad(y, list(named.values()), d_out.to(y))
    return {"output": y, **{f"gradient of {n}": g for n, g in zip(named, found, strict=True)}}


def compare(
    model: CARNet, x: Tensor, phase: Tensor, dtype: torch.dtype, state: Tensor | None
) -> list[Gap]:
    """The gaps of the fused output and of every gradient. Given `state`, the pass trains."""
    x = x.detach().requires_grad_()
    with autocast(dtype, x.device):
        y = model.fused(x, phase, state)
    picks = [] if state is None else picks_of(y.grad_fn)
    d_out = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    ours = _results(model, x, y, d_out)

    def reference(network: CARNet, inputs: Tensor, products: torch.dtype) -> Mapping[str, Tensor]:
        with autocast(products, inputs.device):
            draws = None if state is None else GivenDraws(picks, state)
            out = network.reference(inputs, phase.to(inputs.device), draws)
        return _results(network, inputs, out, d_out)

    stock = reference(model, x, dtype)
    wide = x.detach().cpu().double().requires_grad_()
    exact = reference(deepcopy(model).cpu().double(), wide, torch.float32)
    return [gap(name, ours[name], stock[name], exact[name], dtype) for name in exact]
