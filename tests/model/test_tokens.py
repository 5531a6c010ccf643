"""The trunk as one differentiable call."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from carnet import CARNet, CARNetConfig, CarnetError
from carnet.model import forward
from carnet.model.autograd import picks_of
from carnet.model.draws import GivenDraws
from carnet.model.forward import Shard
from carnet.model.parity import random_batch, random_model
from carnet.model.replay import Replayed

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONFIG = CARNetConfig(19, 12, 7, 5, 16, 8, 24, 2, 2, dropout=0.1)
EXACT = {"rtol": 1e-10, "atol": 1e-12}


def setting(config=CONFIG, channels=None, dtype=torch.float64):
    x, phase = random_batch(replace(config, channels=channels or config.channels), 4)
    add = torch.randn(4, x.shape[2], config.d_model, generator=torch.Generator().manual_seed(1))
    x, add = (t.to(DEVICE, dtype).requires_grad_() for t in (x, add))
    return random_model(config).to(DEVICE, dtype), x, phase.to(DEVICE), add


def with_gradients(tokens, model, *inputs):
    trunk = [p for name, p in model.named_parameters() if not name.startswith("project")]
    return [tokens, *torch.autograd.grad(tokens.sin().sum(), [*inputs, *trunk])]


@pytest.mark.parametrize("copying", [(), ("cpu",)], ids=["recomputed", "copied"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [None, [4, 0, 4], [2] * 17], ids=["all", "few", "repeated"])
def test_tokens_and_gradients_are_the_references(channels, training, copying, monkeypatch):
    monkeypatch.setattr(forward, "CPU_DEVICES", copying)
    monkeypatch.setattr(forward, "RECOMPUTED_FROM", 2)
    config = replace(CONFIG, layers=forward.LAYERS_A_LAUNCH + 1, instance_norm=training)
    model, x, phase, add = setting(config, channels and len(channels))
    state = torch.tensor([5, 6], device=DEVICE) if training else None
    monkeypatch.setattr(model, "_state", lambda: state)
    tokens = model.tokens(x, phase, add, channels)
    draws = GivenDraws(picks_of(tokens.grad_fn.next_functions[0][0]), state) if training else None
    wanted = model.reference_tokens(x, phase, draws, add, model.cycle[:, channels or slice(None)])
    found, exact = (with_gradients(t, model, x, add) for t in (tokens, wanted))
    torch.testing.assert_close(found, exact, **EXACT)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_the_forecast_is_their_projection_which_they_leave_without_a_gradient(backend):
    model, x, phase, _ = setting(replace(CONFIG, instance_norm=False))
    model.backend = backend
    tokens = model.eval().tokens(x, phase)
    torch.testing.assert_close(model.project(tokens).mT, model(x, phase), **EXACT)
    tokens.square().sum().backward()
    assert model.project.weight.grad is model.project.bias.grad is None


def test_an_added_term_broadcasts_and_counts_without_gradients_too():
    model, x, phase, add = setting()
    shared = add[:, :1]
    found = with_gradients(model.eval().tokens(x, phase, shared), model, add)
    wanted = with_gradients(model.reference_tokens(x, phase, None, shared), model, add)
    torch.testing.assert_close(found, wanted, **EXACT)
    with torch.no_grad():
        torch.testing.assert_close(model.tokens(x, phase, shared), wanted[0], **EXACT)


def test_autocast_multiplies_in_bf16_and_answers_in_fp32():
    model, x, phase, add = setting(dtype=torch.float32)
    wanted = with_gradients(model.eval().tokens(x, phase, add), model, add)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        tokens = model.tokens(x, phase, add)
    for found, exact in zip(with_gradients(tokens, model, add), wanted, strict=True):
        assert found.dtype == torch.float32
        assert 0 < (found - exact).norm() < 0.05 * exact.norm()


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    model, x, phase, add = setting(channels=3, dtype=torch.float32)
    channels = torch.tensor([1, 1, 7], device=DEVICE)
    compiled = torch.compile(model.eval().tokens, fullgraph=True, backend="aot_eager")
    calls = (call(x, phase, add, channels) for call in (compiled, model.tokens))
    torch.testing.assert_close(*(with_gradients(tokens, model, x, add) for tokens in calls))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_replayed_graph_follows_its_inputs():
    model, x, phase, add = setting(channels=3, dtype=torch.float32)
    channels = torch.tensor([1, 1, 7], device=DEVICE)

    def work():
        found = with_gradients(model.eval().tokens(x, phase, add, channels), model, x, add)
        return [t.detach() for t in found]

    replay = Replayed(work, DEVICE)
    for _ in range(5):
        channels += 1
        torch.testing.assert_close(replay(), work(), rtol=0, atol=0)
    assert replay.graph is not None


class Pair:
    """An exchange between two threads."""

    def __init__(self):
        self.barrier, self.parts, self.own = threading.Barrier(2, timeout=60), {}, threading.local()

    def both(self, part):
        self.parts[self.own.rank] = part
        self.barrier.wait()
        both = torch.stack([self.parts[0], self.parts[1]])
        self.barrier.wait()
        return both

    def pool(self, core, score, sampled):
        scores = self.both(score)
        shares = (scores == scores.amax(0)).to(core) if sampled else scores.softmax(0)
        return (shares * self.both(core)).sum(0), shares[self.own.rank]

    def total(self, part):
        return self.both(part).sum(0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("by_channel", [True, False])
def test_shards_give_the_parts_of_the_whole_batch(by_channel, training, monkeypatch):
    model, x, phase, add = (t.cpu() for t in setting())
    state = torch.tensor([5, 6]) if training else None
    monkeypatch.setattr(model, "_state", lambda: state)
    pair, channels = Pair(), torch.arange(19)

    def part(rank):
        pair.own.rank = rank
        own = (slice(0, 6), slice(6, 19))[rank] if by_channel else slice(0, 19)
        samples = slice(0, 4) if by_channel else (slice(0, 1), slice(1, 4))[rank]
        shard = Shard(samples.start, own.start, pair if by_channel else None)
        inputs = x[samples, :, own], phase[samples], add[samples, own], channels[own]
        return with_gradients(model.tokens(*inputs, shard), model, x, add)

    with ThreadPoolExecutor(2) as pool:
        tokens, *gradients = zip(*pool.map(part, range(2)), strict=True)
    found = [torch.cat(tokens, int(by_channel)), *map(sum, gradients)]
    wanted = with_gradients(model.tokens(x, phase, add), model, x, add)
    torch.testing.assert_close(found, wanted, **EXACT)


def test_wrong_inputs_are_named():
    model, x, phase, add = setting()
    with pytest.raises(CarnetError, match=r"\[batch, 12, 2\]"):
        model.tokens(x, phase, channels=[0, 1])
    with pytest.raises(CarnetError, match=r"add has shape \[4, 19, 3\].*\[4, 19, 16\]"):
        model.tokens(x, phase, add[..., :3])
    with pytest.raises(CarnetError, match="Ranks need the fused model"):
        CARNet(CONFIG, "reference").to(DEVICE).tokens(x, phase, shard=Shard())
