from dataclasses import replace

import pytest
import torch

from bench.paper.baselines import StarLayer
from bench.paper.isolated import IsolatedCARNet
from bench.paper.models import BASELINES
from bench.paper.scinet import SCITree
from carnet import CARNet, CARNetConfig
from carnet.training.trainer import seeded

CONFIG = CARNetConfig(3, 32, 10, cycle=7, d_model=16, d_core=8, d_ff=16, heads=4, layers=2)
PHASE = torch.tensor([0, 5, 40])


def built(name, **changes):
    return seeded(lambda: BASELINES[name](replace(CONFIG, **changes)), 0)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(3, 32, 3)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", BASELINES)
def test_every_parameter_learns(name, bf16, x):
    model = built(name)
    with torch.autocast("cpu", enabled=bf16):
        y = model(x, PHASE)
    assert y.shape == (3, 10, 3)
    y.square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("name", BASELINES)
def test_instance_norm_carries_level_and_scale_through(name, x):
    model = built(name).eval()
    torch.testing.assert_close(model(3 * x + 5, PHASE), 3 * model(x, PHASE) + 5, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["CycleNet", "RCF+SOFTS"])
def test_the_cycle_is_removed_from_the_past_and_continued(name, x):
    model = built(name, instance_norm=False).eval()
    without = model(x, PHASE)
    pattern = model.cycle.pattern.detach().normal_()
    waves = pattern[(PHASE[:, None] + torch.arange(-32, 10)) % 7]
    torch.testing.assert_close(model(x + waves[:, :32], PHASE), without + waves[:, 32:])


def test_dlinear_averages_25_steps_with_the_edges_repeated(x):
    model = built("DLinear", instance_norm=False, horizon=32)
    zeros = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    model.load_state_dict(zeros | {"trend.weight": torch.eye(32)})
    rows = (torch.arange(32)[:, None] + torch.arange(-12, 13)).clamp(0, 31)
    torch.testing.assert_close(model(x, PHASE), x[:, rows].mean(2))


def test_softs_draws_its_core_around_the_expectation(x):
    layer, cores = StarLayer(CONFIG), []
    layer.redistribute.register_forward_pre_hook(lambda _, both: cores.append(both[0][:, 0, 16:]))
    rows = 10 * torch.randn(1, 3, 16)
    layer(rows.expand(4000, -1, -1))
    layer.eval()(rows)
    draws, expected = cores
    assert ((draws.mean(0) - expected).abs() < 4 * draws.std(0) / 4000**0.5).all()


@pytest.mark.parametrize("name", BASELINES)
def test_samples_stay_apart_and_only_some_models_mix_channels(name, x):
    model, x = built(name, lookback=28).eval(), x[:, :28].requires_grad_()  # 28 fills no patch
    (reach,) = torch.autograd.grad(model(x, PHASE)[1, :, 0].square().sum(), x)
    assert reach[1, :, 0].all()
    assert not reach[[0, 2]].any()
    assert reach[1, :, 1:].any() == (name not in ("DLinear", "CycleNet", "TiDE"))


def test_scinet_puts_the_steps_back_in_order(x):
    tree = SCITree(CONFIG, 3).eval()
    tree.load_state_dict({name: 0 * value for name, value in tree.state_dict().items()})
    assert torch.equal(tree(x.mT), x.mT)


def test_isolated_carnet_is_carnet_on_one_channel_at_a_time(x):
    isolated = IsolatedCARNet(CONFIG).eval()
    cycle = isolated.cycle.detach().normal_()
    single = CARNet(replace(CONFIG, channels=1), "reference").eval()
    for channel in range(3):
        single.load_state_dict(isolated.state_dict() | {"cycle": cycle[:, [channel]]})
        expected = single(x[..., [channel]], PHASE)
        torch.testing.assert_close(isolated(x, PHASE)[..., [channel]], expected)
