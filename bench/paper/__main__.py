"""`python -m bench.paper STUDY DATASET` runs a study, and `summary` prints the headline tables."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

import pandas as pd

from bench.paper.models import MODELS
from bench.paper.runner import StudyRunner
from bench.paper.studies import STUDIES, Study
from bench.paper.summary import summary
from carnet import CarnetError
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load_benchmark_or_file
from carnet.paper.settings import RunSettings, horizons
from carnet.training.atomic import replacing

RESULTS = Path(__file__).parents[1] / "results"
FILE_HORIZON = 96
ADJUSTABLE = (
    *("lookback", "cycle", "d_model", "d_core", "d_ff", "heads", "layers", "instance_norm"),
    *("dropout", "batch_size", "learning_rate", "steps_per_epoch", "patience"),
)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    ledger = Ledger(options.out / "runs.csv")
    try:
        if options.study == "summary":
            print(summary(ledger.rows()), end="")
        else:
            _conduct(options, ledger)
    except CarnetError as error:
        sys.exit(f"error: {error}")


def _conduct(options: argparse.Namespace, ledger: Ledger) -> None:
    study = replace(STUDIES[options.study], models=options.models)
    data = load_benchmark_or_file(options.dataset)
    dataset = data.dataset
    path = options.out / f"{options.study}_{dataset.name}.csv"
    overrides = {"device": options.device, "precision": options.precision, **dict(options.set)}
    overrides |= {"max_epochs": options.epochs} if options.epochs else {}
    runner = StudyRunner(data, ledger, overrides)
    ledger.check()
    chosen = options.horizons or horizons(dataset.name)[: study.horizons] or [FILE_HORIZON]
    rows = []
    for more in study.results(runner, chosen, options.values or study.values(dataset)):
        rows += more
        with replacing(path) as partial:
            pd.DataFrame(rows).to_csv(partial, index=False)
    _present(study, path)


def _present(study: Study, path: Path) -> None:
    results = pd.read_csv(path)
    if study.table:
        table = study.table(results, study.setting)
        path.with_suffix(".md").write_text(table, encoding="utf-8")
        print(table, end="")
    if study.figure:
        study.figure(results, path.with_suffix(".png"))
    print(f"Wrote {path.with_suffix('.*')}", file=sys.stderr)


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if name not in ADJUSTABLE:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(ADJUSTABLE)}")
    kind = get_type_hints(RunSettings)[name]
    try:
        return name, {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise argparse.ArgumentTypeError(f"{name} must be {wanted}, not {value!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.paper", description="The paper's studies.")
    commands = parser.add_subparsers(dest="study", required=True, metavar="STUDY")
    for name, study in STUDIES.items():
        command = commands.add_parser(name, help=study.about, description=study.about)
        command.add_argument("dataset", help="a benchmark, or a file of your own")
        command.add_argument("--horizons", type=int, nargs="+", help="on a benchmark, of its four")
        command.add_argument("--models", choices=MODELS, nargs="+", default=study.models)
        command.add_argument("--epochs", type=int, help="the most epochs, for a quick trial")
        command.add_argument(
            "--set",
            type=_setting,
            nargs="+",
            default=[],
            metavar="NAME=VALUE",
            help=f"for every run: {', '.join(ADJUSTABLE)}",
        )
        command.add_argument("--device", default="auto")
        command.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
        command.set_defaults(values=None)
        if study.setting:
            kind = str if study.setting == "variant" else int
            command.add_argument("--values", type=kind, nargs="+", help=f"of {study.setting}")
    commands.add_parser("summary", help="the headline tables, as Markdown, from runs.csv")
    for command in commands.choices.values():
        command.add_argument("--out", type=Path, default=RESULTS, help="the folder of results")
    return parser


if __name__ == "__main__":
    main()
