"""DailyDialog: 13,118 written dialogues between two speakers, with an emotion for each turn; 83% are neutral.

Li, Su, Shen, Li, Cao and Niu, IJCNLP 2017. The links are to a third-party copy of the authors' three archives.
"""

from pathlib import Path

from examples.common.cli import InputError
from examples.common.files import parsing, pinned, read_zip
from examples.datasets.meld import EMOTIONS, SENTIMENTS, Conversation, Turn

FILES = pinned(
    "https://raw.githubusercontent.com/Ls-Dai/Deep-Reinforcement-Learning-for-Dialogue-Generation-in-PyTorch"
    "/bae51b16e3e8c0ce4ffd70b75ecfc40fbeb8e7ee/data",
    {
        "train.zip": "6191257f8250da0e045bfd1d017645e15b2358df975ec4c5c431a5a1f99662a4",
        "validation.zip": "f068cf7526a56ab5f26e99b74ce9edbc2766f7b060a3c6cef035920b0dd28153",
        "test.zip": "5f9526a5ce4b8af4ca237aa3ff38cbf03becbc596c70b0974d7f5f9af2ea0615",
    },
)
# The corpus's label numbers, as positions in MELD's list of the same seven emotions.
LABELS = {
    str(number): EMOTIONS.index(name)
    for number, name in enumerate(("neutral", "anger", "disgust", "fear", "joy", "sadness", "surprise"))
}
UNLABELLED = SENTIMENTS.index("neutral")  # the corpus has no sentiments


def read_archive(path: Path, split: str) -> list[Conversation]:
    files = read_zip(path)
    with parsing(path, f"{split}/dialogues_{split}.txt and its emotions"):
        texts, labels = (
            files[f"{split}/dialogues_{part}{split}.txt"].decode().strip().split("\n") for part in ("", "emotion_")
        )
        dialogues = [
            (text.split("__eou__")[:-1], emotions.split()) for text, emotions in zip(texts, labels, strict=True)
        ]
        conversations = [
            [Turn(text.strip(), "AB"[t % 2], LABELS[emotions[t]], UNLABELLED) for t, text in enumerate(turns)]
            for turns, emotions in dialogues
            # One training dialogue lacks a label, and it is not known for which turn.
            if turns and len(turns) == len(emotions)
        ]
    if not conversations:
        raise InputError(f"{path} has no dialogue with one emotion for each turn")
    return conversations


def read_dailydialog(folder: Path | None) -> list[list[Conversation]]:
    """The official training, validation and test conversations. The two speakers take turns."""
    return [read_archive(file.locate(folder), Path(file.name).stem) for file in FILES]
