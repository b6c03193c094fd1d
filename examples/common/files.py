"""Finding, downloading and reading data files, and writing files atomically."""

import csv
import gzip
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import pooch
from safetensors import SafetensorError

from examples.common.cli import InputError, composed, refusing

QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)"(?![^\t\r\n])')  # in a TSV file
SEPARATOR_HINT = re.compile(r'"?sep=([^"\r\n])(?:\1|[",;\s])*$', re.IGNORECASE)  # a spreadsheet may pad it
COMMENT = re.compile(r'"?(#|//)(?!"?[,;\t])')  # a column may also be called "#"


def cache_folder() -> Path:
    """The folder for downloads and encoder features. It is safe to delete."""
    return Path(os.path.realpath(os.environ.get("QLAYERS_CACHE") or pooch.os_cache("qlayers")))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a new folder, which replaces `path` only if the block succeeds.

    Symbolic links are followed, and a replaced file keeps its owner and permissions.
    """
    try:
        real, old = Path(os.path.realpath(path)), path.stat() if path.exists() else None
        # A rename would break a file's hard links, and would remove a pipe or a device such as /dev/null.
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
                    with suppress(OSError, AttributeError):  # this needs permission, and Windows has no chown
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
        """The file in `folder` or, if no folder is given, a download whose hash has been checked."""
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
    """The files under the URL `source`, from their names and hashes."""
    return [DataFile(name, f"{source}/{name}", sha256) for name, sha256 in hashes.items()]


@contextmanager
def parsing(path: Path, form: str) -> Iterator[None]:
    """Turns a failure to parse `path` into a message that names the file and the `form` that it must have."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise InputError(f"{path} must hold {form}: {error!r}") from error


def read_bytes(path: Path) -> bytes:
    """The content of a plain or gzipped file."""
    with refusing(f"cannot read {path}"):
        content = path.read_bytes()
    with refusing(f"{path} is damaged, or not a gzip file"):
        return gzip.decompress(content) if path.suffix.lower() == ".gz" else content


def read_zip(path: Path) -> dict[str, bytes]:
    """The files in a zip or npz archive, by name. Reading each to its end verifies its checksum."""
    content = read_bytes(path)
    with refusing(f"{path} is damaged, or not a zip file"), ZipFile(io.BytesIO(content)) as archive:
        return {composed(name): archive.read(name) for name in archive.namelist()}


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """The text of a plain or gzipped file, with its line ends as they are."""
    try:
        return read_bytes(path).decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; save it in that encoding") from error


def format_suffix(path: Path) -> str:
    """The suffix that says how to read the file: `.csv` for `Chats.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def has_quoted_cells(path: Path, text: str, tabs: int) -> bool:
    """Whether a TSV file quotes its cells as a CSV file does. `tabs` is the number of tabs in its first row."""
    cells, rest = list(QUOTED_CELL.finditer(text)), QUOTED_CELL.sub("", text)
    if any('""' in cell[0] for cell in cells):
        return True
    long_cells = [cell for cell in cells if re.search("[\t\r\n]", cell[0])]
    for cell in long_cells:  # would its lines be valid rows if the quotation marks were plain text?
        before, after = text[: cell.start()].rpartition("\n")[2], text[cell.end() :].partition("\n")[0]
        lines = (before + cell[0] + after).splitlines()
        if (tabs and "\t" not in cell[0]) or any(line.count("\t") > tabs for line in lines):
            return True
    if '"' in rest:
        return False
    if cells and text.lstrip().startswith('"') and cells[0] not in long_cells:  # a quoted header
        return True
    if long_cells:
        line = text.count("\n", 0, long_cells[0].start()) + 1
        raise InputError(f"{path}, line {line}: the quotation marks may enclose one cell or several; save it as CSV")
    return "," not in rest and all("," in cell[0] for cell in cells)  # Excel quotes the cells that hold a comma


def delimiters(path: Path, line: str, above: Sequence[str]) -> list[str]:
    """The possible delimiters of `line`, the most likely first. Excel's `sep=;` in the lines `above` decides it."""
    named = [hint[1] for hint in map(SEPARATOR_HINT.match, above) if hint]
    return named[-1:] or sorted("\t,;" if format_suffix(path) == ".tsv" else ",;\t", key=line.count, reverse=True)


def first_record(lines: Iterable[str], delimiter: str) -> list[str]:
    """The cells of the row that starts on the first line, read leniently: a title need not be valid CSV."""
    with suppress(csv.Error):
        return [*map(composed, next(csv.reader(lines, delimiter=delimiter)))]
    return []


def find_header(path: Path, lines: list[str], columns: Sequence[str], key: Callable[[str], str]) -> tuple[int, str]:
    """The index of the first line that names all the `columns`, and its delimiter.

    A comment may list the columns too, so it counts only if the first line below the comments does not name them.
    """
    hints: list[str] = []
    comment, closest, closeness = None, (0, list[str]()), (0, 0)
    for at, line in enumerate(lines):
        if SEPARATOR_HINT.match(line):
            hints.append(line)
        elif line.strip():
            for delimiter in delimiters(path, line, hints):
                cells = first_record(map(lines.__getitem__, range(at, len(lines))), delimiter)
                named = set(columns).intersection(map(key, cells))
                if len(named) == len(columns):
                    if not COMMENT.match(line):
                        return at, delimiter
                    comment = at, delimiter
                    break
                if (found := (len(named), min(2, sum(bool(cell.strip()) for cell in cells)))) > closeness:
                    closest, closeness = (at, cells), found
            if comment and not COMMENT.match(line):
                break
    if comment is not None:
        return comment
    if not any(closeness):
        raise InputError(f"{path} has no rows of data")
    at, cells = closest
    missing = next(column for column in columns if column not in map(key, cells))
    raise InputError(f"{path}, row {at + 1}: no column {missing!r} among the names {cells[:20]}")


def rows_from(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The non-empty rows from the line `start` on, numbered as a spreadsheet shows them."""
    row = start
    with suppress(csv.Error):  # a quoted title of several lines is one row
        row = len(list(csv.reader(lines[:start], delimiter=delimiter, strict=True)))
    text = "\n" * row + "".join(lines[start:])
    quotechar = '"' if delimiter != "\t" or has_quoted_cells(path, text, lines[start].count("\t")) else None
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quotechar=quotechar, strict=True)
    try:
        for row, cells in enumerate(rows, 1):
            if any(cell.strip() for cell in cells):
                yield row, [*map(composed, cells)]
    except csv.Error as error:
        raise InputError(f"{path}, row {row + 1}: {error}; check the quotation marks") from error


def read_lines(path: Path) -> list[str]:
    """The file's lines. Unlike `splitlines`, this does not split at Unicode separators, which a cell may hold."""
    return io.StringIO(read_text(path), newline="").readlines()


def read_rows(path: Path, delimiter: str | None = None) -> Iterator[tuple[int, list[str]]]:
    """The rows of a CSV or TSV file that has no header, each with its number."""
    lines = read_lines(path)
    for start, line in enumerate(lines):
        if line.strip() and not SEPARATOR_HINT.match(line):
            return rows_from(path, lines, start, delimiter or delimiters(path, line, lines[:start])[0])
    return iter(())


def holds_data(above: list[str], rows: list[list[str]], delimiter: str) -> bool:
    """Whether the lines above the header, `rows[0]`, are data rows, as when a sheet was sorted with its header.

    They are if the three just above it are as wide as the header, or if one shares a value with its column below.
    """
    width = sum(bool(name.strip()) for name in rows[0])
    records = [[] if SEPARATOR_HINT.match(line) else first_record([line], delimiter) for line in above]
    filled = [{(column, cell) for column, cell in enumerate(cells) if cell.strip()} for cells in records]
    last = zip(filled[-3:], above[-3:], strict=True)
    if sum(len(cells) >= width and not COMMENT.match(line) for cells, line in last) == 3:
        return True
    values = {value for cells in filled if len(cells) >= min(2, width) for value in cells}
    return bool(values) and any(not values.isdisjoint(enumerate(cells)) for cells in rows[1:])


def read_with_header(
    path: Path, columns: Sequence[str], key: Callable[[str], str] = str
) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """The header and then the other rows, each with its number, as pairs of a column's name and its cell.

    The header is the first row that names all the `columns`, where `key` gives the column that a name stands for.
    Titles and comments above it are passed over.
    """
    lines = read_lines(path)
    start, delimiter = find_header(path, lines, columns, key)
    rows = list(rows_from(path, lines, start, delimiter))
    first, header = rows[0]
    if holds_data(lines[:start], [cells for _, cells in rows], delimiter):
        raise InputError(f"{path}, row {first}: the lines above this header look like data; make it the first row")
    width = max(at for at, name in enumerate(header, 1) if name.strip())
    for row, cells in rows:
        if len(cells) > len(header) or any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{path}, row {row}: more cells than columns in {header}; quote text with separators")
        if cells == header and row > first:
            raise InputError(f"{path}, row {row}: the header again; remove this row")
        yield row, list(zip_longest(header, cells, fillvalue=""))


def read_table(path: Path, *columns: str) -> list[dict[str, str]]:
    """The rows of a CSV or TSV file, under the header that names these columns."""
    return [dict(fields) for _, fields in read_with_header(path, columns)][1:]
