import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from carnet import CARNet, CARNetConfig, CarnetError, load_authors_checkpoint
from carnet.model.authors import authors_key
from carnet.model.autograd import picks_of
from carnet.model.config import VARIANTS
from carnet.model.draws import GivenDraws
from carnet.model.parity import random_batch, random_model
from carnet.model.predictor import Predictor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = CARNetConfig(19, 12, 7, 5, 16, 8, 24, 2, 2)


def setting(batch=3, config=CONFIG):
    return (t.to(DEVICE) for t in (random_model(config), *random_batch(config, batch)))


def gradients(model, x, phase, call=None, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if call is None else call)(x, phase)
    y.square().mean().backward()
    return [y, x.grad, *(p.grad for p in model.parameters())]


def test_backends_share_a_state_dict_and_a_forecast():
    fused, x, phase = setting()
    reference = CARNet(CONFIG, "reference").to(DEVICE)
    reference.load_state_dict(fused.state_dict())
    torch.testing.assert_close(*(gradients(m.eval(), x, phase) for m in (fused, reference)))


@pytest.mark.parametrize(
    ("backend", "batch", "fused"), [("auto", 3, False), ("auto", 300, True), ("fused", 3, True)]
)
def test_auto_leaves_small_batches_on_a_cpu_to_the_reference(backend, batch, fused):
    y = CARNet(CONFIG, backend)(*random_batch(CONFIG, batch))
    assert (y.grad_fn.name() == "_NodeBackward") == fused


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: torch.nn.utils.spectral_norm(model.embed),
        lambda model: model.layers[0].register_forward_hook(lambda layer, inputs, y: 2 * y),
        lambda model: setattr(model, "project", torch.nn.Linear(16, 3)),
        lambda model: setattr(model, "embed", torch.nn.Sequential(model.embed, torch.nn.Tanh())),
    ],
)
def test_hooked_or_replaced_parts_are_followed_by_auto_and_refused_by_fused(alter):
    auto, fused = CARNet(CONFIG).eval(), CARNet(CONFIG, "fused")
    x, phase = random_batch(CONFIG, 300)
    alter(auto)
    alter(fused)
    assert torch.equal(auto(x, phase), auto.reference(x, phase, None))
    with pytest.raises(CarnetError, match="hook on, or a replacement"):
        fused(x, phase)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_are_the_references_for_the_same_draws(training):
    model, x, phase = setting()
    model, x = model.double().train(training), x.double().requires_grad_()
    state = torch.tensor([3, 4], device=DEVICE) if training else None
    y = model.fused(x, phase, state)
    draws = GivenDraws(picks_of(y.grad_fn), state) if training else None

    def penalty_gradients(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    wanted = penalty_gradients(model.reference(x, phase, draws))
    torch.testing.assert_close(penalty_gradients(y), wanted)


@pytest.mark.parametrize("batch", [2, 300])
def test_torch_func_and_batched_gradients_work_at_any_batch_size(batch):
    model, (x, phase) = CARNet(CONFIG).eval(), random_batch(CONFIG, batch)

    def level(x):
        return model(x, phase).mean((0, 2))

    wanted = torch.autograd.functional.jacobian(level, x)
    torch.testing.assert_close(torch.func.jacrev(level)(x), wanted)
    torch.testing.assert_close(torch.autograd.functional.jacobian(level, x, vectorize=True), wanted)
    torch.testing.assert_close(torch.func.jvp(level, (x,), (x,))[1], (wanted * x).sum((1, 2, 3)))


@pytest.mark.parametrize("phase", [3, -2, np.int64(8), torch.tensor(3), [3, 8, 13]], ids=repr)
def test_a_plain_integer_is_every_samples_phase(phase):
    model, x, _ = setting()
    wanted = model.eval()(x, torch.full((3,), 3))
    assert torch.equal(model(x, phase), wanted)
    torch.testing.assert_close(Predictor(model)(x, phase), wanted)


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_ablations_run_on_the_reference_whatever_the_backend(variant):
    model, x, phase = setting(config=replace(CONFIG, variant=variant))
    assert torch.equal(model.eval()(x, phase), model.reference(x, phase, None))


def test_training_draws_follow_the_global_seed():
    model, x, phase = setting()
    first, again, other = (gradients(model, x, phase, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first[0], other[0])


def test_gradients_accumulate_over_passes_and_a_kept_graph():
    model, x, phase = setting()
    whole = gradients(model.eval(), x, phase)[2:]
    model.zero_grad()
    losses = [model(x[i : i + 1], phase[i : i + 1]).square().mean() / 6 for i in range(3)]
    for loss in losses * 2:
        loss.backward(retain_graph=True)
    torch.testing.assert_close([p.grad for p in model.parameters()], whole)


def test_a_stock_optimizer_trains_it_under_autocast_with_a_frozen_part():
    torch.manual_seed(0)
    model, x, phase = setting()
    frozen = model.embed.requires_grad_(False).weight.clone()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(25):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x, phase)
        losses.append((y - x[:, :7]).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert y.dtype == torch.float32
    assert losses[-1] < losses[0] / 2
    assert torch.equal(model.embed.weight, frozen)


@pytest.mark.parametrize(("training", "backend"), [(True, "aot_eager"), (False, "inductor")])
def test_it_compiles_as_one_graph_for_any_batch(training, backend):
    torch.compiler.reset()
    model = next(setting()).train(training)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for batch in (3, 4, 5) if training else (3,):
        _, x, phase = setting(batch)
        with torch.compiler.set_stance("fail_on_recompile" if batch == 5 else "default"):
            ours = gradients(model, x, phase, compiled)
        torch.testing.assert_close(ours, gradients(model, x, phase))
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(compiled.eval()(x, phase), model(x, phase))


def test_copies_are_independent():
    model, x, phase = setting()
    before = model.eval()(x, phase)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), Predictor(model)]
    copies.append(copy.deepcopy(copies[-1]))
    model.project.bias.data += 1
    for other in copies:
        torch.testing.assert_close(other(x, phase), before)


@pytest.mark.parametrize(("batch", "channels"), [(1, 2), (2, 9), (9, 19)])
def test_inference_shortcuts_give_the_reference_forecast(batch, channels):
    config = CARNetConfig(channels, 12, 7, 5, 16, 8, 24, 2, 2)
    model, x, phase = setting(batch, config)
    with torch.inference_mode():
        wanted = model.reference(x, phase, None)
        torch.testing.assert_close(model.eval()(x, phase), wanted)
        torch.testing.assert_close(Predictor(model)(x, phase), wanted)


def test_an_empty_batch_gives_an_empty_forecast():
    model, x, phase = setting()
    assert model(x[:0], phase[:0]).shape == (0, 7, 19)


def test_wrong_inputs_are_named():
    model, x, phase = setting()
    with pytest.raises(CarnetError, match=r"\[3, 19, 12\].*\[batch, 12, 19\]"):
        model(x.mT, phase)
    for wrong in (phase[:2], phase.float(), 2.5):
        with pytest.raises(CarnetError, match="one integer for each of the 3"):
            model(x, wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"channels": 0},
        {"d_core": 12},
        {"d_ff": 5000},
        {"dropout": 1},
        {"variant": "x"},
        {"cycle": 2.5},
    ],
)
def test_wrong_sizes_are_named(wrong):
    with pytest.raises(CarnetError, match=next(iter(wrong))):
        CARNetConfig(**{"channels": 3} | wrong)


def test_checkpoints_of_another_kind_are_refused(tmp_path):
    path = tmp_path / "checkpoint.pth"
    state = {authors_key(name, "full"): t for name, t in CARNet(CONFIG).state_dict().items()}
    torch.save(state, path)
    with pytest.raises(CarnetError, match="variant"):
        load_authors_checkpoint(path, instance_norm=True, variant="no_cccr")
    for content in (path.read_bytes()[:500], b"date,x\n", pickle.dumps(print, 2)):
        path.write_bytes(content)
        with pytest.raises(CarnetError, match="not a PyTorch checkpoint"):
            load_authors_checkpoint(path, instance_norm=True)


def test_check_passes_without_triton():
    code = "import sys; sys.modules['triton'] = None; from carnet.cli import main; main(['check'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "PyTorch twin" in done.stdout
    assert "rows: ok" in done.stdout
