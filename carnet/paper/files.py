"""Find a dataset's file: in the folder CARNET_DATA, or else in a cache that downloads fill."""

import gzip
import logging
import os
import zlib
from pathlib import Path

from carnet.errors import CarnetError
from carnet.paper.datasets import DatasetSpec

TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "carnet").expanduser()


def locate(dataset: DatasetSpec) -> Path:
    """The dataset's file, plain or gzipped. While CARNET_DATA is set, nothing is downloaded."""
    own = os.environ.get("CARNET_DATA")
    folder = Path(own).expanduser() if own else cache_folder()
    for path in (folder / dataset.file, folder / f"{dataset.file}.gz"):
        if path.is_file() and (own or path.stat().st_size):  # an empty download is made again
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
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise CarnetError(f"Could not download {dataset.name} ({error}). {mend}.") from error


def plain_bytes(path: Path) -> bytes:
    """The file's content, unpacked if its name ends in .gz."""
    content = path.read_bytes()
    return gzip.decompress(content) if path.suffix == ".gz" else content


def _download(dataset: DatasetSpec, folder: Path) -> Path:
    """The file gets its name only once it is whole and verified."""
    import pooch

    packed = dataset.address.endswith(".gz")

    def fetch(address: str, partial: str, _: object) -> None:
        pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(address, partial, None)
        content = Path(partial).read_bytes()
        content = gzip.decompress(content) if packed else content
        if content.lstrip()[:1] in (b"", b"<"):  # not every dataset has a known checksum
            raise CarnetError("what arrived is empty, or a web page")
        Path(partial).write_bytes(content)

    path = folder / dataset.file
    path.unlink(missing_ok=True)  # it is empty, or `locate` would have taken it
    quiet = logging.Filter("carnet")  # pooch's own messages go straight to stderr
    pooch.get_logger().addFilter(quiet)
    try:
        pooch.retrieve(dataset.address, dataset.sha256, dataset.file, folder, downloader=fetch)
    finally:
        pooch.get_logger().removeFilter(quiet)
    return path
