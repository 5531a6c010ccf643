"""Training through the real kernels in bf16, beside the same training through the twins.

The test is short. This trains the paper's ETTh1 model on the real file, on a card or without one:

    python -m tests.parity.training --steps 50

The interpreter pays for each tile, so it is several times quicker with `--large-tiles`.
"""

import argparse

import pytest
import torch

from .. import conftest  # noqa: F401 (it chooses the interpreter before a kernel is defined)

# isort: split
from carnet import CARNet, CARNetConfig
from carnet.kernels import dispatch, pool, tiles
from carnet.kernels.checking import selfcheck
from carnet.paper.protocol import load_benchmark_or_file
from carnet.paper.settings import authors_settings
from carnet.training.plan import Plan
from carnet.training.scoring import score
from carnet.training.step import Step
from carnet.training.trainer import seeded
from carnet.training.windows import Windows

from .audit import DEVICE, as_on_a_card, require_extension

__all__ = ["test_training_losses_follow_the_twins"]


def train(config, windows, plan, steps, kernels):
    """Yield the model, and then each step's loss. The kernels fail rather than fall back."""
    model, order = seeded(
        lambda: (CARNet(config, "fused"), torch.randperm(len(windows))), plan.seed
    )
    yield model.to(DEVICE)
    step = None
    for index in range(steps):
        with as_on_a_card() as patch, selfcheck.strict(), dispatch.forced(kernels=kernels):
            if not kernels:
                patch.setattr(pool, "_on_extension", lambda theta: False)
            step = step or Step(model, windows, plan, config.lookback)
            step.begin(order.roll(-index * plan.batch_size), plan.learning_rate)
            step()
        yield step.mean_loss() * step.count


@pytest.mark.parametrize(("channels", "d_core"), [(7, 32), (21, 8)], ids=["ETTh1", "Weather"])
def test_training_losses_follow_the_twins(channels, d_core):
    require_extension()
    generator, hours = torch.Generator().manual_seed(0), torch.arange(600)
    offsets, noise = torch.randn(channels, generator=generator), torch.empty(600, channels)
    values = (hours[:, None] * torch.pi / 12 + offsets).sin() + noise.normal_(
        0, 0.3, generator=generator
    )
    parts = values, values.masked_fill(noise > 0.7, torch.nan), hours, hours[96:-96]
    windows = Windows(*(t.to(DEVICE) for t in parts), 96)
    config = CARNetConfig(channels, 96, 96, 24, 32, d_core, 64, 2)
    plan = Plan(batch_size=64 // channels, learning_rate=1e-2, precision="bf16")
    (_, *ours), (_, *twins) = (
        train(config, windows, plan, 8, kernels) for kernels in (True, False)
    )
    assert twins[-1] < 0.6 * twins[0]
    assert ours == pytest.approx(twins, rel=2 * torch.finfo(torch.bfloat16).eps)


def main():
    parser = argparse.ArgumentParser(
        description="Train on ETTh1 through kernels and through twins."
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--large-tiles", action="store_true", help="those for the most rows")
    options, settings = parser.parse_args(), authors_settings("ETTh1", 96)
    if options.large_tiles:
        tiles.CLASSES = (0, 0, 0, 0, tiles.CLASSES[-1])
    require_extension()
    training, validation, _ = load_benchmark_or_file("ETTh1").splits(96, 96, DEVICE)
    runs = []
    for precision, kernels in [("bf16", True), ("bf16", False), ("fp32", False)]:
        plan = Plan(
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            precision=precision,
        )
        runs.append(train(settings.config(), training, plan, options.steps, kernels))
    models, worst = [next(run) for run in runs], 0.0
    print("step,kernels bf16,twins bf16,twins fp32")
    for index, losses in enumerate(zip(*runs, strict=True), 1):
        print(index, *(f"{loss:.6f}" for loss in losses), sep=",", flush=True)
        worst = max(worst, abs(losses[0] / losses[1] - 1))
    print("validation", *(f"{score([model], validation).mse:.6f}" for model in models), sep=",")
    print(f"The kernels' loss is at most {worst:.3%} from the twins'.")
    raise SystemExit(not worst < torch.finfo(torch.bfloat16).eps)


if __name__ == "__main__":
    main()
