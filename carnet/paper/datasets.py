"""The twelve benchmark datasets: where each is published, and how it is split."""

from collections.abc import Callable
from dataclasses import dataclass

from carnet.errors import CarnetError

Split = tuple[range, range, range]  # the rows of training, validation and test

_ETT = "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/main/ETT-small"
_TSLIB = "https://huggingface.co/datasets/thuml/Time-Series-Library/resolve/main"
_LSTNET = "https://github.com/laiguokun/multivariate-time-series-data/raw/master"
_PEMS = "the bundle linked at https://github.com/ACAT-SCUT/TQNet"

# Of the plain files. None is known for Solar or PEMS.
_SHA256 = {
    "ETTh1": "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
    "ETTh2": "a3dc2c597b9218c7ce1cd55eb77b283fd459a1d09d753063f944967dd6b9218b",
    "ETTm1": "6ce1759b1a18e3328421d5d75fadcb316c449fcd7cec32820c8dafda71986c9e",
    "ETTm2": "db973ca252c6410a30d0469b13d696cf919648d0f3fd588c60f03fdbdbadd1fd",
    "Weather": "34ee981d07313e51da2a50bb600072c8ae4a69cb4b0651f4cb93a069d7a2ba63",
    "ECL": "7e45845d54c5219bad0ae6bc1b5316cf8ff9cead5d33fa998a5a51c2e4a497ad",
    "Traffic": "cb06463d56fa17d87f47027cd9389ceae82a69eddee51cdb61480e120dab0b16",
}


@dataclass(frozen=True)
class DatasetSpec:
    """`file` is the plain file's name, `day` the steps in a day, and `split` takes the row count.

    A dataset that is `by_hand` has no direct link, and `address` says where to look.
    """

    name: str
    file: str
    channels: int
    day: int
    split: Callable[[int], Split]
    address: str
    sha256: str | None = None
    by_hand: bool = False


def _by_months(day: int) -> Callable[[int], Split]:
    """Twelve, four and four months of 30 days. Later rows are unused."""
    month = 30 * day
    return lambda _: (
        range(12 * month),
        range(12 * month, 16 * month),
        range(16 * month, 20 * month),
    )


def by_shares(training: float, validation: float | None = None) -> Callable[[int], Split]:
    """The last fifth is the test. Without a share of its own, validation takes all between."""

    def split(rows: int) -> Split:
        trained, tested = int(rows * training), rows - int(rows * 0.2)
        validated = tested if validation is None else trained + int(rows * validation)
        return range(trained), range(trained, validated), range(tested, rows)

    return split


def _ett(name: str, day: int) -> DatasetSpec:
    file = f"{name}.csv"
    return DatasetSpec(name, file, 7, day, _by_months(day), f"{_ETT}/{file}", _SHA256[name])


def _tslib(name: str, stem: str, channels: int, day: int) -> DatasetSpec:
    address = f"{_TSLIB}/{stem}/{stem}.csv"
    return DatasetSpec(name, f"{stem}.csv", channels, day, by_shares(0.7), address, _SHA256[name])


def _pems(name: str, channels: int) -> DatasetSpec:
    return DatasetSpec(name, f"{name}.npz", channels, 288, by_shares(0.6, 0.2), _PEMS, by_hand=True)


# Roughly cheapest first, which is the order of a sweep.
DATASETS = {
    dataset.name: dataset
    for dataset in (
        _ett("ETTh1", 24),
        _ett("ETTh2", 24),
        _ett("ETTm1", 96),
        _ett("ETTm2", 96),
        _tslib("Weather", "weather", 21, 144),
        _tslib("ECL", "electricity", 321, 24),
        DatasetSpec(
            "Solar",
            "solar_AL.txt",
            137,
            144,
            by_shares(0.7, 0.1),
            f"{_LSTNET}/solar-energy/solar_AL.txt.gz",
        ),
        _pems("PEMS03", 358),
        _pems("PEMS04", 307),
        _pems("PEMS07", 883),
        _pems("PEMS08", 170),
        _tslib("Traffic", "traffic", 862, 24),
    )
}


def dataset_named(name: str) -> DatasetSpec:
    """Look a dataset up, in any letter case."""
    for dataset in DATASETS.values():
        if dataset.name.lower() == name.lower():
            return dataset
    raise CarnetError(f"The paper has no dataset {name!r}. Choose from {', '.join(DATASETS)}.")
