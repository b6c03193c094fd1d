"""MVSA-Single: tweets with one image each, labelled for sentiment. Niu, Zhu, Pang and El Saddik, MMM 2016.

It has no pinned link and no official split. The folder holds `train.txt` (columns `guid` and `tag`) and `data.zip`
(`data/GUID.txt` and `data/GUID.jpg`).
"""

from dataclasses import dataclass
from pathlib import Path

from examples.common.cli import InputError, refusing
from examples.common.files import DataFile, parsing, read_table, read_zip
from examples.datasets.meld import SENTIMENTS


@dataclass(frozen=True)
class Post:
    text: str
    image: bytes  # the JPEG file
    sentiment: int  # a position in SENTIMENTS


def read_mvsa(folder: Path | None) -> list[Post]:
    """The posts that `train.txt` lists, in its order."""
    labels, archive = DataFile("train.txt").locate(folder), DataFile("data.zip").locate(folder)
    with parsing(labels, f"the columns guid and tag, one of {SENTIMENTS}"):
        rows = [(row["guid"], SENTIMENTS.index(row["tag"])) for row in read_table(labels, "guid", "tag")]
    if not rows:
        raise InputError(f"{labels} lists no posts")
    with refusing(f"cannot read the posts of {labels} from {archive}"):
        files = read_zip(archive)
        # A quarter of the published texts hold bytes that are not UTF-8.
        texts = [files[f"data/{guid}.txt"].decode(errors="replace").strip() for guid, _ in rows]
        return [Post(text, files[f"data/{guid}.jpg"], tag) for text, (guid, tag) in zip(texts, rows, strict=True)]
