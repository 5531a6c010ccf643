"""`carnet forecast`, `fit`, `predict` and `update`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from carnet.cli.options import (
    File,
    Future,
    Loading,
    Model,
    Reading,
    Results,
    Start,
    ValSize,
    expanded,
    on_ranks,
)
from carnet.cli.outputs import check_outputs, sole_writer
from carnet.errors import CarnetError
from carnet.forecasting.settings import Settings

StartFrom = Annotated[
    Path | None, Option(help="Go on from this model, whose settings fill those not given.")
]


@expanded
@on_ranks
def forecast(
    file: File,
    results: Results,
    settings: Settings,
    reading: Reading,
    future: Future = None,
    start_from: StartFrom = None,
    val_size: ValSize = None,
) -> None:
    """Fit on a file, and forecast what follows its last value.

    The forecast goes to stdout as CSV unless --out is given, and all else to stderr.
    """
    from carnet.cli import inputs
    from carnet.cli.delivery import Delivery
    from carnet.data import with_future

    delivery = Delivery(results, [file, future, start_from])
    forecaster, earlier, panel = inputs.for_fit(file, reading, settings, start_from)
    delivery.check(panel, forecaster.target_names(), forecaster.horizon, truth=False)
    known = future and inputs.read_table(future, reading, forecaster, panel)
    with_future(panel, forecaster.horizon, known, timezone=forecaster.timezone)  # refuse a gap now
    forecaster.fit(panel, val_size, start_from=earlier)
    delivery.forecast(forecaster.predict_arrays(None, delivery.drawn, known))


@expanded
@on_ranks
def fit(
    file: File,
    settings: Settings,
    reading: Reading,
    out: Annotated[Path, Option(help="The model file to write.")],
    resume: Annotated[
        bool, Option("--resume", help="Go on from the checkpoint of an interrupted run.")
    ] = False,
    start_from: StartFrom = None,
    val_size: ValSize = None,
) -> None:
    """Fit on a file, and save the model.

    Training is kept in the folder OUT.carnet-checkpoint until the model is saved.
    """
    from carnet.cli import inputs, report
    from carnet.training import checkpoint, ranks

    writes = ranks.rank() == 0
    with ExitStack() as stack:
        if writes:
            check_outputs([out], [file])
            stack.enter_context(sole_writer(out))
        forecaster, earlier, panel = inputs.for_fit(file, reading, settings, start_from)
        folder = out.with_name(f"{out.name}.carnet-checkpoint")
        if writes and folder.exists() and not resume:
            report.say("Note", "Starting afresh, since --resume was not given.")
            checkpoint.clear(folder)
        if resume and not folder.exists():
            report.say("Note", "There is no checkpoint to resume, so training starts afresh.")
        report.say("Checkpoint", f"{folder}; if the run stops, repeat it with --resume")
        forecaster.fit(panel, val_size, checkpoint=folder, start_from=earlier)
        if writes:
            forecaster.save(out)
            checkpoint.clear(folder)
            report.say("Wrote", out)


@expanded
@on_ranks
def predict(
    model: Model,
    results: Results,
    reading: Reading,
    loading: Loading,
    file: Annotated[
        Path | None, Argument(help="The series to forecast. Without it, the model's own rows.")
    ] = None,
    future: Future = None,
    start: Start = None,
    recalibrate: Annotated[
        bool, Option("--recalibrate", help="Renew the bands from the latest errors on the file.")
    ] = False,
) -> None:
    """Forecast with a saved model.

    The forecast goes to stdout as CSV unless --out is given, and all else to stderr.
    """
    from carnet.cli import inputs
    from carnet.cli.delivery import Delivery

    if recalibrate and not file:
        raise CarnetError("--recalibrate needs a file of newer rows after the model.")
    delivery = Delivery(results, [model, file, future])
    forecaster = inputs.load(model, loading)
    recent, panel = forecaster.state_.recent, None
    if file:
        table = inputs.read_table(file, reading, forecaster, recent)
        panel = inputs.to_panel(table, forecaster, recent)
    targets = forecaster.target_names()
    delivery.check(recent if panel is None else panel, targets, forecaster.horizon, truth=False)
    known = future and inputs.read_table(future, reading, forecaster, recent)
    if recalibrate:
        forecaster.recalibrate(panel, start)
    delivery.forecast(forecaster.predict_arrays(panel, delivery.drawn, known, start))


@expanded
@on_ranks
def update(
    model: Model, file: File, reading: Reading, loading: Loading, start: Start = None
) -> None:
    """Add a file's new or corrected rows to a saved model, and renew its bands.

    The model is replaced whole or not at all. Its weights stay as they are.
    """
    from carnet.cli import inputs, report
    from carnet.training import ranks

    writes = ranks.rank() == 0
    with ExitStack() as stack:
        if writes:
            model.stat()
            check_outputs([model], [file])
            stack.enter_context(sole_writer(model))
        forecaster = inputs.load(model, loading)
        before = forecaster.state_
        forecaster.update(inputs.read_table(file, reading, forecaster, before.recent), start)
        if writes and forecaster.state_ is not before:
            forecaster.save(model)
            recent = forecaster.state_.recent
            last = recent.stamps(recent.ends.max(keepdims=True) - 1)[0]
            report.say("Wrote", f"{model}, with {len(recent.channels):,} series up to {last}")
