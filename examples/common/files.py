"""Finding or downloading data files, and writing files whole or not at all."""

import gzip
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pooch

from examples.common.cli import InputError


def cache_folder() -> Path:
    """Holds downloads and encoder features; safe to delete."""
    return Path(os.environ.get("QLAYERS_CACHE") or pooch.os_cache("qlayers"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path to write to, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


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

    def locate(self, folder: Path | None) -> Path:
        """The file in `folder`, or with no folder a verified download."""
        if folder is not None:
            for path in (folder / self.name, folder / f"{self.name}.gz"):
                if path.is_file():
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
