import functools
import gzip
import hashlib
import http.server
import threading

import pytest

from examples.common.cli import InputError
from examples.common.files import DataFile, read_text, replacing

CONTENT = "café\n".encode()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served.txt").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_downloads_once(server, tmp_path):
    file = DataFile("a.txt", f"{server}/served.txt", SHA256)
    assert read_text(file.locate(None)) == "café\n"
    (tmp_path / "served.txt").unlink()
    assert file.locate(None).read_bytes() == CONTENT


def test_a_damaged_download_is_fetched_again(server):
    file = DataFile("a.txt", f"{server}/served.txt", SHA256)
    file.locate(None).write_text("damaged")
    assert file.locate(None).read_bytes() == CONTENT


@pytest.mark.parametrize(("name", "sha256", "cause"), [("served.txt", "0" * 64, "hash"), ("gone.txt", SHA256, "404")])
def test_a_failed_download_keeps_nothing_and_names_the_cure(server, cache, name, sha256, cause):
    with pytest.raises(InputError, match=f"(?s){cause}.*--data DIR"):
        DataFile("a.txt", f"{server}/{name}", sha256).locate(None)
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_a_file_with_no_link_needs_a_folder():
    with pytest.raises(InputError, match="--data DIR"):
        DataFile("a.txt").locate(None)


def test_a_folder_may_hold_the_file_gzipped(tmp_path):
    with pytest.raises(InputError, match=r"has no a\.txt"):
        DataFile("a.txt").locate(tmp_path)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(CONTENT))
    assert read_text(DataFile("a.txt").locate(tmp_path)) == "café\n"


def test_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("tea\ncafé\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.txt, line 2: not UTF-8"):
        read_text(tmp_path / "a.txt")


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "new" / "report.json"
    with replacing(path) as scratch:
        scratch.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("ha")
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"
