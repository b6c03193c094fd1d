"""The Reddit part of the FigLang 2020 shared task: 6,200 responses, half of them sarcastic, with their context.

Ghosh, Vajpayee and Muresan, FigLang 2020; https://github.com/EducationalTestingService/sarcasm.
"""

import json
from pathlib import Path

from examples.common.files import parsing, pinned, read_text
from examples.datasets.dialogues import Dialogue, Fold
from examples.datasets.user_files import as_texts

SOURCE = "https://raw.githubusercontent.com/EducationalTestingService/sarcasm/a3cf26d81909cc4801b2fd77faf3287ec9e7372d"
REDDIT = pinned(
    f"{SOURCE}/reddit",
    {
        "sarcasm_detection_shared_task_reddit_training.jsonl": (
            "aa69ff5a809e63b3336fa297dbfbd1d8f884c27dd68001b0633c128ad5f07059"
        ),
        "sarcasm_detection_shared_task_reddit_testing.jsonl": (
            "401a451af95f89c402c48a83c66034c2c8931aade35a73b2907d03f0efbffb95"
        ),
    },
)
LABELS = {"SARCASM": "sarcastic", "NOT_SARCASM": "not sarcastic"}


def read_responses(path: Path) -> list[Dialogue]:
    with parsing(path, "the shared task's JSON lines"):
        rows = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        return [Dialogue(row["response"], LABELS[row["label"]], as_texts(row["context"], "context")) for row in rows]


def read_reddit(folder: Path | None) -> tuple[list[Dialogue], list[Fold]]:
    """The responses, and the task's one split. Its training rows are sorted by label."""
    train, test = (read_responses(file.locate(folder)) for file in REDDIT)
    rows = list(range(len(train) + len(test)))
    return train + test, [(rows[: len(train)], rows[len(train) :])]
