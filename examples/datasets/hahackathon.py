"""HaHackathon, SemEval 2021 Task 7: 10,000 short texts, 62% of them humorous. Some are offensive.

Meaney, Wilson, Chiruzzo, Lopez and Magdy, SemEval 2021. The links are to participants' copies.
"""

from pathlib import Path

from examples.common.files import parsing, pinned, read_table

HOST = "https://raw.githubusercontent.com"
FILES = pinned(
    f"{HOST}/Smolky/hahackathon-2021/8d524f727d5845ccdb01b24020ebc17dc9168fca/datasets",
    {"hahackathon_train.csv": "e6da12a5d14f0bebfa336ab8014067c3a3d435eae5f45ea8004d862cb5065937"},
) + pinned(
    f"{HOST}/Ilovecodingforever/EECS-487-Humor-Classification/48a4cf795009b0f07a455019b7d60134884aa63e",
    {
        "dev.csv": "7c9eb3881ca77a576cd52545b8e26c0d2f28aa1b89d59f57b7420703a0016056",
        "gold-test-27446.csv": "753b068c82fb1783695467b88b63522c569d8ce01ca837f6407ed838d02fb1ab",
    },
)


def read_jokes(path: Path) -> list[tuple[str, int]]:
    with parsing(path, "the columns text and is_humor (0 or 1)"):
        rows = read_table(path, "text", "is_humor")
        return [(row["text"].strip(), ("0", "1").index(row["is_humor"])) for row in rows]


def read_hahackathon(folder: Path | None) -> list[list[tuple[str, int]]]:
    """The official training, validation and test texts, each with 1 if it is humorous."""
    return [read_jokes(file.locate(folder)) for file in FILES]
