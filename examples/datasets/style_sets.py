"""Thirteen two-way styles, from six corpora that lie in their own folders under one root.

Hummingbird: Hayati, Kang and Ungar, EMNLP 2021. Stanford Politeness: Danescu-Niculescu-Mizil, Sudhof, Jurafsky,
Leskovec and Potts, ACL 2013. EmoBank: Buechel and Hahn, EACL 2017, CC BY-SA 4.0. The other three have their own
readers. Sentiment comes from CR, because T5 was pretrained on SST-2's labels and MR has the same sentences.
"""

import random
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from examples.common.cli import InputError
from examples.common.files import parsing, pinned, read_table
from examples.datasets.hahackathon import read_hahackathon
from examples.datasets.sarcasm_tweets import read_mmsd2
from examples.datasets.sentences import Sentence, read_sentences

HOST = "https://raw.githubusercontent.com"
HUMMINGBIRD = pinned(
    f"{HOST}/sweetpeach/hummingbird/b94e3739873000432d3f06fe8b5b3360c16a7560/data/hummingbird",
    {
        "politeness.tsv": "40ac2ad650814c1f287908b9117d3a20e54f3ccb2bded944797711455040cc84",
        "sentiment.tsv": "9b72a6d4c8741f207e3c918d6f95853e8b78463853c321176e178dc36041065d",
        "offensive.tsv": "e45f66fb1b3954b9aaa40b09e49e38450076ee288b00e11c6dad2f1380ecc8b8",
        "anger.tsv": "28aff9a2ef7d54046121a0a34e9ef94bc25a92bf9247b3fce30019b27f319163",
        "disgust.tsv": "ba53f394b1bf01bb6d2390acd6759c00684ba1a0286227f75122fe5c8e7cc5db",
        "fear.tsv": "68400fef408a45f22c9df3ad20a846dc23afcdd47c6f74ed03b6716a09401e43",
        "joy.tsv": "c02291634c81eddd14d91267b8247b809852c894b91ffd5c40085686dd6fd8bf",
        "sadness.tsv": "de4056d7deca20acbfc3eea8bab909e2a83489a640111fbd96ab624a4bc4acd7",
    },
)
POLITENESS = pinned(
    f"{HOST}/extendann/Politeness-Detection/a6e82898b3e31ebdcfecdbe789ee2bad77c9096d",
    {
        "wikipedia.annotated.csv": "8eedc1e09b044341d9a43943c72a2ab37add29cf0a0e7629aaec76fbbdc6a8ef",
        "stack-exchange.annotated.csv": "97c642c062d3c4702ef34a0954afab9b6ba520baed7d99b043339d7878076b5c",
    },
)
[EMOBANK] = pinned(
    f"{HOST}/JULIELab/EmoBank/248ce2a43e165a66d31aeaed83cff9641d6654e0/corpus",
    {"emobank.csv": "1ade4a4a453e880c0f39d0536d2b355e8a716e0cf88236c64cdb4d438cf9605b"},
)
# Each style's words for its labels 0 and 1.
STYLES = {
    "politeness": ("rude", "polite"),
    "sentiment": ("negative", "positive"),
    "sarcasm": ("literal", "sarcastic"),
    "humour": ("serious", "funny"),
    "valence": ("unpleasant", "pleasant"),
    "arousal": ("calm", "excited"),
    "dominance": ("weak", "dominant"),
    "offensive": ("harmless", "offensive"),
    "anger": ("neutral", "angry"),
    "disgust": ("neutral", "disgusted"),
    "fear": ("neutral", "afraid"),
    "joy": ("neutral", "happy"),
    "sadness": ("neutral", "sad"),
}

Splits = list[list[Sentence]]  # for training, validation and test


def shuffled(rows: Iterable[Sentence]) -> list[Sentence]:
    """The rows in an order that is the same in every run, and for every style of the same texts."""
    rows = list(rows)
    random.Random(0).shuffle(rows)
    return rows


def divide(rows: list[Sentence]) -> Splits:
    """Splits a corpus that has no official split into 55% for training, 15% for validation and 30% for testing."""
    rows, first, second = shuffled(rows), len(rows) * 55 // 100, len(rows) * 70 // 100
    return [rows[:first], rows[first:second], rows[second:]]


def outer_quartiles(rows: list[tuple[str, float]], scores: list[float]) -> list[Sentence]:
    """The rows in the lowest and the highest quarter of `scores`, labelled 0 and 1."""
    low, high = np.quantile(scores, [0.25, 0.75])
    return [(text, int(score >= high)) for text, score in rows if not low < score < high]


def read_hummingbird(folder: Path | None) -> dict[str, list[tuple[str, float]]]:
    """The same 500 texts for each of eight styles: 1 where the style is present, 0 where not, 0.5 for neutral."""
    styles = {}
    for file in HUMMINGBIRD:
        with parsing(path := file.locate(folder), "the columns orig_text and human_label"):
            table = read_table(path, "orig_text", "human_label")
            rows = [(row["orig_text"].strip(), 1 - float(row["human_label"])) for row in table]
        styles[Path(file.name).stem] = rows
    if len({tuple(text for text, _ in rows) for rows in styles.values()}) > 1:
        raise InputError(f"the eight files in {folder} must list the same texts in the same order")
    return styles


def read_politeness(folder: Path | None) -> Splits:
    rows = []
    for path in (file.locate(folder) for file in POLITENESS):
        with parsing(path, "the columns Request and Normalized Score"):
            table = read_table(path, "Request", "Normalized Score")
            scored = [(row["Request"].strip(), float(row["Normalized Score"])) for row in table]
            rows += outer_quartiles(scored, [score for _, score in scored])
    return divide(rows)


def read_emobank(folder: Path | None) -> dict[str, Splits]:
    styles = {}
    with parsing(path := EMOBANK.locate(folder), "the columns split, V, A, D and text"):
        table = read_table(path, "split", "V", "A", "D", "text")
        for style, column in {"valence": "V", "arousal": "A", "dominance": "D"}.items():
            splits = [
                [(row["text"].strip(), float(row[column])) for row in table if row["split"] == split]
                for split in ("train", "dev", "test")
            ]
            styles[style] = [outer_quartiles(split, [score for _, score in splits[0]]) for split in splits]
    return styles


def without_leaks(styles: dict[str, Splits]) -> dict[str, Splits]:
    """Drops a text from a split if a later split of any style has it. Hummingbird reuses the politeness corpus."""

    def letters(text: str) -> str:
        return re.sub(r"\W", "", text.lower())

    last = {letters(text): part for part in range(3) for splits in styles.values() for text, _ in splits[part]}
    return {
        style: [[row for row in split if last[letters(row[0])] == part] for part, split in enumerate(splits)]
        for style, splits in styles.items()
    }


def read_styles(root: Path | None) -> tuple[dict[str, Splits], dict[str, list[tuple[str, float]]]]:
    """Each style's shuffled splits, and the eight human labels of the Hummingbird texts that are held out for test."""

    def folder(name: str) -> Path | None:
        if root is not None and not (root / name).is_dir():
            raise InputError(f"{root} has no folder {name}: pass --data the folder that holds all the data sets")
        return None if root is None else root / name

    human = read_hummingbird(folder("hummingbird"))
    styles = {
        "politeness": read_politeness(folder("stanford_politeness")),
        "sentiment": divide(read_sentences("cr", folder("cr"))[0]),
        "sarcasm": [[(tweet.text, tweet.label) for tweet in split] for split in read_mmsd2(folder("mmsd2"))],
        "humour": read_hahackathon(folder("hahackathon")),
        **read_emobank(folder("emobank")),
    }
    styles |= {
        style: divide([(text, int(label)) for text, label in rows])
        for style, rows in human.items()
        if style not in styles
    }
    styles = without_leaks({style: list(map(shuffled, styles[style])) for style in STYLES})
    held_out = {text for text, _ in styles["joy"][2]}
    return styles, {style: [row for row in rows if row[0] in held_out] for style, rows in human.items()}
