"""`python -m bench.paper STUDY DATASET` runs a study, and `summary` prints the headline tables."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bench.paper.runner import MODELS, StudyRunner
from bench.paper.studies import STUDIES, Study
from bench.paper.summary import summary
from carnet import CarnetError
from carnet.paper.datasets import dataset_named
from carnet.paper.ledger import Ledger
from carnet.paper.protocol import load
from carnet.paper.settings import horizons
from carnet.training.atomic import replacing

RESULTS = Path(__file__).parents[1] / "results"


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
    dataset = dataset_named(options.dataset)
    path = options.out / f"{options.study}_{dataset.name}.csv"
    overrides = {"device": options.device, "precision": options.precision}
    overrides |= {"max_epochs": options.epochs} if options.epochs else {}
    runner = StudyRunner(load(dataset), ledger, overrides)
    ledger.check()
    chosen = options.horizons or horizons(dataset.name)[: study.horizons]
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.paper", description="The paper's studies.")
    commands = parser.add_subparsers(dest="study", required=True, metavar="STUDY")
    for name, study in STUDIES.items():
        command = commands.add_parser(name, help=study.about, description=study.about)
        command.add_argument("dataset")
        command.add_argument("--horizons", type=int, nargs="+", help="some of the paper's four")
        command.add_argument("--models", choices=MODELS, nargs="+", default=study.models)
        command.add_argument("--epochs", type=int, help="the most epochs, for a quick trial")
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
