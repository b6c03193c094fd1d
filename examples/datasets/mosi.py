"""CMU-MOSI: 2,199 opinions from 93 videos, each with text, vision and audio, and a sentiment.

Corpus: Zadeh, Zellers, Pincus and Morency, 2016. Utterance features: Poria, Cambria, Hazarika, Majumder, Zadeh and
Morency, ACL 2017; https://github.com/declare-lab/contextual-utterance-level-multimodal-sentiment-analysis.

The text and vision features come from networks that behave as if fitted to the labels of the release's 1,447 training
utterances. So no other split is fair, and a validation set cut from the training part is nearly always right whatever
the model. `rehearsal` makes one that is not.
"""

import io
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from examples.common.cli import InputError, composed, refusing
from examples.common.files import DataFile, read_rows, read_text, read_zip

SOURCE = (
    "https://raw.githubusercontent.com/declare-lab/contextual-utterance-level-multimodal-sentiment-analysis"
    "/3874cf25a7fbda75df27ee65b297afa781d7f32c/data"
)
FILES = {
    name: DataFile(name, f"{SOURCE}/{name}", sha256)
    for name, sha256 in {
        "transcripts.csv": "e7689e6d70720addd2a6b316419d245a68839c32b014ff426c406063ee777466",
        "text_train.csv": "73770b6302ad0f7a51f4eddcae6788efde4d0b6802e09f78249d5b538d1c1d67",
        "text_test.csv": "f3b735070bf07ceff7a6ef6c8f4c32757e988de484e35bd6d38b2aecef851a59",
        "text/text_train0.csv": "cc327045db6cc361a08b4037b97bb24de4ddb5efb381468c4835cc4a60674668",
        "text/text_test0.csv": "a343e22272919d1384c2075dbcdd5fef5aa9f9366b0552a83f7c3147b64b047a",
        "audio/audio_train0.csv": "5435398a54664e7b00304587dc59ae84a438852be033c2a2fba779588624a2a1",
        "audio/audio_test0.csv": "ddd17eeefd3d951d51d4e2ef8a0d132652d8161e1886f71eb7262b7a14bffff6",
        "video/video_train0.csv": "b6efc0413132d627efd06f67f1706830e775e90af9a75696f535c48dbc73f12f",
        "video/video_test0.csv": "cab836253d81100f59d533fa2ff65cd53c486be3ec9fd82203c5e25a7a77265f",
    }.items()
}
MODALITIES = ("text", "video", "audio")


@dataclass(frozen=True)
class Utterances:
    """One row for each utterance. A video's rows are adjacent, in the order in which they were spoken."""

    texts: list[str]
    videos: Tensor  # [N], a number for each video
    features: tuple[Tensor, ...]  # [N, F] for each of MODALITIES, standardised on the training rows
    labels: Tensor  # [N], 1 for a score of zero or more
    train: Tensor  # row numbers
    test: Tensor

    def neighbours(self, rows: Tensor, reach: int) -> tuple[Tensor, Tensor]:
        """The rows up to `reach` before and after each, [B, 2 * reach + 1], and a mask of those in its video."""
        around = rows[:, None] + torch.arange(-reach, reach + 1)
        inside = around.clamp(0, len(self.labels) - 1)
        mask = (inside == around) & (self.videos[inside] == self.videos[rows, None])
        return torch.where(mask, inside, rows[:, None]), mask


@dataclass(frozen=True)
class Segments:
    """Utterances word by word, padded with zeros to the longest."""

    vocabulary: list[str]  # its first entry is the padding
    words: Tensor  # [N, L], positions in the vocabulary
    video: Tensor  # [N, L, F]
    audio: Tensor  # [N, L, F]
    scores: Tensor  # [N], from -3 to 3
    videos: Tensor  # [N], a number for each video

    @property
    def mask(self) -> Tensor:
        return self.words != 0

    @property
    def labels(self) -> Tensor:
        return (self.scores >= 0).long()


def standardised(features: Tensor, train: Tensor) -> Tensor:
    """Columns of mean zero and deviation one on the training rows; those that are constant there become zero."""
    deviation, mean = torch.std_mean(features[train], 0, correction=0)
    return torch.where(deviation > 0, (features - mean) / deviation, 0).float()


def number_videos(names: list[str]) -> Tensor:
    return torch.from_numpy(np.unique([*map(composed, names)], return_inverse=True)[1])


def read_numbers(path: Path) -> Tensor:
    try:
        table = np.loadtxt(io.StringIO(read_text(path)), delimiter=",", quotechar='"', ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} is not a table of numbers: {error}") from error
    if not table.size or not np.isfinite(table).all():
        raise InputError(f"{path} is empty or holds a number that is not finite")
    return torch.from_numpy(table)


def read_utterances(folder: Path | None) -> Utterances:
    """The utterance features, with their own split by video: 1,447 for training and 752 for testing."""
    path = FILES["transcripts.csv"].locate(folder)
    try:
        names, texts, _, classes = zip(*(cells for _, cells in read_rows(path)), strict=True)
        clips = [(video, int(clip)) for video, clip in (name.rsplit("_", 1) for name in names)]
        labels = torch.tensor([int(label) for label in classes])
    except ValueError as error:
        raise InputError(f"{path} is not MOSI's transcripts (id, text, video, label): {error}") from error
    train, test = (read_numbers(FILES[f"text_{part}.csv"].locate(folder))[:, 0].long() for part in ("train", "test"))
    if sorted(torch.cat([train, test]).tolist()) != list(range(len(names))):
        raise InputError(f"text_train.csv and text_test.csv must list each of the {len(names)} rows of {path} once")
    order = torch.tensor(sorted(range(len(clips)), key=clips.__getitem__))  # the file has clip 10 before clip 2
    features = []
    for modality in MODALITIES:
        tables: list[Tensor] = []
        for part, rows in (("train", train), ("test", test)):
            source = FILES[f"{modality}/{modality}_{part}0.csv"].locate(folder)
            tables.append(read_numbers(source))
            if tables[-1][:, -1].tolist() != labels[rows].tolist() or tables[-1].shape[1] != tables[0].shape[1]:
                raise InputError(f"{source} does not match {path}: its rows, columns or labels differ")
        in_file_order = torch.cat(tables)[torch.cat([train, test]).argsort(), :-1]
        features.append(standardised(in_file_order, train)[order])
    place = order.argsort()
    videos = number_videos([video for video, _ in clips])
    splits = place[train].sort().values, place[test].sort().values
    return Utterances([texts[row] for row in order], videos[order], tuple(features), labels[order], *splits)


def overfitted_features(inputs: Tensor, labels: Tensor, train: Tensor, width: int) -> Tensor:
    """The hidden layer of a small net that is trained until it has memorised the rows `train`."""
    net = nn.Sequential(nn.Linear(inputs.shape[1], width), nn.Tanh(), nn.Linear(width, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
    seen = inputs[train]
    for _ in range(200):
        logits = net(seen)
        if (logits.argmax(1) == labels[train]).float().mean() >= 0.99:
            break
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[train]).backward()
        optimizer.step()
    return standardised(net[:2](inputs).detach(), train)


def rehearsal(data: Utterances, fold: int, folds: int) -> Utterances:
    """A substitute data set for tuning hyperparameters, whose `test` is one fold of the training videos.

    Like the release, it leaks the training labels, but not those of that fold. Its text and vision features are fitted
    to the other folds' labels: text from the words, and vision from the audio, since there are no raw frames.
    """
    held_out = data.videos[data.train].unique(return_inverse=True)[1] % folds == fold
    train, test = data.train[~held_out], data.train[held_out]
    vectorizer = TfidfVectorizer().fit([data.texts[row] for row in train])
    words = torch.from_numpy(vectorizer.transform(data.texts).toarray()).float()
    text, video, audio = data.features
    text = overfitted_features(words, data.labels, train, text.shape[1])
    video = overfitted_features(audio, data.labels, train, video.shape[1])
    return replace(data, features=(text, video, audio), train=train, test=test)


def read_word_aligned(path: Path) -> Segments:
    """Read an `.npz` of word-aligned features.

    It holds `segment` (such as "VIDEO[3]"), `label` (the score) and `length` for each utterance, and `words`, `visual`
    and `acoustic` for all their words, end to end.
    """
    with refusing(f"{path} is not a file of word-aligned features"):
        members = read_zip(path).items()
        file = {name[:-4]: np.load(io.BytesIO(content)) for name, content in members if name.endswith(".npy")}
        lengths, scores = file["length"].tolist(), torch.from_numpy(file["label"]).float()
        videos = number_videos([name.rsplit("[", 1)[0] for name in file["segment"].tolist()])
        vocabulary, ids = np.unique(file["words"], return_inverse=True)
        columns = [ids + 1, file["visual"].astype(np.float32), file["acoustic"].astype(np.float32)]
        words, video, audio = (pad_sequence([*torch.from_numpy(x).split(lengths)], batch_first=True) for x in columns)
    if not len(lengths) == len(scores) == len(videos) or (scores.ndim, video.ndim, audio.ndim) != (1, 3, 3):
        raise InputError(f"{path} must have one segment, label and length an utterance, and one feature row a word")
    if not all(values.isfinite().all() for values in (scores, video, audio)):
        raise InputError(f"{path} holds a number that is not finite")
    return Segments(["", *vocabulary.tolist()], words, video, audio, scores, videos)
