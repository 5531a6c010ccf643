"""Turn a command's files and options into a `Forecaster` and its data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from typer import BadParameter

from carnet import data
from carnet.cli import report
from carnet.cli.options import Loading, Reading, names
from carnet.data import Panel, Table
from carnet.forecasting import modelfile
from carnet.forecasting.forecaster import Forecaster
from carnet.forecasting.settings import NAMING, Settings
from carnet.training import ranks


def create(settings: Settings) -> Forecaster:
    forecaster = Forecaster(**settings.as_dict())
    forecaster.reporter = report.Printer()
    return forecaster


def load(model: Path, loading: Loading) -> Forecaster:
    """Only the first rank needs to have the file."""
    settings, state = ranks.from_first(lambda: modelfile.load(model, loading.backend))
    given = {name: value for name, value in vars(loading).items() if value}
    columns = Settings(1, **given).columns().over(state.recent.columns)
    state = replace(state, recent=replace(state.recent, columns=columns))
    return create(replace(settings, **given)).adopt(state)


def for_fit(
    file: Path, reading: Reading, settings: Settings, start_from: Path | None
) -> tuple[Forecaster, Forecaster | None, Panel]:
    """A new forecaster, the one that it is to start from, and the data."""
    forecaster, earlier, like = create(settings), None, None
    if start_from:
        earlier = load(
            start_from,
            Loading(device=settings.device, backend=settings.backend, parallel=settings.parallel),
        )
        like = earlier.state_.recent
    elif settings.horizon is None:
        raise BadParameter("Give the number of steps to forecast.", param_hint="'--horizon'")
    else:
        forecaster.check()
    table = read_table(file, reading, forecaster, like)
    _split_names(forecaster, table)
    if earlier:
        forecaster.inherit(earlier)
    return forecaster, earlier, to_panel(table, forecaster, like)


def read_table(file: Path, reading: Reading, settings: Settings, like: Panel | None) -> Table:
    """The cells of `file`, read as those of the fitted panel `like` were if there is one."""
    columns = settings.columns().over(like.columns) if like else settings.columns()
    ids, taken = (
        [*each, *names(each, lambda name: False)]  # "a,b" may yet turn out to be two names
        for each in (columns.id, (*columns.value, *columns.known, *columns.past))
    )
    options: dict[str, Any] = vars(reading) | {"time_column": columns.time, "id_column": ids}
    if like is not None:
        taken += like.channels
        options["missing"] = [*like.missing, *(reading.missing or ())]
    return data.read_table(file, channels=taken, **options)


def to_panel(table: Any, forecaster: Forecaster, like: Panel | None) -> Panel:
    """The series of `table`, with a report of what they are."""
    panel = forecaster.read(table, like)
    report.data(panel)
    forecaster.reporter.notes(panel.notes)
    return panel


def _split_names(settings: Settings, table: Table) -> None:
    def exists(name: str) -> bool:
        text = table.frame.select_dtypes(exclude=["number", "datetime", "datetimetz", "bool"])
        return name in table.frame.columns or any(name in set(cells) for _, cells in text.items())

    for setting in NAMING:
        if given := getattr(settings, setting):
            setattr(settings, setting, names(given, exists))
