"""Options that several commands share, each defined once."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option

from carnet.forecasting.settings import Settings, setting

File = Annotated[Path, Argument(help="CSV or TSV (also gzipped), Parquet, xlsx, npy or npz.")]
Out = Annotated[
    Path | None,
    Option(help="Write the result to this CSV, TSV, Parquet or xlsx file, not to stdout."),
]
Levels = Annotated[
    list[float] | None, Option(help="Add an interval of this percentage. May be repeated.")
]
Plot = Annotated[
    Path | None, Option(help="Draw history, forecast, band and cycle to this PNG, SVG or PDF.")
]
ValSize = Annotated[
    float | None,
    Option(help="Rows, or a share, held out to validate and calibrate on. Without it, about 15%."),
]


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


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` an option for each field of its `Settings` and `Reading` parameters."""
    own = inspect.signature(command).parameters
    parameters: list[inspect.Parameter] = []
    groups = {}
    for parameter in own.values():
        if parameter.annotation in (Settings, Reading):
            groups[parameter.name] = parameter.annotation
            parameters += map(_option, fields(parameter.annotation))
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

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

        wanted = (values.get("parallel") or values["settings"].parallel) != "off"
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
