"""The six sentence classification sets of QPDN's paper, in its authors' copies; https://github.com/wabyking/qnn.

TREC: Li and Roth, COLING 2002. MR and SUBJ: Pang and Lee, ACL 2005 and 2004. CR: Hu and Liu, KDD 2004. MPQA: Wiebe,
Wilson and Cardie, 2005. SST-2: Socher, Perelygin, Wu, Chuang, Manning, Ng and Potts, EMNLP 2013.
"""

from pathlib import Path

from examples.common.cli import InputError, composed
from examples.common.files import DataFile, read_text

SOURCE = "https://raw.githubusercontent.com/wabyking/qnn/77f549372d4371e7f2d52e77bc18df5096dd4779/data"
FILES = {
    "trec": {
        "TREC/train_5500.label": "8bd6e79493f43bbd22c364587366a1dced54e1e31259eaa92721a0f526031116",
        "TREC/TREC_10.label": "86ad53c8fc9d397ab2f4be7c967d8efb470b260140557d3e57afad69d1b88b76",
    },
    "mr": {
        "MR/rt-polarity.pos": "34e5b0da2d491e46b700b00afe735aaae0962bcfe4f7f22b2d8077e714fa370f",
        "MR/rt-polarity.neg": "c4ac36eaa8adc8ee31c31f69594bfbe68d83ef5b6db53f1f19b28c0be52f3999",
    },
    "cr": {
        "CR/custrev.pos": "91a20a4ffeb5d38a39a4087bb247e16538aff21e7d621ae59738379f39f21732",
        "CR/custrev.neg": "ec94532766f6f962094841ab3bee2ad6f232f996c3756825a91e78bcc294750f",
    },
    "mpqa": {
        "MPQA/mpqa.pos": "7487dbb74c77383e60b292845495163a9e21fb70a4fdacdda933413e43163f0d",
        "MPQA/mpqa.neg": "8da6e035fa4cea02f0555091096b29a6b3995ff0adf41fad25008dcee066b79e",
    },
    "subj": {
        "SUBJ/subj.subjective": "274c2ffe59c204dc4df779848561786f59a98cc20dda3cfdd7d9f76a4f730710",
        "SUBJ/subj.objective": "d8ccd43f1674f1c17e4ab717564e3561cfb719b0db4cfb19e5677427c68ff8a1",
    },
    "sst2": {
        "SST/Binary/sentiment-train": "10a92a297ec38e262386e5a2713b4bc70e5d18ced88b7f54bd171a26e5b34ab5",
        "SST/Binary/sentiment-dev": "9a6c7403b71a9b762158387afe4431253ae10cdfb2319b5275289f3766f48291",
        "SST/Binary/sentiment-test": "4fefd1cd67526cf87ebc7fafc3afc21cc7cfa6ae53b45e74f77f9456e3c62752",
    },
}
QUESTION_CLASSES = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM")

Sentence = tuple[str, int]  # the text and its class


def locate(files: dict[str, str], folder: Path | None) -> list[Path]:
    """Finds or downloads the files, which are given as a map from their paths under SOURCE to their hashes."""
    return [DataFile(Path(path).name, f"{SOURCE}/{path}", sha256).locate(folder) for path, sha256 in files.items()]


def numbered_lines(path: Path, encoding: str = "utf-8-sig") -> list[tuple[int, str]]:
    """The lines that are not blank."""
    text = composed(read_text(path, encoding))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty")
    return lines


def read_labelled(path: Path, trec: bool) -> list[Sentence]:
    sentences = []
    for number, line in numbered_lines(path, "latin-1" if trec else "utf-8-sig"):
        try:
            if trec:
                label, text = line.split(" ", 1)
                sentences.append((text.strip(), QUESTION_CLASSES.index(label.split(":")[0])))
            else:
                text, label = line.split("\t")
                sentences.append((text.strip(), ("0", "1").index(label.strip())))
        except ValueError as error:
            form = "CLASS:subclass, a space and the question" if trec else "the text, a tab and 0 or 1"
            raise InputError(f"{path}, line {number}: expected {form}") from error
    return sentences


def read_sentences(name: str, folder: Path | None) -> list[list[Sentence]]:
    """The official parts: training and test for TREC; training, validation and test for SST-2; else one, unsplit."""
    paths = locate(FILES[name], folder)
    if name in ("trec", "sst2"):
        return [read_labelled(path, name == "trec") for path in paths]
    return [
        [(line.strip(), label) for label, path in zip((1, 0), paths, strict=True) for _, line in numbered_lines(path)]
    ]
