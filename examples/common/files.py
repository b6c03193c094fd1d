"""Finding or downloading data files, and writing files whole or not at all."""

import csv
import gzip
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import pooch
from safetensors import SafetensorError

from examples.common.cli import InputError


def cache_folder() -> Path:
    """Holds downloads and encoder features; safe to delete."""
    return Path(os.path.realpath(os.environ.get("QLAYERS_CACHE") or pooch.os_cache("qlayers")))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path for a file or a new folder, which becomes `path` only if the block ends well.

    Links are written through, and a file keeps its owner and permissions.
    """
    try:
        real, old = Path(os.path.realpath(path)), path.stat() if path.exists() else None
        # A rename would part a file from its hard links, and remove a pipe or a device such as /dev/stdout.
        in_place = old and not (old.st_nlink == 1 and path.is_file() and os.access(real.parent, os.W_OK))
        real.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", ".", None if in_place else real.parent) as folder:
            yield (scratch := Path(folder, real.name))
            if in_place:
                path.write_bytes(scratch.read_bytes())
                return
            for written in filter(Path.is_file, Path(folder).rglob("*")):
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            if old is not None:
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError, AttributeError):  # as far as this user may; Windows has no chown
                        os.chown(scratch, *owner)
                shutil.copymode(real, scratch)
            scratch.replace(real)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {path}: {error}") from error


@dataclass(frozen=True)
class DataFile:
    """One file of a data set.

    Attributes:
        name: Its path inside the data set's folder, where it may also lie gzipped, as `name.gz`.
        url: A pinned link that serves it plain; None if it can only come from `--data`.
        sha256: The hash of what the link serves.
    """

    name: str
    url: str | None = None
    sha256: str | None = None

    def find(self, folder: Path | None) -> Path | None:
        """The file in `folder`, if it is there."""
        paths = () if folder is None else (folder / self.name, folder / f"{self.name}.gz")
        return next((path for path in paths if path.is_file()), None)

    def locate(self, folder: Path | None) -> Path:
        """The file in `folder`, or with no folder a verified download."""
        if folder is not None:
            if path := self.find(folder):
                return path
            raise InputError(f"{folder} has no {self.name}: pass --data the data set's own folder")
        cure = f"Put {self.name} in a folder and pass it as --data DIR."
        if self.url is None or self.sha256 is None:
            raise InputError(f"{self.name} cannot be downloaded. {cure}")
        try:
            name = f"{self.sha256[:12]}-{Path(self.name).name}"
            return Path(pooch.retrieve(self.url, f"sha256:{self.sha256}", name, cache_folder() / "downloads"))
        except (OSError, ValueError) as error:  # requests raises OSErrors; pooch, a ValueError for a wrong hash
            raise InputError(f"could not download {self.url}: {error}\n{cure}") from error


def pinned(source: str, hashes: dict[str, str]) -> list[DataFile]:
    """The files that lie side by side under the link `source`, from their names and hashes."""
    return [DataFile(name, f"{source}/{name}", sha256) for name, sha256 in hashes.items()]


@contextmanager
def parsing(path: Path, form: str) -> Iterator[None]:
    """Turns what goes wrong in parsing `path` into a message that names the file and the `form` that it must have."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, csv.Error, BadZipFile) as error:
        raise InputError(f"{path} must hold {form}: {error!r}") from error


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """The text of a plain or gzipped file, with its line ends as they are."""
    try:
        content = path.read_bytes()
        return (gzip.decompress(content) if path.suffix == ".gz" else content).decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; save it in that encoding") from error
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_table(path: Path, delimiter: str = ",") -> list[dict[str, str]]:
    """The rows of a CSV file that has a header."""
    return list(csv.DictReader(io.StringIO(read_text(path), newline=""), delimiter=delimiter))
