import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from carnet import CARNetConfig
from carnet.model import graphs, module
from carnet.model.parity import random_batch, random_model
from carnet.model.predictor import Predictor
from carnet.model.replay import Replayed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = CARNetConfig(19, 12, 7, 5, 16, 8, 24, 2, 2, dropout=0.1)


def batches(count, size=3):
    return [[t.to(DEVICE) for t in random_batch(CONFIG, size, seed)] for seed in range(count)]


@pytest.fixture
def made(monkeypatch):
    """The graphs that were made. On a CPU they stand in for real ones, by reusing one result."""
    found = weakref.WeakSet()

    class Graph(Replayed):
        def __call__(self):
            found.add(self)
            results = super().__call__()
            if DEVICE == "cpu":
                if not hasattr(self, "result"):
                    self.result = [t.clone() for t in results]
                results = [own.copy_(t) for own, t in zip(self.result, results, strict=True)]
            return results

    monkeypatch.setattr(graphs, "Replayed", Graph)
    monkeypatch.setattr(graphs, "DEVICES", (DEVICE,))
    return found


def two_passes_a_step(model):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
    for x, phase in batches(4):
        optimizer.zero_grad()
        outputs = model(x.requires_grad_(), phase), model(2 * x, phase)
        loss = sum(y.square().mean() for y in outputs)
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        results += [*outputs, x.grad]
    return [*results, *model.parameters()]


def tokens_under_autocast(model):
    results = []
    for x, phase in batches(4):
        add = torch.randn(19, 16, device=DEVICE, requires_grad=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            tokens = model.tokens(x, phase, add, torch.randperm(19))
        results += [tokens, *torch.autograd.grad(tokens.square().sum(), [add, model.cycle])]
    return results


def checkpointed(model):
    losses = [checkpoint(model, *batch, use_reentrant=False).sum() for batch in batches(4)]
    return torch.autograd.grad(sum(losses), model.parameters())


def second_derivatives(model):
    results = []
    for x, phase in batches(4):
        (slope,) = torch.autograd.grad(model(x.requires_grad_(), phase).sum(), x, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), model.embed.weight)
    return results


def inference_mode_and_then_not(model):
    with torch.inference_mode():
        first = [model.eval()(*batch) for batch in batches(4)]
    return [*first, *two_passes_a_step(model.train())]


@pytest.mark.parametrize(
    "use",
    [
        two_passes_a_step,
        tokens_under_autocast,
        checkpointed,
        second_derivatives,
        inference_mode_and_then_not,
    ],
)
def test_the_module_gives_the_same_bits_with_graphs(use, made, monkeypatch):
    results = []
    for most_rows in (0, graphs.MOST_ROWS):
        monkeypatch.setattr(graphs, "MOST_ROWS", most_rows)
        torch.manual_seed(0)
        results.append(use(model := random_model(CONFIG).to(DEVICE)))
        assert bool(made) == bool(most_rows) == (model in module._GRAPHS)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@torch.no_grad()
def test_graphs_are_few_and_go_with_their_model(made):
    model = random_model(CONFIG).to(DEVICE).eval()
    for size in range(1, 8):
        for batch in batches(size // 2 + 1, size):
            model(*batch)
    assert len(made) == graphs.MOST_GRAPHS
    twin = copy.deepcopy(model)
    model.cpu()
    assert not made
    for batch in batches(3):
        twin(*batch)
    assert len(made) == 1
    del twin
    assert not made


def test_a_batch_that_can_get_no_graph_keeps_its_activations(made):
    model = random_model(CONFIG).to(DEVICE)
    for size in (1, 2):
        for batch in batches(3, size):
            model(*batch).sum().backward()
    assert len(made) == graphs.MOST_GRAPHS
    assert model(*batches(1, 2)[0]).grad_fn.graphs
    assert model(*batches(1, 3)[0]).grad_fn.graphs is None


def test_a_deleted_predictor_frees_its_graphs_at_once(made):
    predictor = Predictor(random_model(CONFIG).to(DEVICE))
    for batch in batches(3):
        predictor(*batch)
    assert len(made) == 1
    del predictor
    assert not made


def test_concurrent_calls_get_their_own_forecasts(made, monkeypatch):
    both_inside, replay = threading.Barrier(2), graphs.Replayed.__call__

    def held(graph):
        """Hold a call until another joins it, if one can."""
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(timeout=0.5)
        return replay(graph)

    monkeypatch.setattr(graphs.Replayed, "__call__", held)
    model = random_model(CONFIG).to(DEVICE).eval()
    shared = Predictor(model)
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda batch: shared(*batch), batches(8)))
    assert len(made) == 1
    torch.testing.assert_close(answers, [model.reference(*batch, None) for batch in batches(8)])
