"""What a user may set, defined once for `Forecaster`, the command line and the model file.

This module imports neither torch nor pandas, because `--help` reads it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from carnet.errors import CarnetError

if TYPE_CHECKING:
    from carnet.data import Columns

# The settings that hold one of the data's own names, or several.
NAMING = ("known", "past", "targets", "id_column", "time_column", "value_column")


def setting(text: str, default: Any = None) -> Any:
    """A dataclass field that the command line turns into an option with `text` as its help."""
    return field(default=default, metadata={"help": text})


@dataclass(eq=False)
class Settings:
    """A setting left at None is chosen from the data."""

    horizon: int = field(metadata={"help": "Steps to forecast."})
    _: KW_ONLY
    known: Sequence[Any] | None = setting(
        "Columns whose future is known, such as weather forecasts, prices and promotions."
    )
    past: Sequence[Any] | None = setting("Columns that inform the look-back and are not forecast.")
    holidays: str | None = setting("The country or subdivision of the holidays: DE, or US-CA.")
    id_column: Any = setting("The column that tells series apart. May be repeated.")
    time_column: Any = setting(
        "The time's column, by name or number, or 'none'. Repeat it for a date and a time."
    )
    value_column: Any = setting("The column to forecast. May be repeated.")
    absent: Literal["zero", "missing"] | None = setting("What a row that is left out means.")
    lookback: int | None = setting("Steps of history that a forecast reads.")
    cycle: int | None = setting("Steps in the repeating pattern, or 1 for none.")
    targets: Sequence[Any] | None = setting("The channels to forecast. The others only inform.")
    timezone: str | None = setting("The zone of the timestamps, such as Europe/Berlin.")
    recipe: Literal["auto", "paper"] = setting(
        "auto trains two small networks, one with a CARNet, to weigh many simple forecasts. "
        "paper trains the authors' single CARNet.",
        "auto",
    )
    full_effort: bool = setting(
        "Four times the steps in an epoch. No effect under the paper recipe.", False
    )
    epochs: int = setting("The most epochs.", 30)
    patience: int = setting("Epochs without a better validation error before stopping.", 3)
    batch_size: int | None = setting(
        "Samples in a training step. Each has a window of every series, or under the auto recipe "
        "of 16 series if there are more than 32."
    )
    learning_rate: float | None = setting("Adam's peak learning rate.")
    seed: int = setting("Seed of the weights, shuffles and draws.", 2024)
    device: str = setting("auto, cpu, cuda, cuda:N or mps.", "auto")
    parallel: Literal["auto", "batch", "channel", "off"] = setting(
        "What torchrun's ranks split between them. With off, each works alone.", "auto"
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "Of training. Forecasts are always made in fp32.", "auto"
    )
    backend: Literal["auto", "reference", "fused"] = setting("The model's implementation.", "auto")
    d_model: int | None = setting("Width of a channel's embedding.")
    d_core: int | None = setting("Width of the core that the channels share.")
    d_ff: int | None = setting("Width of the feed-forward block.")
    heads: int | None = setting("Groups in the core's aggregation.")
    layers: int = setting("Number of layers.", 1)
    instance_norm: bool | None = setting("Normalise each window by its own mean and deviation.")
    embedding_dropout: float = setting("Dropout after the embedding.", 0.1)
    dropout: float = setting("Dropout within each layer.", 0.0)

    def as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Settings)}

    def columns(self) -> "Columns":
        """What the data's columns are for."""
        from carnet.data import Columns

        return Columns.of(**{name: getattr(self, name) for name in (*NAMING, "holidays", "absent")})

    def inherit(self, earlier: "Settings") -> None:
        """Take `earlier`'s value of each setting left at None. The columns' roles cannot change."""
        merged = Settings(
            **earlier.as_dict() | {k: v for k, v in self.as_dict().items() if v is not None}
        )
        merged.check()
        ours, theirs = (
            {"known": {*each.known}, "past": {*each.past}, "holidays": each.holidays}
            for each in (merged.columns(), earlier.columns())
        )
        for name in ours:
            if ours[name] != theirs[name]:
                raise CarnetError(
                    f"The model to start from has {name}={getattr(earlier, name)!r}, and a fit "
                    "that goes on from it keeps its inputs. Leave that out, or fit afresh."
                )
        vars(self).update(merged.as_dict(), known=earlier.known, past=earlier.past)

    def target_names(self) -> list[str] | None:
        """`targets` as distinct channel names. It may be one label or several, of any type."""
        if self.targets is None:
            return None
        single = isinstance(self.targets, str) or not isinstance(self.targets, Iterable)
        return [str(self.targets)] if single else list(dict.fromkeys(map(str, self.targets)))

    def check(self) -> None:
        """Refuse settings that no data could make right. `CARNetConfig` checks the rest."""
        for each in fields(Settings):
            name, value = each.name, getattr(self, each.name)
            if value is None and each.default is None:
                continue
            if each.type in (int, int | None):
                check_count(name, value, least=0 if name == "seed" else 1)
            for kind in (each.type, *get_args(each.type)):
                if get_origin(kind) is Literal and value not in get_args(kind):
                    choices = ", ".join(get_args(kind))
                    raise CarnetError(f"{name} must be one of {choices}, not {value!r}.")
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise CarnetError(f"learning_rate must be a number above 0, not {rate!r}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) < 2**63
    ):
        raise CarnetError(f"{name} must be a whole number of at least {least}, not {value!r}.")
