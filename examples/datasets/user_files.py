"""A user's own dialogues, from a CSV or JSON-lines file."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from examples.common.cli import InputError, composed
from examples.common.files import COMMENT, format_suffix, read_text, read_with_header
from examples.datasets.dialogues import Dialogue

COLUMNS = ("utterance", "label", "context", "speaker", "context_speakers")
SYNONYMS = {"text": "utterance"}
MISSING_LABELS = {"", "nan", "na", "n/a", "#n/a", "null"}  # as pandas, R and spreadsheets write an empty cell
Record = dict[str, Any]

# Lists as JSON, Python, NumPy and pandas print them. "[laughs] Sure." and "[...]" are turns, not lists.
STRING = r"""u?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
MISSING = ("nan", "NaN", "None", "null", "<NA>")
BARE = "|".join([*MISSING, r"-?\d+(?:\.\d*)?"])
ENTRY = re.compile(rf"(?:np\.\w+\()?({STRING}|{BARE}|\.\.\.)\)?(?:[\s,]+|$)")
LIST = re.compile(
    r"""<\w+Array>|(?:\[\s*|array\()*\[\s*(?:[bu]?["']|]|np\.\w+\()"""  # an array's name, or a first string
    rf"""|\[\s*(?:{BARE})(?:[\s,]+(?:{BARE}|\.\.\.))*(?:\s*]$|[\s,]+["'])"""  # numbers or missing values first
    rf"|\({STRING},(?: {STRING},?)*\)$"  # a tuple
    r"|\[[‘’“”].*[‘’“”\"']]$"  # a list whose quotes an editor has curled
)


def column_key(name: str) -> str:
    """The column that a name stands for, however it is cased or spaced."""
    column = re.sub(r"[\s-]+", "_", name.strip().casefold())
    return SYNONYMS.get(column, column)


def known_columns(fields: Iterable[tuple[str, Any]], where: str, required: Sequence[str]) -> Record:
    """The fields that are in `COLUMNS`."""
    record: Record = {}
    fields = list(fields)
    for name, value in fields:
        if (column := column_key(name)) in record:
            raise InputError(f"{where}: two columns mean {column!r}; rename or remove one")
        if column in COLUMNS:
            record[column] = value
    for column in required:
        if column not in record:
            raise InputError(f"{where}: no column {column!r} among the names {[name for name, _ in fields][:20]}")
    return record


def csv_records(path: Path, required: Sequence[str]) -> Iterator[tuple[int, Record]]:
    for position, (row, fields) in enumerate(read_with_header(path, required, column_key)):
        record = known_columns(fields, f"{path}, the header in row {row}", required)
        if position:
            yield row, record


def json_records(path: Path, required: Sequence[str]) -> Iterator[tuple[int, Record]]:
    for row, line in enumerate(read_text(path).split("\n"), 1):  # splitlines would also cut at U+2028 inside a text
        if line.strip() and not COMMENT.match(line):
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
    return composed(str(value).strip())


def parse_list(text: str, column: str) -> list[Any]:
    """Parses a printed list entry by entry. NumPy prints no commas, so Python's parser would join the strings."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    inner = text[1:-1].strip()
    if text[0] + text[-1] in ("[]", "()") and not ENTRY.sub("", inner):
        entries = ENTRY.findall(inner)
        if "..." in entries:
            raise ValueError(f"{column} was shortened with '...' when it was saved; save it whole, with .tolist()")
        with suppress(ValueError, SyntaxError):
            return [None if entry in MISSING else ast.literal_eval(entry) for entry in entries]
    raise ValueError(f"{column} starts like a list but is not a plain list of texts; save an array with .tolist()")


def as_texts(value: Any, column: str) -> tuple[str, ...]:
    """A list, a list written out as JSON, Python or NumPy does, or a text with one entry on each line."""
    if not isinstance(value, list):
        text = as_text(value, column)
        value = parse_list(text, column) if LIST.match(text) else [*filter(str.strip, text.splitlines())]
    return tuple(as_text(entry, f"each entry of {column}") for entry in value)


def label_key(label: str) -> str:
    """Normalises a label, since spreadsheets and pandas turn true into TRUE and 1 into 1.0."""
    return composed(re.sub(r"^(-?\d+)\.0+$", r"\1", label).casefold())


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
    reader = readers.get(format_suffix(path))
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
    """The file's dialogues. It refuses labels from which a classifier cannot learn."""
    dialogues = read_dialogues(path)
    counts = Counter(dialogue.label for dialogue in dialogues.values())
    if len(counts) < 2:
        raise InputError(f"{path}: every row has the label {next(iter(counts))!r}, and training needs two kinds")
    for row, dialogue in dialogues.items():
        if counts[dialogue.label] == 1:
            raise InputError(f"{path}, row {row}: no other row has the label {dialogue.label!r}; is it mistyped?")
    return list(dialogues.values())
