"""MELD: 13,708 utterances in 1,432 dialogues from Friends, each with its speaker, emotion and sentiment.

Poria, Hazarika, Majumder, Naik, Cambria and Mihalcea, ACL 2019; https://github.com/declare-lab/MELD. Text only.
"""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from examples.common.cli import InputError
from examples.common.files import parsing, pinned, read_table

SOURCE = "https://raw.githubusercontent.com/declare-lab/MELD/2d2011b409d3ca2d7e94460cd007d434b1d0a102/data/MELD"
FILES = pinned(
    SOURCE,
    {
        "train_sent_emo.csv": "d2fa2d6529cf03cac2989efec05c9b27d8fd2f4c8fc5974c7ae88aa537fa02db",
        "dev_sent_emo.csv": "2e89c6f8aa182d6f62f8c6331aece905ac7273ca4999660bfb5213e1d0370c1c",
        "test_sent_emo.csv": "8d37103938f7067600839fe29d5a114a6cd1bcdafb75bec101e06464c5006888",
    },
)
EMOTIONS = ("neutral", "joy", "surprise", "anger", "sadness", "disgust", "fear")
SENTIMENTS = ("negative", "neutral", "positive")


@dataclass(frozen=True)
class Turn:
    text: str
    speaker: str
    emotion: int  # a position in EMOTIONS
    sentiment: int  # a position in SENTIMENTS


Conversation = list[Turn]


def read_conversations(path: Path) -> list[Conversation]:
    with parsing(path, "MELD's columns and labels"):
        rows = read_table(path, "Dialogue_ID", "Utterance_ID", "Utterance", "Speaker", "Emotion", "Sentiment")
        rows.sort(key=lambda row: (int(row["Dialogue_ID"]), int(row["Utterance_ID"])))
        conversations = [
            [
                Turn(
                    row["Utterance"], row["Speaker"], EMOTIONS.index(row["Emotion"]), SENTIMENTS.index(row["Sentiment"])
                )
                for row in turns
            ]
            for _, turns in groupby(rows, key=lambda row: int(row["Dialogue_ID"]))
        ]
    if not conversations:
        raise InputError(f"{path} has no utterances")
    return conversations


def read_meld(folder: Path | None) -> list[list[Conversation]]:
    """The official training, validation and test conversations, each with its turns in order."""
    return [read_conversations(file.locate(folder)) for file in FILES]
