"""The benchmark protocol: read a file as it is, standardise it, and cut it into windows."""

import hashlib
import logging
import zlib
from dataclasses import dataclass
from io import BytesIO
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch

from carnet.errors import CarnetError
from carnet.paper.datasets import DatasetSpec
from carnet.paper.files import locate, plain_bytes
from carnet.training.windows import Windows

_DAMAGE = (OSError, EOFError, ValueError, LookupError, zlib.error, BadZipFile)


class Splits(NamedTuple):
    training: Windows
    validation: Windows
    test: Windows


@dataclass(frozen=True)
class Benchmark:
    """A dataset's `values` [rows, channels], standardised by its training rows."""

    dataset: DatasetSpec
    values: np.ndarray
    sha256: str

    def splits(self, lookback: int, horizon: int, device: torch.device) -> Splits:
        """Every window whose forecast lies in a split. Its look-back may reach into the one before.

        The training and validation windows share a series that ends before the test rows.
        """
        training, validation, test = self.dataset.split(len(self.values))
        if len(training) < lookback + horizon or len(validation) < horizon:
            raise CarnetError(
                f"{self.dataset.name} has {len(training)} training and {len(validation)} "
                f"validation rows, too few for a look-back of {lookback} and a horizon of "
                f"{horizon}. Use a shorter --lookback or --horizon."
            )
        values = torch.from_numpy(self.values).to(device)
        phase = torch.arange(len(values), device=device)

        def origins(rows: range) -> torch.Tensor:
            return torch.arange(max(rows.start, lookback), rows.stop - horizon + 1, device=device)

        seen = values[: validation.stop]
        fitting = Windows(seen, seen, phase[: validation.stop], origins(training), horizon)
        testing = Windows(values, values, phase, origins(test), horizon)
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
    training, _, test = dataset.split(rows)
    if channels != dataset.channels:
        raise CarnetError(f"{path} has {channels} channels, not {dataset.channels}. {mend}")
    if not test or rows < test.stop:
        raise CarnetError(f"{path} has only {rows} rows, too few for its split. {mend}")
    if not np.isfinite(values).all():
        raise CarnetError(f"{path} has empty or infinite cells. {mend}")
    known = values[: training.stop]
    scale = np.where(np.ptp(known, axis=0) > 0, known.std(axis=0), 1)
    standard = np.ascontiguousarray((values - known.mean(axis=0)) / scale, dtype=np.float32)
    sha256 = hashlib.sha256(content).hexdigest()
    if dataset.sha256 not in (None, sha256):
        logging.getLogger(__name__).warning(
            "%s is not the published file, so its scores do not compare with the authors'.", path
        )
    return Benchmark(dataset, standard, sha256)


def _parse(dataset: DatasetSpec, content: bytes) -> np.ndarray:
    file = BytesIO(content)
    if dataset.file.endswith(".npz"):
        return np.load(file)["data"][:, :, 0]
    if dataset.file.endswith(".txt"):
        return pd.read_csv(file, header=None).to_numpy()
    return pd.read_csv(file, index_col=0, encoding_errors="replace").to_numpy()
