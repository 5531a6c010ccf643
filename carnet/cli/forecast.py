"""`carnet forecast`, `fit` and `predict`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from carnet.cli.options import File, Levels, Out, Plot, Reading, ValSize, expanded, on_ranks
from carnet.cli.outputs import check_outputs
from carnet.forecasting.settings import Settings


@expanded
@on_ranks
def forecast(
    file: File,
    settings: Settings,
    reading: Reading,
    out: Out = None,
    level: Levels = None,
    plot: Plot = None,
    val_size: ValSize = None,
) -> None:
    """Fit on a file, and forecast what follows its last row.

    The forecast goes to stdout as CSV unless --out is given, and all else to stderr.
    """
    from carnet.cli import steps

    levels = steps.check([file], level, out, plot)
    panel = steps.read(file, reading, settings)
    state = steps.train(steps.prepare(settings, panel, val_size, levels))
    steps.deliver(state, levels, out, plot)


@expanded
@on_ranks
def fit(
    file: File,
    settings: Settings,
    reading: Reading,
    out: Annotated[Path, Option(help="The model file to write.")],
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last epoch of an interrupted run.")
    ] = False,
    val_size: ValSize = None,
) -> None:
    """Fit on a file, and save the model.

    Each epoch is kept in the folder OUT.carnet-checkpoint until the model is saved.
    """
    from carnet.cli import report, steps
    from carnet.forecasting import modelfile
    from carnet.training import ranks
    from carnet.training.checkpoint import clear as clear_checkpoint

    writes = ranks.rank() == 0
    if writes:
        check_outputs([out], [file])
    job = steps.prepare(settings, steps.read(file, reading, settings), val_size)
    checkpoint = out.with_name(f"{out.name}.carnet-checkpoint")
    if writes and checkpoint.exists() and not resume:
        report.say("Note", "Starting afresh, since --resume was not given.")
        clear_checkpoint(checkpoint)
    if resume and not checkpoint.exists():
        report.say("Note", "There is no checkpoint to resume, so training starts at epoch 1.")
    report.say("Checkpoint", f"{checkpoint}; if the run stops, repeat it with --resume")
    state = steps.train(job, checkpoint)
    if writes:
        modelfile.save(out, settings, state)
        clear_checkpoint(checkpoint)
        report.say("Wrote", out)


@expanded
@on_ranks
def predict(
    model: Annotated[Path, Argument(help="A file that `carnet fit` wrote.")],
    file: File,
    reading: Reading,
    out: Out = None,
    level: Levels = None,
    plot: Plot = None,
    start: Annotated[
        int | None, Option(help="The position of the first row, for data with no timestamps.")
    ] = None,
    recalibrate: Annotated[
        bool, Option("--recalibrate", help="Set the intervals from the latest errors on the file.")
    ] = False,
    timezone: Annotated[
        str | None, Option(help="The zone of naive stamps, if only the model's or these are naive.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    backend: Annotated[
        Literal["auto", "reference", "fused"], Option(help="The model's implementation.")
    ] = "auto",
    parallel: Annotated[
        Literal["auto", "batch", "channel", "off"],
        Option(help="Under torchrun, channel splits the model among the ranks."),
    ] = "auto",
) -> None:
    """Forecast what follows a file's last row with a saved model."""
    from carnet.cli import steps
    from carnet.forecasting import modelfile, predicting
    from carnet.training import ranks

    levels = steps.check([model, file], level, out, plot)
    settings, state = ranks.from_first(lambda: modelfile.load(model, backend))
    settings.device, settings.parallel = device, parallel
    state = modelfile.install(settings, state)
    settings.timezone = timezone or settings.timezone
    panel = steps.read(file, reading, settings, like=state)
    if recalibrate:
        state = predicting.recalibrate(state, panel, None, start)
    steps.deliver(state, levels, out, plot, panel, start)
