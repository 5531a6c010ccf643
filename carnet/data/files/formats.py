"""Read a file's cells into a frame, whatever its format."""

import csv
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from carnet.data.files.limits import SMALL, check_bytes, check_columns
from carnet.data.files.workbooks import read_workbook
from carnet.data.notes import listed
from carnet.data.text.delimited import Dialect, read_text
from carnet.data.text.headers import pick
from carnet.errors import CarnetError

ARRAYS = (".npy", ".npz")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREAD = (".xls", ".xlsb", ".ods", ".pkl", ".pickle", ".json", ".zip", ".xz", ".h5", ".feather")
# What the libraries raise on a damaged file.
_DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, SyntaxError, RuntimeError),
    *(MemoryError, OverflowError, TokenError, csv.Error, BadZipFile, zlib.error, pa.ArrowException),
)


def read_cells(
    path: Path, dialect: Dialect, sheet: str | int | None, notes: list[str]
) -> tuple[pd.DataFrame, bool]:
    """The file's table, and whether a cell such as 1.234 can be taken as a fraction."""
    suffix = path.suffix.lower()
    try:
        if not path.exists():
            raise CarnetError(f"There is no file {path}. Check the path.")
        if suffix in _UNREAD:
            raise CarnetError(
                f"{suffix} files are not read. Save {path.name} as CSV, Parquet or xlsx."
            )
        if path.is_dir():
            return _read_parquet_folder(path), True
        with path.open("rb") as file:  # pyarrow cannot open every name that Python can
            size = os.fstat(file.fileno()).st_size
            if suffix in (".parquet", ".pq"):
                parquet = pyarrow.parquet.ParquetFile(file)
                _check_parquet([parquet.metadata], size)
                return _as_frame(parquet.read(use_pandas_metadata=True)), True
            if suffix in (".xlsx", ".xlsm"):
                return read_workbook(file, sheet, dialect.header, notes), True
            if suffix in ARRAYS:
                return _read_array(file, size, sheet, notes), True
            check_bytes(size, size)
            raw = _unpack(file, size, _CODECS[suffix]) if suffix in _CODECS else file.read()
        return read_text(raw, dialect, notes)
    except CarnetError:
        raise
    except _DAMAGE as error:
        cause = re.split(r"\. |\n", str(error))[0].rstrip(".")[:200]
        raise CarnetError(
            f"{path} cannot be read: {cause}. Check that it is whole and of the format it is named."
        ) from error


def _unpack(file: IO[bytes], size: int, codec: str) -> bytes:
    stream, parts, unpacked = pa.input_stream(file, compression=codec), [], 0
    while part := stream.read(1 << 23):
        parts.append(part)
        if (unpacked := unpacked + len(part)) > SMALL:  # the rest will unpack much as this did
            check_bytes(unpacked * size / file.tell(), size)
    return b"".join(parts)


def _read_parquet_folder(path: Path) -> pd.DataFrame:
    """The parts that Spark, Dask or pyarrow wrote, with a column for each key=value folder."""
    parts = None
    with suppress(pa.ArrowInvalid):
        parts = pyarrow.parquet.ParquetDataset(path)
    if parts is None or not parts.files:
        raise CarnetError(f"{path} is a folder, but not of Parquet parts. Give the name of a file.")
    size = sum(map(os.path.getsize, parts.files))
    _check_parquet([part.metadata for part in parts.fragments], size)
    return _as_frame(parts.read(use_pandas_metadata=True))


def _as_frame(table: pa.Table) -> pd.DataFrame:
    table.validate(full=True)
    return table.to_pandas()


def _check_parquet(parts: list[pyarrow.parquet.FileMetaData], size: int) -> None:
    check_columns(max(part.num_columns for part in parts))
    check_bytes(sum(8 * part.num_rows * part.num_columns for part in parts), size)


def _read_array(
    file: IO[bytes], size: int, name: str | int | None, notes: list[str]
) -> pd.DataFrame:
    check_bytes(size, size)
    array = np.load(file, allow_pickle=False)
    if not isinstance(array, np.ndarray):
        check_bytes(sum(member.file_size for member in array.zip.infolist()), size)
        if name is None and len(array.files) != 1 and "data" not in array.files:
            raise CarnetError(f"The file holds {listed(array.files)}. Choose one with sheet.")
        name = pick(array.files, name or ("data" if "data" in array.files else 1), "array")
        if len(array.files) > 1:
            notes.append(f"Read {name!r} of the arrays {listed(array.files)}.")
        array = np.asarray(array[name])
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim not in (1, 2):
        raise CarnetError(f"The array has shape {array.shape}. Give [rows, channels].")
    check_columns(array.shape[-1] if array.ndim == 2 else 1)
    return pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), copy=False)
