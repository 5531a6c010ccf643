"""`carnet reproduce`: the paper's benchmark runs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from carnet.errors import CarnetError

RESULTS = Path("carnet-results.csv")
LONG_LOOKBACK = 336


def reproduce(
    dataset: Annotated[
        str,
        Argument(
            help="ETTh1, ETTh2, ETTm1, ETTm2, Weather, ECL, Solar, Traffic, "
            "PEMS03, PEMS04, PEMS07, PEMS08, or all."
        ),
    ],
    horizon: Annotated[
        int | None, Option(help="One of the paper's horizons. Without it, all four.")
    ] = None,
    seed: Annotated[int, Option(help="Seed of the weights, shuffles and draws.")] = 2024,
    epochs: Annotated[
        int | None, Option(min=1, help="The most epochs. Without it, the authors' limit.")
    ] = None,
    recipe: Annotated[
        Literal["paper", "auto"],
        Option(help="The authors' training, or the mean of candidates that validation keeps."),
    ] = "paper",
    lookback: Annotated[
        str,
        Option(metavar="N|auto", help=f"Steps of history. auto tries {LONG_LOOKBACK} beside 96."),
    ] = "96",
    variant: Annotated[
        str, Option(help="full, or an ablation: no_mhca, no_ccca or no_cccr.")
    ] = "full",
    backend: Annotated[
        Literal["auto", "reference", "fused"], Option(help="The model's implementation.")
    ] = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], Option(help="Of training. Scoring is always fp32.")
    ] = "auto",
    results: Annotated[
        Path | None,
        Option(
            dir_okay=False,
            help=f"CSV that records each finished run. A sweep resumes from it, and without this "
            f"option uses {RESULTS}.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train on the paper's benchmarks, and print test scores beside the authors' log.

    Data comes from the folder CARNET_DATA if that is set, and is otherwise downloaded once.
    """
    changes = _lookbacks(lookback, recipe)
    if epochs:
        changes["max_epochs"] = epochs
    changes |= {"seed": seed, "recipe": recipe, "variant": variant}
    changes |= {"backend": backend, "device": device, "precision": precision}

    from rich.console import Console

    from carnet.paper import report
    from carnet.paper.ledger import Ledger
    from carnet.paper.runs import resolved
    from carnet.paper.sweep import authors_runs, single, sweep

    planned = [
        resolved(replace(settings, **changes)) for settings in authors_runs(dataset, horizon)
    ]
    if len(planned) == 1:
        runs, missing = single(planned[0], Ledger(results) if results else None)
    else:
        runs, missing = sweep(planned, Ledger(results or RESULTS))

    rows = [report.compared(run) for run in runs]
    if as_json:
        everything = {"runs": rows, "means": report.means(rows), "missing": missing}
        print(json.dumps(rows[0] if len(planned) == 1 else everything))
    else:
        if rows:
            Console(width=100).print(report.table(rows))
        if missing:
            print(f"Not run: {', '.join(missing)}.", *missing.values(), sep="\n  ")
    if not runs:
        raise CarnetError("None of the datasets could be had. The list above says where each is.")


def _lookbacks(text: str, recipe: str) -> dict[str, Any]:
    if text.isdecimal():
        return {"lookback": int(text)}
    if text != "auto":
        raise CarnetError(f"--lookback must be a whole number or auto, not {text!r}.")
    if recipe != "auto":
        raise CarnetError("The paper's recipe has one look-back. Add --recipe auto to try several.")
    return {"other_lookback": LONG_LOOKBACK}
