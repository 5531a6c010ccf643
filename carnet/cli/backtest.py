"""`carnet backtest`: how well the forecaster would have done on the end of a file."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from carnet.cli.options import File, Levels, Reading, ValSize, expanded, on_ranks
from carnet.errors import CarnetError
from carnet.forecasting.settings import Settings


@expanded
@on_ranks
def backtest(
    file: File,
    settings: Settings,
    reading: Reading,
    n_windows: Annotated[
        int | None, Option(help="Cutoffs to forecast from. Without it, the last 20% of rows.")
    ] = None,
    step_size: Annotated[
        int | None, Option(help="Rows between cutoffs. Without it, the horizon.")
    ] = None,
    level: Levels = None,
    out: Annotated[
        Path | None, Option(help="Write every forecast, with its truth and cutoff, to this file.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    val_size: ValSize = None,
) -> None:
    """Score forecasts of a file's last rows beside seasonal-naive.

    One model is fitted on the rows before the first cutoff. Errors are standardised.
    """
    from carnet.cli import report, steps
    from carnet.data.notes import listed
    from carnet.forecasting import backtesting
    from carnet.training import ranks

    levels = steps.check([file], level, out, None)
    panel = steps.read(file, reading, settings)
    past, origins = backtesting.split(settings, panel, n_windows, step_size)
    job = steps.prepare(settings, past, val_size, levels)
    result = backtesting.backtest(steps.train(job), panel, origins, levels)
    if ranks.rank():
        return
    report.notes(result.notes, told=job.panel.notes)
    if out:
        steps.write(result.frame(), out)
    cause = "constant in the fit, or with no value to compare in the tested rows"
    if math.isnan(result.scores.mse):
        raise CarnetError(
            f"Nothing can be scored: every target ({listed(result.unscored or panel.channels)}) is "
            f"{cause}. Test other rows with --n-windows, or remove empty rows from the end."
        )
    if result.unscored:
        report.say("Note", f"Left {listed(result.unscored)} out of the scores: {cause}.")

    first, last = panel.stamps(origins[[0, -1]] - 1)
    coverage = {f"{each:g}": share for each, share in result.coverage().items()}
    if as_json:
        summary = {"horizon": settings.horizon, "cycle": job.config.cycle}
        cutoffs = {"n_windows": len(origins), "first_cutoff": str(first), "last_cutoff": str(last)}
        print(json.dumps({**summary, **cutoffs, **asdict(result.scores), "coverage": coverage}))
    else:
        print(f"{len(origins):,} windows, with cutoffs from {first} to {last}")
        print(report.comparison(result.scores))
        for each, share in coverage.items():
            held = "met no value" if share is None else f"held {share:.1%} of the values"
            print(f"The {each}% interval {held}")
