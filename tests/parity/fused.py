"""The fused model against the reference, and through it each kernel against its twin."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import carnet.kernels
from carnet import CARNetConfig
from carnet.kernels import core, dispatch, drawn, pool, product
from carnet.kernels.checking.agreement import gap
from carnet.kernels.language import kernel, tl
from carnet.model import forward
from carnet.model.config import MAX_WIDTH
from carnet.model.parity import compare, random_batch, random_model
from carnet.model.predictor import Predictor
from carnet.training.plan import Plan
from carnet.training.scoring import score
from carnet.training.step import Step
from carnet.training.windows import Windows

from .audit import DEVICE, HALVES, assert_within_rule, kernels, require_extension

__all__ = ["TestInterpreter", "TestKernels", "TestOnACard", "TestTwins"]

# Batch, and channels, lookback, horizon, cycle, d_model, d_core, d_ff, heads, layers.
SHAPES = {
    "primes, W<T, C<k": (3, CARNetConfig(5, 31, 13, 7, 40, 24, 53, 8, 2, dropout=0.2)),
    "C>k, W>T": (3, CARNetConfig(37, 24, 12, 168, 32, 16, 32, 4, 2, False, dropout=0.1)),
    "C>8k": (3, CARNetConfig(67, 24, 12, 168, 32, 8, 32, 4, 2, dropout=0.1)),
    "B=T=H=W=1": (1, CARNetConfig(29, 1, 1, 1, 32, 32, 32, 1, 1, False)),
    "C=1, heads of 18": (7, CARNetConfig(1, 19, 5, 19, 64, 144, 16, 8)),
    "several tiles": (2, CARNetConfig(67, 40, 130, 50, 264, 16, 24, 2)),
    "heads wider than a tile": (2, CARNetConfig(5, 9, 4, 5, 144, 160, 16, 1)),
}
PAPER_SHAPES = {
    "ETTh1": (32, CARNetConfig(7, 96, 96, 24, 256, 256, 512)),
    "Weather": (16, CARNetConfig(21, 96, 192, 144, 512, 144, 512)),
    "ECL": (16, CARNetConfig(321, 96, 96, 168, 256, 128, 256, layers=3)),
    "PEMS03": (16, CARNetConfig(358, 96, 12, 288, 512, 512, 512, instance_norm=False)),
    "Traffic": (16, CARNetConfig(862, 96, 96, 168, 512, 128, 512, layers=2)),
    "widest": (2, CARNetConfig(9, 720, 720, 24, MAX_WIDTH, 1024, MAX_WIDTH)),
}


def check(batch, config, dtype, training=True, device=DEVICE):
    x, phase = (t.to(device) for t in random_batch(config, batch))
    x = torch.stack([x.mT, x.mT], 3)[..., 0].mT  # transposed, with gaps
    phase = torch.stack([phase, phase], 1)[:, 0]
    state = torch.tensor([2**31 + 5, 7], device=device) if training else None
    assert_within_rule(compare(random_model(config).to(device), x, phase, dtype, state))


def series_windows(config, origins):
    values = torch.randn(120, config.channels, generator=torch.Generator().manual_seed(1))
    truth = values.masked_fill(values > 1.5, torch.nan)
    parts = values, truth, torch.arange(120), torch.tensor(origins)
    return Windows(*(t.to(DEVICE) for t in parts), config.horizon)


class TestTwins:
    @pytest.mark.parametrize("training", [True, False])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("shape", SHAPES)
    def test_output_and_every_gradient(self, shape, dtype, training):
        with dispatch.forced(kernels=False):
            check(*SHAPES[shape], dtype, training)

    @pytest.mark.parametrize("copying", [(), ("cpu",)], ids=["recomputed", "copied"])
    def test_sparse_backward_at_a_real_size(self, copying, monkeypatch):
        monkeypatch.setattr(forward, "CPU_DEVICES", copying)
        monkeypatch.setattr(forward, "RECOMPUTED_FROM", 2)
        check(2, PAPER_SHAPES["ECL"][1], torch.float32, device="cpu")

    def test_the_rule_catches_a_small_fault(self, monkeypatch):
        twin = core.core_backward.twin
        monkeypatch.setattr(core.core_backward, "twin", lambda x, *rest: twin(x * 1.0001, *rest))
        with pytest.raises(AssertionError):
            check(*SHAPES["C>k, W>T"], torch.float32, device="cpu")


@kernel
def _activations(x, value, slope):
    at = tl.arange(0, 1024)
    tl.store(value + at, product.gelu(tl.load(x + at), tl.bfloat16))
    tl.store(slope + at, product.gelu_slope(tl.load(x + at), tl.bfloat16))


@kernel
def _in_bf16(x, y, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(x + at).to(tl.bfloat16), tl.load(y + at)
    tl.store(out + at, tl.dot(a, b))
    tl.store(out + 256 + at, tl.where(a < b, a * b, -a))


class TestInterpreter:
    def test_bf16_is_rounded_compared_and_multiplied_as_pytorch_does(self):
        x, y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        a, b, out = x.bfloat16(), y.bfloat16(), x.new_empty(2, 16, 16)
        with kernels(0):
            dispatch.launch(_in_bf16, (1,), x, b, out)
        torch.testing.assert_close(out[0], (a.double() @ b.double()).float())
        assert torch.equal(out[1], torch.where(a < b, a * b, -a).float())


class TestKernels:
    @pytest.mark.parametrize(
        ("shape", "size_class"),
        [
            ("primes, W<T, C<k", 0),
            ("C>k, W>T", 1),
            ("B=T=H=W=1", 0),
            ("C=1, heads of 18", 3),
            ("C>8k", 4),
            ("heads wider than a tile", 2),
        ],
    )
    @pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
    def test_training(self, shape, size_class, dtype):
        with kernels(size_class):
            check(*SHAPES[shape], dtype)

    def test_more_layers_than_one_launch_takes(self):
        config = CARNetConfig(17, 9, 4, 5, 16, 8, 16, 2, forward.LAYERS_A_LAUNCH + 1)
        model, x, phase = (t.to(DEVICE) for t in (random_model(config), *random_batch(config, 2)))
        with kernels(2) as seen:
            model(x, phase).square().sum().backward()
        assert seen

    def test_training_across_several_large_tiles(self):
        with kernels(4):
            check(*SHAPES["several tiles"], torch.bfloat16)

    @pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
    def test_evaluation_and_its_gradients(self, dtype):
        with kernels(1):
            check(*SHAPES["primes, W<T, C<k"], dtype, training=False)

    def test_every_operation_is_audited_by_a_step_a_backward_and_scoring(self):
        config = CARNetConfig(19, 12, 7, 5, 16, 8, 24, 2)
        require_extension()
        model = random_model(config).to(DEVICE)
        windows = series_windows(config, [12, 17, 22, 113, 13, 18])
        with kernels(1) as seen:
            for loss in ("mse", "l1"):
                plan = Plan(batch_size=3, loss=loss, average=True, precision="fp32")
                step = Step(model, windows, plan, config.lookback)
                step.begin(torch.arange(6), 1e-2)
                step()
                step()
            check(2, replace(config, channels=3), torch.float32)
            check(2, config, torch.float32, training=False)
            pool.sample_backward(torch.ones(2, 3, device=DEVICE), windows.phase[:6].view(2, 3), 6)
            scored = score([model], windows)
            x, phase = (t.to(DEVICE) for t in random_batch(config, 2))
            predicted = Predictor(model)(x, phase)
        model.backend = "reference"
        assert scored == pytest.approx(score([model], windows), rel=1e-5)
        torch.testing.assert_close(predicted, model(x, phase))
        names = (
            f"carnet.kernels.{p.stem}" for p in Path(carnet.kernels.__path__[0]).glob("[!_]*.py")
        )
        values = (v for name in names for v in vars(importlib.import_module(name)).values())
        missed = [v.name for v in values if isinstance(v, dispatch.Operation) and v not in seen]
        assert not missed, missed

    def test_every_size_may_be_one(self):
        # The error of a single number is luck, so the rule, which compares two, says nothing here.
        model = random_model(CARNetConfig(1, 1, 1, 1, 3, 1, 1, 1, 1, False)).to(DEVICE).eval()
        x, phase = (t.to(DEVICE) for t in random_batch(model.config, 1))
        with kernels(0, audit=False):
            ours = [y := model(x, phase), *torch.autograd.grad(y, model.parameters())]
        y = model.reference(x, phase, None)
        torch.testing.assert_close(ours, [y, *torch.autograd.grad(y, model.parameters())])

    def test_sums_over_very_many_channels_are_split(self):
        x, weight, grids = torch.rand(2 * 3001, 5).to(DEVICE), torch.rand(5, 3).to(DEVICE), []
        with dispatch.intercepted(lambda kernel, grid, *_: grids.append(grid)):
            core.core_backward(x, weight, 2)
        assert grids == [(376, 1), (2, 2)]  # 188 parts of each sample, and then their sum
        with kernels(2) as seen:
            core.core_backward(x, weight, 2)
        assert seen == {core.core_backward}

    @pytest.mark.parametrize(("channels", "features"), [(1, 3), (7, 150), (300, 20)])
    def test_a_channel_drawn_twice_has_its_first_slot(self, channels, features):
        picks = torch.randint(channels, (2, features), generator=torch.Generator().manual_seed(0))
        x = torch.arange(2.0 * channels, device=DEVICE)[:, None].repeat(1, 3)
        with kernels(1):
            found = drawn.take_drawn(x, [], picks.to(DEVICE, torch.int32))
        slots, rows, places = [-1] * 2 * channels, [], []
        for sample, row in enumerate(picks.tolist()):
            for slot, channel in enumerate(row):
                places.append(first := row.index(channel))
                rows.append(sample * channels + channel if first == slot else -1)
                slots[sample * channels + channel] = sample * features + first
        assert [t.flatten().tolist() for t in found[:3]] == [places, rows, slots]
        assert found.taken[0].equal(x[(picks + torch.tensor([[0], [channels]])).flatten()])

    def test_gelu_for_bf16_is_within_its_rounding(self):
        x = torch.linspace(-6, 6, 1024, device=DEVICE)
        value, slope = torch.empty_like(x), torch.empty_like(x)
        with kernels(0):
            dispatch.launch(_activations, (1,), x, value, slope)
        exact = torch.nn.functional.gelu(x.requires_grad_())
        rounding = torch.finfo(torch.bfloat16).eps / 2
        torch.testing.assert_close(value, exact, rtol=rounding / 2, atol=rounding / 2)
        exact_slope = torch.autograd.grad(exact.sum(), x)[0]
        torch.testing.assert_close(slope, exact_slope, rtol=rounding, atol=rounding)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
class TestOnACard:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("shape", PAPER_SHAPES)
    def test_the_papers_shapes(self, shape, dtype):
        check(*PAPER_SHAPES[shape], dtype)

    def test_a_replayed_graph_takes_the_eager_steps(self):
        config = SHAPES["C>k, W>T"][1]
        results = []
        for eager_calls in (2, 100):
            windows = series_windows(config, range(24, 100))
            step = Step(random_model(config).to(DEVICE), windows, Plan(batch_size=4), 24)
            step._replay.eager_calls = eager_calls
            step.begin(torch.arange(len(windows)), 1e-2)
            for _ in range(step.count):
                step()
            assert (step._replay.graph is None) == (eager_calls == 100)
            results.append(step.flat.weights)
        assert torch.equal(*results)

    def test_a_replayed_predictor_follows_its_inputs(self):
        config = PAPER_SHAPES["ETTh1"][1]
        model = random_model(config).eval()
        predictor, exact = Predictor(model.to(DEVICE)), random_model(config).double()
        for seed in range(5):
            x, phase = random_batch(config, 2, seed)
            on_card = x.to(DEVICE), phase.to(DEVICE)
            results = predictor(*on_card), model.reference(*on_card, None)
            wanted = exact.reference(x.double(), phase, None)
            assert gap("output", *results, wanted, torch.float32).ok
