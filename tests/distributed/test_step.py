"""Steps and scores on 2 and 3 ranks, against the same on one process."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from bench.launch import launch
from carnet import CARNet, CARNetConfig, CarnetError
from carnet.kernels import pool
from carnet.model.parity import random_model
from carnet.training import ranks, recipes, scoring
from carnet.training.parallel import Parallel
from carnet.training.plan import Plan
from carnet.training.step import Step
from carnet.training.windows import Windows

CPU = torch.device("cpu")
CONFIG = CARNetConfig(7, 12, 6, 8, 16, 8, 16, 2, layers=2, dropout=0.2)
PLAN = Plan(batch_size=5, precision="fp32")
CASES = {
    "dense": (CONFIG, PLAN),
    # The backward pass is sparse from 8 channels, which only some of 3 ranks have.
    "sparse": (replace(CONFIG, channels=23, d_core=4), replace(PLAN, loss="l1")),
    "spectral": (replace(CONFIG, instance_norm=False), replace(PLAN, loss="frequency")),
    "idle ranks": (replace(CONFIG, channels=3), replace(PLAN, batch_size=1)),
}


def windows_of(channels, mode):
    parallel = Parallel(mode, channels, CPU)
    values = torch.randn(60, channels, generator=torch.Generator().manual_seed(0))
    values[30:] += torch.arange(channels) / channels
    truth = values.masked_fill(values > 1, torch.nan)
    truth[:, :3] = truth[:, :3] if channels == 3 else torch.nan  # a rank with nothing to score
    values, truth = (t[:, parallel.columns].contiguous() for t in (values, truth))
    return Windows(values, truth, torch.arange(60), torch.arange(12, 53, 4), 6, parallel)


def observe(config, plan, mode):
    windows = windows_of(config.channels, mode)
    parallel, found, draws, sample = windows.parallel, {}, [], pool.sample
    model = Parallel("channel" if parallel.by_channel else "off", config.channels, CPU).shard(
        random_model(config)
    )

    with patch.object(scoring, "_CPU_ROWS", 35):
        found["scores"] = [scoring.score([model] * n, windows) for n in (1, 2)]
        found["score of one window"] = scoring.score([model], windows.at(windows.origins[:1]))
        forecast = torch.zeros(len(windows), 6, config.channels)
        for positions, y in scoring.forecasts([model], windows):
            forecast[positions, :, parallel.columns] += y
    found["forecast"] = parallel.total(forecast)
    found["drift"] = recipes.drift(windows, windows)

    def recorded(theta, noise):
        core, score, picks = sample(theta, noise)
        draws.append((score, picks + noise.first_channel))
        return core, score, picks

    step = Step(model, windows, plan, config.lookback)
    step.begin(torch.arange(len(windows)), 1e-4)
    with patch.object(pool, "sample", recorded):
        step()
        step()
    gradients = step.flat.views(step.flat.gradient)
    found["gradients"] = gradients | {"cycle": parallel.whole(gradients["cycle"])}
    found["loss"] = step.mean_loss()

    found["draws"] = []
    for parts in zip(*filter(None, parallel.collect(draws)), strict=True):
        scores, picks = zip(*parts, strict=True)
        if parallel.by_channel:
            picks = torch.stack(picks).gather(0, torch.stack(scores).argmax(0, keepdim=True))
        found["draws"].append(torch.cat(list(picks)))
    return found, parallel.unshard(model).state_dict()


def observe_all(mode):
    with ranks.together():
        return {name: observe(*case, mode) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def alone():
    return observe_all("off")


@pytest.mark.parametrize("mode", ["batch", "channel"])
@pytest.mark.parametrize("count", [2, 3])
def test_draws_loss_gradients_and_forecasts_are_those_of_one_process(alone, count, mode):
    first, *others = launch(count, observe_all, mode)
    for name, (wanted, _) in alone.items():
        assert len(wanted["draws"]) == 4
        torch.testing.assert_close({name: first[name][0]}, {name: wanted}, rtol=1e-5, atol=2e-6)
    for other in others:  # to the bit, or their decisions could part
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def tied_pooling():
    with ranks.together():
        core = torch.full((1, 2), float(ranks.rank()), dtype=torch.bfloat16)
        score = torch.tensor([[0.0, min(ranks.rank(), 1)]])
        return Parallel("channel", 3).exchange.pool(core, score, True)


def test_a_tied_draw_goes_to_the_lowest_rank():
    cores, shares = zip(*launch(3, tied_pooling), strict=True)
    assert [(core.tolist(), core.dtype) for core in cores] == [([[0, 1]], torch.bfloat16)] * 3
    assert torch.cat(shares).tolist() == [[1, 0], [0, 1], [0, 0]]


def unfused():
    model, windows = CARNet(CONFIG, "reference"), windows_of(7, "channel")
    with ranks.together():
        with pytest.raises(CarnetError, match="Only a fused"):
            Step(model, windows, PLAN, 12)
        with pytest.raises(CarnetError, match="Only a fused"):
            scoring.score([model], windows)
    return "refused"


def test_a_model_that_cannot_exchange_is_refused():
    assert launch(2, unfused) == ["refused"] * 2
