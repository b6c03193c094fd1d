"""A user's own dialogues, from a CSV or JSON-lines file."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from examples.common.cli import InputError
from examples.common.files import read_text
from examples.datasets.dialogues import Dialogue

COLUMNS = ("utterance", "label", "context", "speaker", "context_speakers")
SYNONYMS = {"text": "utterance"}
MISSING_LABELS = {"", "nan", "na", "n/a", "#n/a", "null"}  # as pandas, R and spreadsheets write an empty cell
Record = dict[str, Any]


def known_columns(fields: Iterable[tuple[str, Any]], where: str, required: Sequence[str]) -> Record:
    """The fields that are in `COLUMNS`, however their names are cased or spaced."""
    record: Record = {}
    fields = list(fields)
    for name, value in fields:
        column = re.sub(r"[\s-]+", "_", name.strip().casefold())
        if (column := SYNONYMS.get(column, column)) in record:
            raise InputError(f"{where}: two columns mean {column!r}; rename or remove one")
        if column in COLUMNS:
            record[column] = value
    for column in required:
        if column not in record:
            raise InputError(f"{where}: no column {column!r} among the names {[name for name, _ in fields][:20]}")
    return record


def csv_records(path: Path, required: Sequence[str]) -> Iterator[tuple[int, Record]]:
    """Rows are numbered as a spreadsheet shows them, from the header."""
    text = read_text(path)
    delimiter = max(",;\t", key=text.lstrip("\r\n").partition("\n")[0].count)
    header, row = None, 0
    try:
        for row, cells in enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), 1):
            if not any(cell.strip() for cell in cells):
                continue
            if header is None:
                header = cells
                places = known_columns(((name, at) for at, name in enumerate(header)), f"{path}, row {row}", required)
                width = max(at for at, name in enumerate(header, 1) if name.strip())
            elif len(cells) > len(header) or any(cell.strip() for cell in cells[width:]):
                raise InputError(f"{path}, row {row}: more cells than columns; quote text that holds {delimiter!r}")
            elif cells == header:
                raise InputError(f"{path}, row {row}: the header again; remove this row")
            else:
                yield row, {column: cells[at] if at < len(cells) else "" for column, at in places.items()}
    except csv.Error as error:
        raise InputError(f"{path}, row {row + 1}: {error}; check the quotation marks") from error


def json_records(path: Path, required: Sequence[str]) -> Iterator[tuple[int, Record]]:
    for row, line in enumerate(read_text(path).split("\n"), 1):  # splitlines would also cut at U+2028 inside a text
        if line.strip():
            try:
                fields = json.loads(line, object_pairs_hook=tuple)  # keeps a repeated key, which a dict would hide
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, row {row}: each line must be one JSON object: {error}") from error
            if not isinstance(fields, tuple):
                raise InputError(f"{path}, row {row}: each line must be one JSON object")
            yield row, known_columns(fields, f"{path}, row {row}", required)


def as_text(value: Any, column: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if not isinstance(value, str | int | float):
        raise ValueError(f"{column} must be text, not a list or an object")
    if re.search("[\ud800-\udfff]", str(value)):
        raise ValueError(f"{column} holds half of a Unicode character")
    return str(value).strip()


def as_texts(value: Any, column: str) -> tuple[str, ...]:
    """A list, a list written out as JSON or Python does, or a text with one entry on each line."""
    if not isinstance(value, list):
        text = as_text(value, column)
        if not re.match(r"""\[\s*["'\]]""", text):
            return tuple(line.strip() for line in text.splitlines() if line.strip())
        try:
            value = json.loads(text)
        except ValueError:
            try:
                value = ast.literal_eval(text)
            except (ValueError, SyntaxError, TypeError) as error:
                raise ValueError(f"{column} starts like a list but is not one") from error
    return tuple(as_text(entry, f"each entry of {column}") for entry in value)


def label_key(label: str) -> str:
    """Spreadsheets and pandas turn true into TRUE and 1 into 1.0, which still mean the same class."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label).casefold()


def as_dialogue(record: Record, labelled: bool) -> Dialogue:
    utterance, speaker = (as_text(record.get(column), column) for column in ("utterance", "speaker"))
    context, speakers = (as_texts(record.get(column), column) for column in ("context", "context_speakers"))
    label = as_text(record["label"], "label") if labelled else ""
    if not utterance:
        raise ValueError("the utterance is empty")
    if not all(context):
        raise ValueError(f"turn {context.index('') + 1} of the context is empty")
    if speakers and len(speakers) != len(context):
        raise ValueError(f"the context has {len(context)} turns, but context_speakers has {len(speakers)} names")
    if labelled and label_key(label) in MISSING_LABELS:
        raise ValueError(f"the label is missing ({label!r})")
    return Dialogue(utterance, label, context, speaker, speakers)


def read_dialogues(path: Path, labelled: bool = True, labels: Iterable[str] | None = None) -> dict[int, Dialogue]:
    """The file's dialogues by row number.

    Args:
        path: A `.csv`, `.tsv` or `.jsonl` file, gzipped or not.
        labelled: Whether every row needs a label; if not, labels are ignored.
        labels: The only labels allowed, for a test file.
    """
    readers = {".csv": csv_records, ".tsv": csv_records, ".jsonl": json_records, ".ndjson": json_records}
    reader = readers.get(Path(path.name.removesuffix(".gz")).suffix.lower())
    if reader is None:
        raise InputError(f"{path}: the name must end in {', '.join(readers)}, which says how to read it")
    spellings = {label_key(label): label for label in labels or ()}
    dialogues = {}
    for row, record in reader(path, COLUMNS[:2] if labelled else COLUMNS[:1]):
        try:
            dialogue = as_dialogue(record, labelled)
            if labels is not None and label_key(dialogue.label) not in spellings:
                raise ValueError(f"the label {dialogue.label!r} is not one of {sorted(spellings.values())}")
        except ValueError as error:
            raise InputError(f"{path}, row {row}: {error}") from error
        dialogues[row] = replace(dialogue, label=spellings.setdefault(label_key(dialogue.label), dialogue.label))
    if not dialogues:
        raise InputError(f"{path} has no rows of data")
    return dialogues


def read_training_dialogues(path: Path) -> list[Dialogue]:
    """The file's dialogues, if a classifier can learn from their labels."""
    dialogues = read_dialogues(path)
    counts = Counter(dialogue.label for dialogue in dialogues.values())
    if len(counts) < 2:
        raise InputError(f"{path}: every row has the label {next(iter(counts))!r}, and training needs two kinds")
    for row, dialogue in dialogues.items():
        if counts[dialogue.label] == 1:
            raise InputError(f"{path}, row {row}: no other row has the label {dialogue.label!r}; is it mistyped?")
    return list(dialogues.values())
