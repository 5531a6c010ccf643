"""How one model is trained."""

import math
from copy import copy
from dataclasses import dataclass
from numbers import Integral

from carnet.errors import CarnetError
from carnet.training.losses import LOSSES, LossFunction


@dataclass(frozen=True)
class Plan:
    """The settings of a training run. The defaults are the authors' recipe."""

    epochs: int = 30
    patience: int = 3  # epochs without a better validation MSE before stopping
    batch_size: int = 32
    learning_rate: float = 1e-4
    loss: str | LossFunction = "mse"
    average: bool = False  # validate and keep a running mean of the weights over about an epoch
    seed: int = 2024
    precision: str = "auto"
    steps_per_epoch: int | None = None  # each epoch takes at most so many batches of its shuffle

    def __post_init__(self) -> None:
        for name, least in {"epochs": 1, "patience": 1, "batch_size": 1, "seed": 0}.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) < 2**32:
                raise CarnetError(
                    f"{name} must be a whole number from {least} to 2^32 - 1, not {value!r}."
                )
            object.__setattr__(self, name, int(value))
        if not 0 < self.learning_rate < math.inf:
            raise CarnetError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        if not callable(self.loss) and self.loss not in tuple(LOSSES):
            raise CarnetError(
                f"loss must be one of {', '.join(LOSSES)} or a function, not {self.loss!r}."
            )

    def described(self) -> "Plan":
        """The plan as it reads in every process: a loss function's name in place of its address."""
        if not callable(self.loss):
            return self
        named = copy(self)
        object.__setattr__(named, "loss", getattr(self.loss, "__qualname__", type(self.loss)))
        return named

    def rate(self, epoch: int) -> float:
        """The learning rate of `epoch`, from 1.

        The paper says One-Cycle, but the authors' scheduler is never stepped. This is what runs.
        """
        return self.learning_rate * (1 / 25 if epoch == 1 else 0.8 ** max(0, epoch - 4))

    def batches(self, windows: int) -> tuple[int, int]:
        """The steps of an epoch over `windows`, and their batch size. A partial one is dropped."""
        size = min(self.batch_size, windows)
        return min(windows // size, self.steps_per_epoch or windows), size
