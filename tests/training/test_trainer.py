import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch

from carnet import CARNet, CarnetError
from carnet.model.replay import Replayed
from carnet.training import trainer
from carnet.training.losses import LOSSES
from carnet.training.plan import Plan
from carnet.training.scoring import forecasts, score
from carnet.training.step import Step
from carnet.training.trainer import Run, finish, seeded, train

PLAN = Plan(epochs=4, batch_size=16, learning_rate=1e-2, precision="fp32")
both_backends = pytest.mark.parametrize("backend", ["fused", "reference"])


def build(config, backend="fused"):
    return seeded(lambda: CARNet(config, backend), 1)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_the_schedule_is_the_one_that_the_authors_run():
    rates = [Plan(learning_rate=1).rate(epoch) for epoch in range(1, 7)]
    assert rates == pytest.approx([0.04, 1, 1, 1, 0.8, 0.64])


@both_backends
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_repeats_and_leaves_the_global_generator_alone(
    config, splits, backend, precision
):
    before, plan = torch.get_rng_state(), replace(PLAN, precision=precision)
    first, again, other = (build(config, backend) for _ in range(3))
    assert train(first, *splits, plan)[-1].val_mse < 0.15
    train(again, *splits, plan)
    train(other, *splits, replace(plan, seed=1))
    assert_same_weights(first, again)
    assert not torch.equal(first.cycle, other.cycle)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("loss", LOSSES)
def test_fused_steps_are_those_of_stock_autograd_and_adam(config, splits, loss):
    # One channel leaves pooling no choice, so with no dropout nothing is random.
    config = replace(config, channels=1, embedding_dropout=0)
    values = splits[0].values[:, :1]
    truth = values.masked_fill(values > 1, torch.nan)
    windows = replace(splits[0], values=values, truth=truth, origins=splits[0].origins[12:44])
    ours, stock = (build(config, b).to(values.device) for b in ("fused", "reference"))
    step = Step(ours, windows, replace(PLAN, loss=loss, batch_size=8), 12)
    step.begin(torch.arange(32), 1e-3)
    optimizer, losses = torch.optim.Adam(stock.parameters(), 1e-3, (0.95, 0.999)), []
    observed = truth[12:49].isfinite().float().mean()
    for origins in windows.origins.split(8):
        step()
        x = torch.stack([values[o - 12 : o] for o in origins])
        error = (stock(x, origins) - torch.stack([truth[o : o + 6] for o in origins])).nan_to_num()
        spectrum = torch.fft.rfft(error, dim=1, norm="ortho").abs().mean()
        means = {"mse": error.square().mean(), "l1": error.abs().mean()}
        losses.append(means.get(loss, (means["l1"] + spectrum) / 2) / observed)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=2e-5)
    assert step.mean_loss() == pytest.approx(sum(losses).item() / 4, rel=1e-5)


@pytest.mark.parametrize("average", [False, True])
def test_early_stopping_keeps_the_best_epoch(config, splits, average):
    training, validation = splits
    contrary = replace(validation, truth=-validation.truth)
    model = build(config)
    history = train(model, training, contrary, replace(PLAN, epochs=9, patience=2, average=average))
    best = min(history, key=lambda epoch: epoch.val_mse)
    assert len(history) == best.epoch + 2 < 9
    assert score([model], contrary).mse == pytest.approx(best.val_mse, rel=1e-6)


@both_backends
def test_a_resumed_run_ends_as_an_unbroken_one(config, splits, backend, tmp_path, monkeypatch):
    plan, path = replace(PLAN, average=True), tmp_path / "run"
    unbroken, resumed = build(config, backend), build(config, backend)
    train(unbroken, *splits, plan)
    begin, begun = Run.begin, []

    def interrupted(run):
        begun.append(len(run.history))
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        begin(run)

    monkeypatch.setattr(trainer.Run, "begin", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(build(config, backend), *splits, plan, checkpoint=path)
    train(resumed, *splits, plan, checkpoint=path)
    assert begun == [0, 1, 2, 2, 3]
    assert_same_weights(resumed, unbroken)
    with pytest.raises(CarnetError, match="other data or settings"):
        train(build(config, backend), *splits, replace(plan, seed=5), checkpoint=path)


def test_runs_side_by_side_end_as_they_would_alone(config, splits):
    plans = [PLAN, replace(PLAN, loss="frequency", epochs=2, batch_size=8)]
    together = [build(config) for _ in plans]
    finish([Run(model, *splits, plan) for model, plan in zip(together, plans, strict=True)])
    for model, plan in zip(together, plans, strict=True):
        train(alone := build(config), *splits, plan)
        assert_same_weights(model, alone)


def test_a_loss_that_is_not_finite_stops_training(config, splits):
    splits[0].values[50] = math.inf
    with pytest.raises(CarnetError, match="not finite in epoch 1"):
        train(build(config), *splits, PLAN)


def test_scores_cover_every_observed_cell_of_the_mean_forecast(config, splits, monkeypatch):
    monkeypatch.setattr("carnet.training.scoring._CPU_ROWS", 21)
    values, origins = splits[1].values, splits[1].origins
    windows = replace(splits[1], truth=values.masked_fill(values > 1, torch.nan))
    truth = torch.stack([windows.truth[o : o + 6] for o in origins])
    members = [build(replace(config, lookback=n)).to(values.device).eval() for n in (12, 20)]
    for member in members:
        member.cycle.data.copy_(values[:8])
    for models in (members[:1], members):
        wanted = sum(
            m.reference(
                torch.stack([values[o - m.config.lookback : o] for o in origins]), origins, None
            )
            for m in models
        ) / len(models)
        found = torch.full_like(wanted, torch.nan)
        for positions, y in forecasts(models, windows):
            found[positions] = y
        torch.testing.assert_close(found, wanted)
        error = (wanted - truth).detach()
        means = float(error.square().nanmean()), float(error.abs().nanmean())
        assert score(models, windows) == pytest.approx(means, rel=1e-5)


def test_windows_outside_the_series_are_refused(config, splits):
    with pytest.raises(ValueError, match="leave no room"):
        score([build(config)], splits[1].at(splits[1].origins + 1))


class Plain(torch.nn.Linear):
    """A user's module: it has no config, and it reads a number on the host."""

    def forward(self, x, phase):
        self.last_mean = x.mean().item()
        return super().forward(x.mT).mT


def test_any_module_trains_and_reads_the_rows_before_the_first_origin(splits):
    training = replace(splits[0], origins=splits[0].origins[12:])
    validation, model = training.at(splits[1].origins), seeded(lambda: Plain(12, 6), 0)
    history = train(model, training, validation, replace(PLAN, epochs=8, learning_rate=5e-3))
    assert score([model], validation).mse == pytest.approx(min(e.val_mse for e in history))
    assert history[-1].val_mse < 0.15
    with pytest.raises(CarnetError, match="Pass lookback"):
        train(model, *splits, PLAN)


def test_only_what_is_known_to_leave_the_host_alone_is_captured(config, splits):
    def captured(model, loss="mse"):
        step = Step(model.to(splits[1].values.device), splits[1], replace(PLAN, loss=loss), 12)
        return isinstance(step._replay, Replayed)

    hooked, declared = CARNet(config), Plain(12, 6)
    hooked.register_forward_hook(lambda *_: None)
    declared.capturable = True
    assert all(map(captured, [build(config), build(config, "reference"), declared]))
    assert not any(map(captured, [Plain(12, 6), hooked]))
    assert not captured(build(config), torch.nn.functional.l1_loss)


def test_a_graph_is_freed_with_no_collection(config, splits):
    gc.disable()
    try:
        finished, dropped = (Run(build(config), *splits, PLAN) for _ in range(2))
        graphs = [weakref.ref(run.step._replay) for run in (finished, dropped)]
        finish([finished])
        del dropped
        assert [graph() for graph in graphs] == [None, None]
    finally:
        gc.enable()


@both_backends
def test_a_loss_function_trains_as_the_same_loss_by_name(config, splits, backend):
    gaps = splits[0].truth.masked_fill(splits[0].truth > 1, torch.nan)
    training, plan = replace(splits[0], truth=gaps), replace(PLAN, epochs=1)
    by_name, by_function = (
        train(build(config, backend), training, splits[1], replace(plan, loss=loss))[0]
        for loss in ("mse", torch.nn.functional.mse_loss)
    )
    assert by_function.train_loss == pytest.approx(by_name.train_loss, rel=1e-5)
    assert by_function.val_mse == pytest.approx(by_name.val_mse, rel=1e-5)
    with pytest.raises(CarnetError, match="must return one number"):
        train(build(config, backend), *splits, replace(plan, loss=lambda y, truth: y - truth))


def test_a_run_with_a_loss_function_resumes_in_another_process(config, splits, tmp_path):
    def plan():  # whose function has another address each time
        return replace(PLAN, epochs=1, loss=lambda y, truth: (y - truth).abs().mean())

    plans = plan(), plan()
    first, again = (train(build(config), *splits, p, checkpoint=tmp_path / "run") for p in plans)
    assert again == first
