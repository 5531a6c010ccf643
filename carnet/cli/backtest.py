"""`carnet backtest`: how well the forecaster would have done on the end of a file."""

from typing import Annotated

from typer import Option

from carnet.cli.options import File, Reading, Results, ValSize, expanded, on_ranks
from carnet.forecasting.settings import Settings


@expanded
@on_ranks
def backtest(
    file: File,
    results: Results,
    settings: Settings,
    reading: Reading,
    n_windows: Annotated[
        int | None, Option(help="Cutoffs to forecast from. Without it, the last 20% of rows.")
    ] = None,
    step_size: Annotated[
        int | None, Option(help="Rows between cutoffs. Without it, the horizon.")
    ] = None,
    refit: Annotated[int | None, Option(help="Go on training every this many windows.")] = None,
    by_step: Annotated[
        bool, Option("--by-step", help="Print a row for each step ahead, not for each series.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print all scores as one JSON object.")] = False,
    val_size: ValSize = None,
) -> None:
    """Score forecasts of a file's last rows beside a baseline's, in the data's own units.

    A model is fitted on the rows before the first cutoff. --out keeps every forecast.
    """
    from carnet.cli import inputs, scores
    from carnet.cli.delivery import Delivery
    from carnet.data import backtest_frame
    from carnet.forecasting.backtesting import choose_origins
    from carnet.training import ranks

    delivery = Delivery(results, [file])
    forecaster, _, panel = inputs.for_fit(file, reading, settings, None)
    windows = len(choose_origins(panel, settings.horizon, n_windows, step_size))
    delivery.check(panel, forecaster.target_names(), windows * settings.horizon, truth=True)
    result = forecaster.backtest(
        panel,
        n_windows,
        step_size,
        level=delivery.asked.levels,
        quantiles=delivery.asked.quantiles,
        val_size=val_size,
        refit=refit,
    )
    if ranks.rank():
        return
    run = result.windows
    if delivery.out:
        delivery.write(
            lambda panel, mean, **spread: backtest_frame(panel, run.origins, mean, **spread),
            run.panel,
            run.mean,
            run.quantiles,
        )
    forecaster.reporter.notes(scores.check(result))
    if delivery.plot:
        delivery.draw(result.plot(delivery.series))
    print(scores.as_json(result) if as_json else scores.as_text(result, by_step))
