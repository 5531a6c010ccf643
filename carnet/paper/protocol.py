"""The benchmark protocol: read a file as it is, standardise it, and cut it into windows."""

import hashlib
import logging
import re
import zlib
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_float_dtype

from carnet.data import read_series, to_panel
from carnet.errors import CarnetError
from carnet.forecasting.cycle import find_cycle
from carnet.paper.datasets import DatasetSpec, by_shares, dataset_named
from carnet.paper.files import locate, plain_bytes
from carnet.training.windows import Windows

_DAMAGE = (OSError, EOFError, ValueError, LookupError, zlib.error, BadZipFile)


class Splits(NamedTuple):
    training: Windows
    validation: Windows
    test: Windows


@dataclass(frozen=True)
class Benchmark:
    """A dataset's `values` [rows, channels], standardised by its training rows.

    Only a file of the user's may hold NaN, for an empty cell.
    """

    dataset: DatasetSpec
    values: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    sha256: str

    def splits(self, lookback: int, horizon: int, device: torch.device) -> Splits:
        """Every window whose forecast lies in a split. Its look-back may reach into the one before.

        The training and validation windows share a series that ends before the test rows. An
        empty cell is not scored, and as an input takes the value before it, or else the mean.
        """
        training, validation, test = self.dataset.split(len(self.values))
        if len(training) < lookback + horizon or min(len(validation), len(test)) < horizon:
            raise CarnetError(
                f"{self.dataset.name} has {len(training)} training and {len(validation)} "
                f"validation rows, too few for a look-back of {lookback} and a horizon of "
                f"{horizon}. Use a shorter look-back or horizon."
            )
        values = truth = torch.from_numpy(self.values).to(device)
        if truth.isnan().any():
            filled = pd.DataFrame(self.values).ffill().fillna(0).to_numpy()
            values = torch.tensor(filled, device=device).contiguous()
        phase = torch.arange(len(values), device=device)

        def origins(rows: range) -> torch.Tensor:
            return torch.arange(max(rows.start, lookback), rows.stop - horizon + 1, device=device)

        seen = slice(validation.stop)
        fitting = Windows(values[seen], truth[seen], phase[seen], origins(training), horizon)
        testing = Windows(values, truth, phase, origins(test), horizon)
        return Splits(fitting, fitting.at(origins(validation)), testing)


def load(dataset: DatasetSpec) -> Benchmark:
    """Read the dataset. Nothing is cleaned, as nothing is in the published results."""
    path = locate(dataset)
    mend = f"Replace it with the file from {dataset.address}."
    try:
        content = plain_bytes(path)
        values = _parse(dataset, content).astype(np.float64)
    except _DAMAGE as error:
        raise CarnetError(f"Cannot read {path} ({str(error).strip()}). {mend}") from error
    rows, channels = values.shape
    *_, test = dataset.split(rows)
    if channels != dataset.channels:
        raise CarnetError(f"{path} has {channels} channels, not {dataset.channels}. {mend}")
    if not test or rows < test.stop:
        raise CarnetError(f"{path} has only {rows} rows, too few for its split. {mend}")
    if not np.isfinite(values).all():
        raise CarnetError(f"{path} has empty or infinite cells. {mend}")
    sha256 = hashlib.sha256(content).hexdigest()
    if dataset.sha256 not in (None, sha256):
        logging.getLogger(__name__).warning(
            "%s is not the published file, so its scores do not compare with the authors'.", path
        )
    return _standardised(dataset, values, sha256)


def load_file(path: Path) -> Benchmark:
    """Any file that `read_series` reads, split 70/10/20. Its cycle stands in for the day.

    The name keeps the suffix, so that a file called ETTh1.csv is never taken for the benchmark.
    """
    frame = read_series(path)
    if not all(map(is_float_dtype, frame.dtypes)):  # a long frame, with its ids and times
        raise CarnetError(
            f"The series of {path} do not form one table in time, so one split cannot serve them "
            "all. Keep the series that share their dates."
        )
    values, split = frame.to_numpy(np.float64), by_shares(0.7)
    known = values[: split(len(values))[0].stop]
    if unseen := [str(name) for name in frame.columns[np.isnan(known).all(axis=0)]]:
        raise CarnetError(
            f"{path} has no value of {', '.join(unseen[:5])} in its first {len(known)} rows, "
            "which are the training split. Drop such series, or the rows before they start."
        )
    clock = to_panel(frame).clock
    cycle = find_cycle(known, clock.cycles() if clock else ())
    name = re.sub(r"\W", "_", path.name)
    dataset = DatasetSpec(name, path.name, values.shape[1], cycle, split, str(path))
    return _standardised(dataset, values, hashlib.sha256(values.tobytes()).hexdigest())


def load_benchmark_or_file(source: str | PathLike[str]) -> Benchmark:
    if Path(source).is_file() and Path(source).suffix:
        return load_file(Path(source))
    try:
        dataset = dataset_named(str(source))
    except CarnetError as error:
        raise CarnetError(f"{error} Or give the path of a file that exists.") from None
    return load(dataset)


def _standardised(dataset: DatasetSpec, values: np.ndarray, sha256: str) -> Benchmark:
    known = values[: dataset.split(len(values))[0].stop]
    varies = np.nanmax(known, axis=0) > np.nanmin(known, axis=0)
    mean, deviation = np.nanmean(known, axis=0), np.where(varies, np.nanstd(known, axis=0), 1)
    standard = np.ascontiguousarray((values - mean) / deviation, dtype=np.float32)
    return Benchmark(dataset, standard, mean, deviation, sha256)


def _parse(dataset: DatasetSpec, content: bytes) -> np.ndarray:
    file = BytesIO(content)
    if dataset.file.endswith(".npz"):
        return np.load(file)["data"][:, :, 0]
    if dataset.file.endswith(".txt"):
        return pd.read_csv(file, header=None).to_numpy()
    return pd.read_csv(file, index_col=0, encoding_errors="replace").to_numpy()
