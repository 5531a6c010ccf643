import gzip
import hashlib
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pooch
import pytest

from carnet import CarnetError
from carnet.paper.datasets import DATASETS
from carnet.paper.files import cache_folder, locate

CONTENT = b"date,a\n" + b"2016-07-01,1\n" * 100
PACKED = gzip.compress(CONTENT)
PAGES = {
    "/good.csv": CONTENT,
    "/good.txt.gz": PACKED,
    "/wrong.csv": CONTENT[:-2],
    "/cut.txt.gz": PACKED[:-6],
    "/page.txt.gz": b"<html>Sign in</html>",
    "/empty.txt.gz": b"",
    "/hollow.txt.gz": gzip.compress(b""),
}


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200 if self.path in PAGES else 404)
        self.end_headers()
        self.wfile.write(PAGES.get(self.path, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("CARNET_DATA")
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Pages) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def served(port, page):
    """Like Solar, a gzipped page has no known checksum."""
    sha256 = None if page.endswith(".gz") else hashlib.sha256(CONTENT).hexdigest()
    return replace(DATASETS["ETTh1"], address=f"http://127.0.0.1:{port}{page}", sha256=sha256)


@pytest.mark.parametrize("page", ["/good.csv", "/good.txt.gz"])
def test_a_download_is_made_once_and_quietly(server, page, monkeypatch):
    logged = []
    monkeypatch.setattr(pooch.get_logger(), "callHandlers", logged.append)
    dataset = served(server.server_port, page)
    assert locate(dataset) == locate(dataset) == cache_folder() / "ETTh1.csv"
    assert locate(dataset).read_bytes() == CONTENT
    assert server.requests == [page]
    assert not logged


@pytest.mark.parametrize("page", [*list(PAGES)[2:], "/absent.csv"])
def test_a_bad_download_leaves_nothing(server, page):
    with pytest.raises(CarnetError, match="Could not download ETTh1"):
        locate(served(server.server_port, page))
    assert not list(cache_folder().iterdir())


def test_an_empty_file_in_the_cache_is_replaced(server):
    cache_folder().mkdir(parents=True, exist_ok=True)
    (cache_folder() / "ETTh1.csv").touch()
    assert locate(served(server.server_port, "/good.txt.gz")).read_bytes() == CONTENT


def test_offline_the_error_gives_the_address_and_the_folder(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dataset = served(deaf.getsockname()[1], "/good.csv")
        with pytest.raises(CarnetError) as error:
            locate(dataset)
    assert f"ETTh1.csv from {dataset.address} and put it in {cache_folder()}" in str(error.value)


def test_nothing_is_downloaded_while_carnet_data_is_set(server, data_folder, monkeypatch):
    monkeypatch.setenv("CARNET_DATA", str(data_folder))
    with pytest.raises(CarnetError, match=f"put it in {data_folder}"):
        locate(served(server.server_port, "/good.csv"))
    assert not server.requests


def test_pems_is_fetched_by_hand(server):
    with pytest.raises(CarnetError, match=r"no direct download. Get PEMS03\.npz"):
        locate(DATASETS["PEMS03"])
