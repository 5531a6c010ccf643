"""`carnet export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from carnet.cli.outputs import check_outputs


def export(
    model: Annotated[Path, Argument(help="The model file to convert.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
) -> None:
    """Write a saved model as ONNX, to forecast without torch.

    The file takes raw values and a phase, and its metadata says how to compute the phase.
    """
    check_outputs([out], [model])
    from carnet.cli import report
    from carnet.forecasting.forecaster import Forecaster
    from carnet.integrations import onnx

    onnx.export(Forecaster.load(model, device="cpu"), out)
    report.say("Wrote", out)
