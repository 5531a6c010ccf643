"""Find a dataset's file: in the folder CARNET_DATA, or else in a cache that downloads fill."""

import gzip
import hashlib
import os
import shutil
import zlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from carnet.errors import CarnetError
from carnet.paper.datasets import DatasetSpec
from carnet.training.atomic import replacing

TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "carnet").expanduser()


def locate(dataset: DatasetSpec) -> Path:
    """The dataset's file, plain or gzipped. While CARNET_DATA is set, nothing is downloaded."""
    own = os.environ.get("CARNET_DATA")
    folder = Path(own).expanduser() if own else cache_folder()
    for path in (folder / dataset.file, folder / f"{dataset.file}.gz"):
        if path.is_file():
            return path
    mend = f"Get {dataset.file} from {dataset.address} and put it in {folder}"
    if dataset.by_hand:
        raise CarnetError(f"{dataset.name} has no direct download. {mend}.")
    if own:
        raise CarnetError(
            f"{dataset.name} is not in CARNET_DATA. {mend}, or unset CARNET_DATA to download it."
        )
    try:
        return _download(dataset, folder)
    except (OSError, EOFError, HTTPException, zlib.error, CarnetError) as error:
        raise CarnetError(f"Could not download {dataset.name} ({error}). {mend}.") from error


def plain_bytes(path: Path) -> bytes:
    """The file's content, unpacked if its name ends in .gz."""
    content = path.read_bytes()
    return gzip.decompress(content) if path.suffix == ".gz" else content


def _download(dataset: DatasetSpec, folder: Path) -> Path:
    """The file gets its name only once it is whole and verified, and is kept unpacked."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / dataset.file
    with urlopen(dataset.address, timeout=TIMEOUT_SECONDS) as reply, replacing(path) as partial:
        source = gzip.open(reply) if dataset.address.endswith(".gz") else reply  # noqa: SIM115
        with partial.open("wb") as file:
            shutil.copyfileobj(source, file)
        if dataset.sha256 not in (None, hashlib.sha256(partial.read_bytes()).hexdigest()):
            raise CarnetError("what arrived has the wrong SHA-256 checksum")
    return path
