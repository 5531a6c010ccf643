"""Stochastic pooling: the extension and the twins, against each other and against float64.

The extension runs on the card where there is one, and otherwise as its host build.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from scipy import stats
from torch._subclasses import FakeTensorMode

from carnet.errors import CarnetError
from carnet.kernels import extension, noise, pool

from .audit import DEVICE, require_extension

__all__ = ["TestPooling", "TestPoolingDraws", "TestPoolingExtension", "TestPoolingOnACard"]

OPERATIONS = ["sample", "expect", "sample_backward", "expect_backward"]
SHAPES = [
    (1, 1, 1),
    (3, 1, 8),
    (2, 7, 256),
    (5, 131, 37),
    (67, 13, 132),  # Enough blocks for the widest tile, the second of them nearly empty.
    (2, 1024, 20),  # The most channels that take one launch.
    (3, 1031, 13),
    (1, 19973, 12),  # The last split is empty.
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
every_dtype = pytest.mark.parametrize("dtype", extension.DTYPES, ids=str)
few_and_many_channels = pytest.mark.parametrize("channels", [70, 2500])


def operations(kind):
    if kind == "extension":
        require_extension()
    return SimpleNamespace(**{name: getattr(pool, f"{name}_{kind}") for name in OPERATIONS})


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def noise_at(seed=2024, step=3, site=1, **offsets):
    return noise.Noise(torch.tensor([seed, step], device=DEVICE), site, **offsets)


def run_all(ops, theta, d_core, draw):
    """Every output of every operation."""
    sampled, expected = ops.sample(theta, draw), ops.expect(theta)
    return [
        *sampled,
        *expected,
        ops.sample_backward(d_core, sampled[2], theta.shape[1]),
        ops.expect_backward(d_core, theta, *expected),
    ]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_as_accurate(actual, stock, exact):
    """At most twice stock PyTorch's RMS error, plus two eps of the tensor's scale."""
    error, stock_error, scale = (
        x.square().mean().sqrt() for x in (actual - exact, stock - exact, exact)
    )
    assert actual.dtype == stock.dtype
    assert error <= 2 * stock_error + 2 * torch.finfo(actual.dtype).eps * scale


def stock_expect(theta, d_core):
    theta = theta.clone().requires_grad_()
    core = (theta.softmax(1) * theta).sum(1)
    return core.detach(), torch.autograd.grad(core, theta, d_core)[0]


class Poisoned:
    @pytest.fixture(autouse=True)
    def poison_fresh_tensors(self, monkeypatch):
        """Make an element that no thread writes show."""

        def poisoned(allocate, *arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else -7)

        new_empty = torch.Tensor.new_empty
        monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: poisoned(new_empty, *a, **k))
        monkeypatch.setattr(torch, "empty_like", partial(poisoned, torch.empty_like))

    @pytest.fixture(params=["extension", "twin"])
    def ops(self, request):
        return operations(request.param)


class TestPooling(Poisoned):
    @every_shape
    @every_dtype
    def test_sample_takes_the_highest_noisy_score(self, ops, shape, dtype):
        theta, draw = normal(*shape, dtype=dtype), noise_at()
        core, score, picks = ops.sample(theta, draw)
        exact = theta.double() - (-noise.uniform(draw, *shape).double().log()).log()
        best, drawn = exact.amax(1), picks.long()[:, None]
        assert picks.dtype == torch.int32
        assert_identical(core, theta.gather(1, drawn)[:, 0])
        # Only a tie within fp32's rounding may change the winner.
        torch.testing.assert_close(exact.gather(1, drawn)[:, 0], best, rtol=5e-7, atol=1e-6)
        torch.testing.assert_close(score, best.float(), rtol=5e-7, atol=1e-6)

    @every_shape
    @every_dtype
    @pytest.mark.parametrize(("scale", "offset"), [(1, 0), (30, 0), (1, -200), (0, 5)])
    def test_expect_and_its_gradient_match_float64(self, ops, shape, dtype, scale, offset):
        theta = normal(*shape, dtype=dtype) * scale + offset
        d_core = normal(shape[0], shape[2], dtype=dtype, seed=1)
        core, score = ops.expect(theta)
        d_theta = ops.expect_backward(d_core, theta, core, score)
        stock, exact = stock_expect(theta, d_core), stock_expect(theta.double(), d_core.double())
        assert_as_accurate(core, stock[0], exact[0])
        assert_as_accurate(score, theta.float().logsumexp(1), theta.double().logsumexp(1))
        assert_as_accurate(d_theta, stock[1], exact[1])

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_a_rounded_core_does_not_spoil_the_gradient(self, ops, dtype):
        theta, d_core = normal(4, 50, 16, dtype=dtype) + 60, normal(4, 16, dtype=dtype, seed=1)
        exact = stock_expect(theta.double(), d_core.double())[1]
        d_theta = ops.expect_backward(d_core, theta, *ops.expect(theta))
        assert_as_accurate(d_theta, exact.to(dtype), exact)

    @every_dtype
    def test_a_shard_gets_its_part_of_the_gradient(self, ops, dtype):
        theta, d_core = normal(4, 50, 16, dtype=dtype), normal(4, 16, dtype=dtype, seed=1)
        stock, exact = stock_expect(theta, d_core), stock_expect(theta.double(), d_core.double())
        d_shard = ops.expect_backward(d_core, theta[:, :9], *ops.expect(theta))
        assert_as_accurate(d_shard, stock[1][:, :9], exact[1][:, :9])

    @pytest.mark.parametrize("shape", [*SHAPES, (1, 3000, 4096)], ids=str)
    @every_dtype
    def test_sample_gradients_reach_only_the_drawn_channels(self, ops, shape, dtype):
        batch, channels, features = shape
        d_core = normal(batch, features, dtype=dtype)
        picks = torch.randint(channels, d_core.shape, generator=torch.Generator().manual_seed(0))
        arguments = d_core, picks.to(DEVICE, torch.int32), channels
        drawn = (picks[:, None] == torch.arange(channels)[:, None]).to(DEVICE)
        assert ops.sample_backward(*arguments).equal(d_core[:, None].where(drawn, 0))

    @few_and_many_channels
    def test_ties_go_to_the_lowest_channel(self, ops, channels):
        theta = torch.full((2, channels, 8), 1e30, device=DEVICE)  # Absorbs all noise.
        theta[0, :37], theta[1] = 0, -torch.inf
        assert ops.sample(theta, noise_at())[2].tolist() == [[37] * 8, [0] * 8]

    @few_and_many_channels
    def test_nan_reaches_the_core_of_its_own_feature(self, ops, channels):
        theta = normal(2, channels, 8)
        theta[0, 0, 1] = theta[0, 41, 2] = theta[1, -1, 3] = theta[1, :, 4] = torch.nan
        core, _, picks = ops.sample(theta, noise_at())
        assert_identical(core.isnan(), theta.isnan().any(1))
        assert_identical(ops.expect(theta)[0].isnan(), theta.isnan().any(1))
        assert picks.min() >= 0
        assert picks.max() < channels

    @every_dtype
    def test_strided_inputs_give_the_same_contiguous_outputs(self, ops, dtype):
        theta = normal(16, 3, 22, dtype=dtype).permute(1, 2, 0)[:, ::2]
        d_core = normal(16, 1, dtype=dtype).T.expand(3, 16)
        outputs = run_all(ops, theta, d_core, noise_at())
        assert all(output.is_contiguous() for output in outputs)
        expected = run_all(ops, theta.contiguous(), d_core.contiguous(), noise_at())
        torch.testing.assert_close(outputs, expected)

    @every_dtype
    def test_a_misaligned_input_is_read_correctly(self, ops, dtype):
        theta, d_core = normal(529, dtype=dtype)[1:].view(3, 11, 16), normal(3, 16, dtype=dtype)
        expected = run_all(ops, theta.clone(), d_core, noise_at())
        torch.testing.assert_close(run_all(ops, theta, d_core, noise_at()), expected)

    def test_an_empty_batch_gives_empty_outputs(self, ops):
        outputs = run_all(ops, normal(0, 5, 8), normal(0, 8), noise_at())
        assert [len(output) for output in outputs] == [0] * 7

    def test_twins_keep_float64(self):
        theta, d_core = normal(3, 11, 5, dtype=torch.float64), normal(3, 5, dtype=torch.float64)
        core, score = pool.expect(theta)
        actual = core, pool.expect_backward(d_core, theta, core, score)
        torch.testing.assert_close(actual, stock_expect(theta, d_core), rtol=0, atol=1e-14)
        assert pool.sample(theta, noise_at())[1].dtype == torch.float64

    def test_fake_tensors_get_the_real_shapes_and_strides(self, monkeypatch):
        monkeypatch.undo()
        theta, d_core, draw = normal(3, 11, 8).bfloat16(), normal(3, 8).bfloat16(), noise_at()
        real = run_all(pool, theta, d_core, draw)
        with FakeTensorMode() as mode:
            theta, d_core, state = map(mode.from_tensor, (theta, d_core, draw.state))
            fake = run_all(pool, theta, d_core, draw._replace(state=state))
        assert [(x.shape, x.stride(), x.dtype) for x in fake] == [
            (x.shape, x.stride(), x.dtype) for x in real
        ]


class TestPoolingDraws(Poisoned):
    @pytest.mark.parametrize(("batch", "channels", "features"), [(200, 7, 100), (30, 1100, 100)])
    def test_draws_follow_the_softmax(self, ops, batch, channels, features):
        logits = normal(channels)
        picks = ops.sample(logits[:, None].expand(batch, -1, features), noise_at())[2]
        # Channels of like probability share a bin, so that every bin expects many draws.
        bins = logits.argsort().argsort() * 7 // channels
        expected = bins.cpu().bincount(logits.double().softmax(0).cpu()) * picks.numel()
        observed = bins[picks.flatten()].bincount(minlength=7).cpu()
        assert stats.chisquare(observed, expected).pvalue > 1e-3

    @pytest.mark.parametrize(
        "change", [{"seed": 2025}, {"step": 4}, {"site": 2}, {"first_sample": 1}], ids=str
    )
    def test_draws_are_independent_between(self, ops, change):
        theta = torch.zeros(100, 5, 64, device=DEVICE)
        before, after = (ops.sample(theta, draw)[2] for draw in (noise_at(), noise_at(**change)))
        pairs = (before * 5 + after).flatten().bincount(minlength=25)
        assert stats.chisquare(pairs.cpu()).pvalue > 1e-3

    @few_and_many_channels
    def test_shards_draw_what_one_device_would(self, ops, channels):
        theta, cut = normal(5, channels, 12), channels // 3
        whole = [output[2:] for output in ops.sample(theta, noise_at())]
        low = ops.sample(theta[2:, :cut], noise_at(first_sample=2))
        core, score, picks = ops.sample(
            theta[2:, cut:], noise_at(first_sample=2, first_channel=cut)
        )
        high = core, score, picks + cut
        merged = [a.where(low[1] >= score, b) for a, b in zip(low, high, strict=True)]
        assert_identical(merged, whole)


class TestPoolingExtension(Poisoned):
    @pytest.fixture
    def ops(self):
        return operations("extension")

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"seed": 0, "step": 0, "site": 0},
            {"seed": -1, "step": 2**40 + 5, "site": 1000},
            {"seed": 2**31, "first_sample": 70_000, "first_channel": 2**24 + 1},
        ],
        ids=str,
    )
    def test_the_generator_is_bit_equal_to_pytorchs(self, ops, settings):
        draw, uniforms = noise_at(**settings), normal(3, 131, 37)
        bits = torch.empty_like(uniforms, dtype=torch.int32)
        extension.launch("noise", uniforms, 131, draw, bits, uniforms)
        assert_identical(bits, noise.bits(draw, *bits.shape))
        assert_identical(uniforms, noise.uniform(draw, *bits.shape))

    @pytest.mark.parametrize("shape", [*SHAPES, (1, 1_000_000, 4), (66_000, 2, 1)], ids=str)
    def test_it_matches_the_twins_and_repeats_bit_for_bit(self, ops, shape):
        inputs = normal(*shape), normal(shape[0], shape[2], seed=1), noise_at()
        outputs = run_all(ops, *inputs)
        torch.testing.assert_close(outputs, run_all(operations("twin"), *inputs))
        assert_identical(run_all(ops, *inputs), outputs)

    def test_inputs_that_would_be_read_out_of_bounds_are_refused(self, ops):
        theta, picks = normal(2, 3, 4), torch.zeros(2, 3, dtype=torch.int32, device=DEVICE)
        with pytest.raises(CarnetError, match="shape"):
            ops.sample_backward(normal(2, 4), picks, 3)
        with pytest.raises(CarnetError, match="one channel"):
            ops.expect(theta[:, :0])
        with pytest.raises(CarnetError, match="int64"):
            ops.sample(theta, noise.Noise(noise_at().state.int(), 0))
        with pytest.raises(CarnetError, match="meta"):
            ops.sample(theta, noise.Noise(noise_at().state.to("meta"), 0))

    def test_a_launch_error_is_raised(self, ops):
        d_core = normal(1, 1).expand(2**31, 1)  # More blocks than a grid holds.
        with pytest.raises(RuntimeError, match="invalid configuration"):
            extension.launch("sample_backward", d_core, 1, *[normal(1)] * 3)

    def test_it_is_chosen_exactly_on_a_card(self, ops):
        assert pool.implementation(DEVICE)[0] == ("cuda" if DEVICE.type == "cuda" else "twin")
        assert pool.implementation(torch.device("cpu"))[0] == "twin"


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA card")
class TestPoolingOnACard:
    @few_and_many_channels
    def test_each_graph_replay_draws_afresh(self, channels):
        ops, draw = operations("extension"), noise_at()
        inputs = normal(4, channels, 32), normal(4, 32, seed=1), draw
        previous = run_all(ops, *inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            draw.state[1:].add_(1)
            replayed = run_all(pool, *inputs)
        for _ in range(3):
            graph.replay()
            assert not replayed[2].equal(previous[2])
            previous = run_all(ops, *inputs)
            assert_identical(replayed, previous)

    def test_offsets_pass_32_bits(self):
        ops, channels = operations("extension"), 2**24 + 3
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            pytest.skip("needs 10 GiB on the card")
        d_core = torch.full((1, 128), 100, dtype=torch.bfloat16, device=DEVICE)
        picks = torch.full_like(d_core, channels - 1, dtype=torch.int32)
        theta = ops.sample_backward(d_core, picks, channels)
        assert_identical(ops.sample(theta, noise_at())[2], picks)
        assert_identical(ops.expect(theta)[0], d_core)

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
    def test_it_runs_on_a_card_that_is_not_current(self):
        ops, theta = operations("extension"), normal(4, 70, 32)
        core = ops.expect(theta.to("cuda:1"))[0]
        assert torch.cuda.current_device() == 0
        torch.testing.assert_close(core.to(DEVICE), ops.expect(theta)[0])
