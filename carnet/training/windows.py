"""A series on the device, and the windows of it that a job uses."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from carnet.kernels.window import Window
from carnet.training.parallel import Parallel


@dataclass(frozen=True)
class Windows:
    """Windows are named by their origin, the row of their first forecast step, and never built."""

    values: Tensor  # [N, C] float32, standardised, with no NaN
    truth: Tensor  # [N, C] float32; NaN cells count in neither loss nor score. May be `values`
    phase: Tensor  # [N] int64, each row's position in the cycle; models reduce it mod their W
    origins: Tensor  # [n] int64, each with a whole horizon after it
    horizon: int
    parallel: Parallel = field(default_factory=Parallel)  # if by channel, C counts this rank's
    lookback: int | None = None  # for a model that names none

    def at(self, origins: Tensor) -> "Windows":
        """Other windows of the same series, with the same look-back."""
        return replace(self, origins=origins, lookback=self.own_lookback())

    def own_lookback(self) -> int | None:
        """`lookback`, or else the rows before the first origin."""
        return self.lookback or (int(self.origins.min()) if len(self) else None)

    def __len__(self) -> int:
        return len(self.origins)

    def check(self, lookback: int) -> None:
        """Kernels do not check their reads, so every window must lie inside the series."""
        first, last = map(int, self.origins.aminmax())
        if first < lookback or last + self.horizon > len(self.truth):
            raise ValueError(
                f"Origins {first} to {last} leave no room for a look-back of {lookback} and a "
                f"horizon of {self.horizon} in {len(self.truth)} rows."
            )

    def inputs(self, starts: Tensor, lookback: int) -> Window:
        """The look-backs that begin at the rows `starts`."""
        return Window.of_series(self.values, starts, lookback)

    def targets(self, starts: Tensor, lookback: int) -> Window:
        """The horizons that follow them."""
        return Window.of_series(self.truth[lookback:], starts, self.horizon)
