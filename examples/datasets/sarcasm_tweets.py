"""24,635 tweets labelled for sarcasm, in two editions. Five predicted attribute words stand in for each image.

Cai, Cai and Wan, ACL 2019; https://github.com/headacheboy/data-of-multimodal-sarcasm-detection.
MMSD2.0, without hashtags and relabelled: Qin, Huang, Chen, Cai and others, Findings of ACL 2023.
"""

import ast
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from examples.common.cli import InputError
from examples.common.files import parsing, pinned, read_text

HOST = "https://raw.githubusercontent.com"
SOURCE = f"{HOST}/headacheboy/data-of-multimodal-sarcasm-detection/f42b16510208624d91fa545ca9bb64c6335f971e"
CAI = pinned(
    f"{SOURCE}/text",
    {
        "train.txt": "4621567e231fe453686be4a0a030265e8f0a999e0e1b8c6b0a9fe8ee84e24f57",
        "valid2.txt": "ce3136f550cb6293e4455db07fa6f9e4d3cf29e9e17a1e5c3c2759241e842c76",
        "test2.txt": "3908a8c3c170921e6fc81bef9b404965091364792aa4b2c54b486e4b74893f56",
    },
)
[ATTRIBUTES] = pinned(
    f"{SOURCE}/extract", {"extract_all": "9cb5e4d5bb1e206b34c025417d2c3b57420a510f9b14bc0f5125293616b42830"}
)
MMSD2 = pinned(
    f"{HOST}/JoeYing1019/MMSD2.0/1627811f7a1e0acedce5b9df8b58919d86dd638e/data/text_json_final",
    {
        "train.json": "5e392d6e22c5cc62ac3c00dbab6d63825b676c0b5e5bf2980b3a2b80c365c3ba",
        "valid.json": "2029f3a9975959344f294292f2417a3b7e8d705eabd2e9f006f53ba343eb141a",
        "test.json": "4c0a16e064c7e3970e0620d8590c709c1fac11be17cfb7bf8a381bfcddda09ea",
    },
)
# The authors drop the tweets that hold one of these words, which give the label away.
GIVEAWAYS = {
    *("exgag", "sarcasm", "sarcastic", "reposting", "<url>"),
    *("joke", "humour", "humor", "jokes", "irony", "ironic"),
}


@dataclass(frozen=True)
class Tweet:
    id: str
    text: str
    label: int


def read_lists(path: Path) -> list[list[Any]]:
    return [ast.literal_eval(line.strip()) for line in read_text(path).split("\n") if line.strip()]


def read_cai(folder: Path | None) -> list[list[Tweet]]:
    """The official training, validation and test tweets, with the label 1 for sarcasm."""
    splits = []
    for path in (file.locate(folder) for file in CAI):
        with parsing(path, "one list [id, text, label 0 or 1] a line"):
            # Where there are two labels, the last is the human one.
            tweets = [Tweet(str(key), text, (0, 1).index(labels[-1])) for key, text, *labels in read_lists(path)]
            splits.append([tweet for tweet in tweets if GIVEAWAYS.isdisjoint(tweet.text.split())])
    return splits


def read_mmsd2(folder: Path | None) -> list[list[Tweet]]:
    """Like `read_cai`, for the cleaned edition."""
    splits = []
    for path in (file.locate(folder) for file in MMSD2):
        with parsing(path, "a JSON array of objects with image_id, text and label (0 or 1)"):
            rows = json.loads(read_text(path))
            splits.append(
                [Tweet(str(row["image_id"]), row["text"].strip(), (0, 1).index(row["label"])) for row in rows]
            )
    return splits


def read_attributes(folder: Path | None, tweets: list[Tweet]) -> list[str]:
    """The attribute words of each tweet's image. MMSD2.0 has none, so a sibling folder `cai2019` is tried too."""
    beside = None if folder is None else ATTRIBUTES.find(folder.resolve().parent / "cai2019")
    path = ATTRIBUTES.find(folder) or beside or ATTRIBUTES.locate(folder)
    with parsing(path, "one list [id, word, word, ...] a line"):
        words = {str(key): " ".join(attributes) for key, *attributes in read_lists(path)}
    if missing := [tweet.id for tweet in tweets if tweet.id not in words]:
        raise InputError(f"{path} has no attribute words for {len(missing)} tweets, such as {missing[0]}")
    return [words[tweet.id] for tweet in tweets]
