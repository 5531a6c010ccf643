"""Options that several commands share, each defined once."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from carnet.forecasting.settings import Settings, setting

File = Annotated[Path, Argument(help="CSV or TSV (also gzipped), Parquet, xlsx, npy or npz.")]
Model = Annotated[Path, Argument(help="A file that `carnet fit` wrote.")]
Future = Annotated[
    Path | None,
    Option(help="A file with the known columns over the horizon, unless the data's last rows do."),
]
Start = Annotated[
    int | None, Option(help="The position of the first row, for data with no timestamps.")
]
ValSize = Annotated[
    float | None,
    Option(help="Rows, or a share, held out to validate and calibrate on. Without it, about 15%."),
]


def shared(name: str) -> Any:
    """A field with the help and the default of the setting `name`."""
    original = next(each for each in fields(Settings) if each.name == name)
    return setting(original.metadata["help"], original.default)


@dataclass
class Reading:
    """Overrides of the file reader's guesses."""

    separator: str | None = setting("The character between cells, or 'tab'.")
    decimal: str | None = setting("The decimal mark: '.' or ','.")
    dayfirst: bool | None = setting("Whether 01/02/2024 is in February.")
    header: int | None = setting("The number of the line that names the columns, or 0 for none.")
    sheet: str | None = setting("A workbook's sheet or an npz file's array, by name or number.")
    encoding: str | None = setting("The encoding of a text file.")
    missing: Sequence[str] | None = setting("A word or number that means missing. May be repeated.")


@dataclass
class Results:
    """What a command is to deliver, and where."""

    out: Path | None = setting("Write the forecasts to this CSV, TSV, Parquet or xlsx file.")
    level: list[float] | None = setting("Add a band of this percentage. May be repeated.")
    quantiles: Sequence[str] | None = setting("Add these quantiles, such as 0.1,0.5,0.9.")
    plot: Path | None = setting("Draw the forecasts to this PNG, SVG or PDF file.")
    series: Sequence[str] | None = setting("The series to draw. Without it, the largest.")


@dataclass
class Loading:
    """How a saved model is to run, and how a file differs from the one that it was fitted on."""

    id_column: Any = shared("id_column")
    time_column: Any = shared("time_column")
    value_column: Any = shared("value_column")
    absent: Literal["zero", "missing"] | None = shared("absent")
    timezone: str | None = setting("The zone of naive stamps, if the model's or these are zoned.")
    device: str = shared("device")
    backend: Literal["auto", "reference", "fused"] = shared("backend")
    parallel: Literal["auto", "batch", "channel", "off"] = setting(
        "Under torchrun, channel splits the model among the ranks.", "auto"
    )


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` an option for each field of its parameters that are dataclasses."""
    own = inspect.signature(command).parameters
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in own.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += map(_option, fields(parameter.annotation))
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    if "start_from" in own:  # the model to start from has a horizon
        parameters = [p.replace(default=None) if p.name == "horizon" else p for p in parameters]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    # --help lists what is required first, then the command's own options, then the shared ones.
    parameters.sort(key=lambda each: (each.default is not each.empty, each.name not in own))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def on_ranks(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, run `command` on all ranks as one job, which ends if any of them fails."""

    @wraps(command)
    def run(**values: Any) -> None:
        from carnet.training import ranks

        wanted = (values.get("loading") or values["settings"]).parallel != "off"
        if wanted:
            ranks.join()
        with ranks.together(wanted):
            command(**values)

    return run


def _option(field: Field[Any]) -> inspect.Parameter:
    repeats = field.type is Any or any(
        get_origin(kind) is Sequence for kind in get_args(field.type)
    )
    kind: Any = list[str] | None if repeats else field.type
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.default is MISSING else field.default,
        annotation=Annotated[kind, Option(help=field.metadata["help"])],
    )


def names(given: Sequence[str], exists: Callable[[str], bool]) -> list[str]:
    """`a,b` means two names, unless something has that very name."""
    return [
        part
        for name in given
        for part in ([name] if "," not in name or exists(name) else name.split(","))
    ]
