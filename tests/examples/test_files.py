import functools
import gzip
import hashlib
import http.server
import io
import os
import stat
import threading
import zipfile
from argparse import ArgumentTypeError

import numpy as np
import pytest

from examples.common.cli import InputError, new_folder, output_file
from examples.common.files import DataFile, read_text, read_zip, replacing
from examples.datasets import dailydialog, mosi, mvsa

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
    with pytest.raises(InputError, match=r"a\.txt.*--data"):
        DataFile("a.txt").locate(tmp_path)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(CONTENT))
    assert read_text(DataFile("a.txt").locate(tmp_path)) == "café\n"


def test_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("tea\ncafé\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.txt, line 2: .*UTF-8"):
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


def write(path, text="new"):
    with replacing(output_file(str(path))) as scratch:
        scratch.write_text(text)


@pytest.mark.parametrize("exists", [True, False])
def test_a_chain_of_links_is_written_through(tmp_path, exists):
    real = tmp_path / "disk" / "runs" / "real"
    if exists:
        write(real, "old")
    (tmp_path / "latest").symlink_to("disk/runs/real")
    (tmp_path / "link").symlink_to("latest")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "latest").is_symlink()
    assert list(real.parent.iterdir()) == [real] and real.read_text() == "new"


def test_a_folder_on_the_way_may_be_a_dangling_link(tmp_path):
    (tmp_path / "link").symlink_to("disk/runs")
    write(tmp_path / "link" / "report")
    assert (tmp_path / "disk/runs/report").read_text() == "new"


def test_hard_links_stay_one_file(tmp_path):
    write(tmp_path / "real", "the old text")
    (tmp_path / "link").hardlink_to(tmp_path / "real")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "link") as scratch:
        scratch.write_text("ha")
        raise KeyboardInterrupt
    assert (tmp_path / "real").read_text() == "the old text"
    write(tmp_path / "link")
    assert (tmp_path / "real").read_text() == "new"


def test_a_link_to_a_pipe_is_written_to():
    """As /dev/stdout is, or the shell's >(command)."""
    reader, writer = os.pipe()
    write(f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_and_owner(tmp_path, mode):
    real, owner = tmp_path / "real", (os.getuid() or 1234, os.getgid() if os.getuid() else 1234)
    real.touch()
    real.chmod(mode)
    os.chown(real, *owner)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (stat.S_IMODE(real.stat().st_mode), real.stat().st_uid, real.stat().st_gid) == (mode, *owner)


@pytest.mark.parametrize("check", [output_file, new_folder])
@pytest.mark.parametrize("target", ["link", "link/below", "file/below", "."])
def test_a_link_that_cannot_be_written_is_refused_at_the_start(tmp_path, check, target):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(ArgumentTypeError, match="link"):
        check(str(tmp_path / "link"))


def test_a_failed_write_names_the_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="report"), replacing(tmp_path / "file" / "report"):
        pass


def test_the_cache_may_be_a_dangling_link(server, cache):
    cache.symlink_to("disk/cache")
    assert DataFile("a.txt", f"{server}/served.txt", SHA256).locate(None).read_bytes() == CONTENT


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def word_aligned():
    content, features = io.BytesIO(), {"visual": np.eye(2), "acoustic": np.eye(2)}
    np.savez_compressed(content, segment=["a[0]"], label=[1.0], length=[2], words=["so", "good"], **features)
    return content.getvalue()


ARCHIVES = {
    "a.txt.GZ": (gzip.compress(20 * CONTENT), read_text),
    "dev.zip": (
        zipped({"dev/dialogues_dev.txt": "Hi __eou__ Ho __eou__", "dev/dialogues_emotion_dev.txt": "0 4"}),
        lambda path: dailydialog.read_archive(path, "dev"),
    ),
    "data.zip": (zipped({"data/1.txt": "Hi", "data/1.jpg": "image"}), lambda path: mvsa.read_mvsa(path.parent)),
    "a.npz": (word_aligned(), lambda path: repr(mosi.read_word_aligned(path))),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_damaged_archive_reads_right_or_is_named(tmp_path, name):
    (whole, read), path = ARCHIVES[name], tmp_path / name
    (tmp_path / "train.txt").write_text("guid,tag\n1,neutral")
    path.write_bytes(whole)
    expected = read(path)
    for at in range(1, len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read(path) == expected
            except InputError as error:
                assert name in str(error)


def test_an_archive_may_be_gzipped_and_have_names_in_either_unicode_form(tmp_path):
    (tmp_path / "a.zip.gz").write_bytes(gzip.compress(zipped({"cafe\u0301": "1"})))
    assert read_zip(DataFile("a.zip").locate(tmp_path)) == {"caf\u00e9": b"1"}
