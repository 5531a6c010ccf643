"""How much of the `auto` recipe a CPU can afford. It follows the job's size and never the clock."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from carnet.model.config import CARNetConfig
from carnet.training.plan import Plan
from carnet.training.windows import Windows

BUDGET = 4e12  # floating-point operations: under a minute on two ordinary cores
OVERHEAD = 1.5e8  # the interpreter's cost for each layer of a step, in the same unit
ENOUGH = 800  # steps that make a candidate worth training
LEAST = 400  # steps that a lone candidate gets, whatever they cost
EPOCHS = 10  # over which a capped run spreads its steps


class Effort(NamedTuple):
    candidates: int
    plan: Plan
    validation: Windows


def _row_cost(config: CARNetConfig) -> int:
    """The operations of the forward pass for one channel of one window."""
    d, k = config.d_model, config.d_core
    layer = d * (2 * config.lookback + 5 * d + 2 * config.d_ff) + k * k
    return 2 * (d * (config.lookback + config.horizon) + config.layers * layer)


def afford(
    config: CARNetConfig, training: Windows, validation: Windows, plan: Plan, wanted: int
) -> Effort:
    """Up to `wanted` candidates, with the plan and validation windows that fit the budget."""
    steps, size = plan.batches(len(training))
    step_cost = 3 * size * config.channels * _row_cost(config) + OVERHEAD * (config.layers + 1)
    total = int(BUDGET / step_cost)
    candidates = max(1, min(wanted, total // min(ENOUGH, steps * plan.epochs)))
    each = max(LEAST, total // (candidates if candidates >= 3 else 1))
    if steps * plan.epochs <= each:
        return Effort(candidates, plan, validation)
    epochs = min(plan.epochs, max(EPOCHS, each // steps))
    steps = min(steps, each // epochs)
    plan = replace(plan, epochs=epochs, steps_per_epoch=steps)
    # Validation costs about a sixth of an epoch. A stride prime to the cycle sees every phase.
    stride = len(validation) // max(32, steps * size // 2)
    while stride > 1 and gcd(stride, config.cycle) > 1:
        stride += 1
    return Effort(candidates, plan, validation.at(validation.origins[:: max(1, stride)]))
