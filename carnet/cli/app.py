"""The table of commands. Each is a plain function, registered here with one line."""

import typer

from carnet.cli.backtest import backtest
from carnet.cli.check import check
from carnet.cli.demo import demo
from carnet.cli.export import export
from carnet.cli.forecast import fit, forecast, predict, update
from carnet.cli.reproduce import reproduce

# Plain help text: importing rich to draw it would take half of the time that --help is allowed.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def carnet() -> None:
    """Forecast many related time series. Try `carnet demo` first."""


app.command()(demo)
app.command()(forecast)
app.command()(fit)
app.command()(predict)
app.command()(update)
app.command()(backtest)
app.command()(export)
app.command()(reproduce)
app.command()(check)
