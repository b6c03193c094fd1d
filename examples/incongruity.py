"""Detect sarcasm from a tweet's incongruity with its image and its hashtags (Pan et al., Findings of EMNLP 2020).

The text queries the image through three cross-attention blocks, and picks among the hashtags by co-attention. The
encoders are frozen, where the paper tunes two BERTs. The sarcasm sets come without pictures, so five predicted
attribute words stand for each unless you pass --images. MVSA-Single has real pictures, with labels for sentiment.

--quantum replaces the co-attention's affinity tanh(h W t) with the overlap of two states, |<h|t>|^2.
"""

import json
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor, nn

import qlayers.functional as F
from examples.common.cli import InputError, launch, make_parser, positive
from examples.common.features import TextEncoder, TokenFeatures
from examples.common.files import DataFile, parsing, read_text
from examples.common.folds import consecutive
from examples.common.images import image_regions
from examples.common.linear import fit_linear
from examples.common.options import SMALL_ENCODER, thinned
from examples.common.report import Metrics, classification_metrics, majority_metrics, publish
from examples.common.training import Batch, Schedule, Split, Trainer
from examples.datasets.mvsa import read_mvsa
from examples.datasets.sarcasm_tweets import MMSD2, Tweet, read_attributes, read_cai, read_mmsd2

HASHTAG = re.compile(r"# ?(\w+)")  # the sarcasm tweets are tokenised, as "# word"
DROPOUT = 0.2


class CrossAttention(nn.Module):
    """A Transformer block whose queries come from the text, and whose keys and values come from the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.dense = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(DROPOUT)

    def forward(self, text: Tensor, image: Tensor, mask: Tensor) -> Tensor:
        seen, _ = self.attention(text, image, image, key_padding_mask=~mask, need_weights=False)
        text = self.first_norm(text + self.dropout(seen))
        return self.second_norm(text + self.dropout(self.dense(text)))


class Bilinear(nn.Module):
    """C = tanh(H W Tᵀ), `[B, N, M]`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w = nn.Linear(width, width, bias=False)

    def forward(self, text: Tensor, tags: Tensor) -> Tensor:
        return torch.tanh(text @ self.w(tags).mT)


class Overlap(nn.Module):
    """C = s |⟨h|W t⟩|², reading pairs of features as complex numbers. s is learned, since overlaps are small."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w, self.scale = nn.Linear(width, width, bias=False), nn.Parameter(torch.tensor(10.0))

    def forward(self, text: Tensor, tags: Tensor) -> Tensor:
        h, t = (torch.complex(*x.chunk(2, -1)) for x in (text, self.w(tags)))
        return self.scale * F.overlap(h[:, :, None], t[:, None])


class Incongruity(nn.Module):
    def __init__(self, text_dim: int, image_dim: int, classes: int, quantum: bool, width: int = 128) -> None:
        super().__init__()
        self.text, self.image, self.tags = (nn.Linear(dim, width) for dim in (text_dim, image_dim, text_dim))
        self.blocks = nn.ModuleList(CrossAttention(width) for _ in range(3))
        self.affinity = Overlap(width) if quantum else Bilinear(width)
        self.classify = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(2 * width, classes))

    def co_attend(self, h: Tensor, h_mask: Tensor, t: Tensor, t_mask: Tensor) -> Tensor:
        """H_T = a T, with a = softmax(max of C over the text's positions)."""
        a = F.masked_softmax(F.masked_max(self.affinity(h, t), h_mask), t_mask)
        return (a[:, :, None] * t).sum(1)

    def forward(
        self, text: Tensor, text_mask: Tensor, image: Tensor, image_mask: Tensor, tags: Tensor, tags_mask: Tensor
    ) -> Tensor:
        h, g, t = self.text(text), self.image(image), self.tags(tags)
        h_g = h[:, :1]  # only [CLS] is read, and no block mixes the text's positions
        for block in self.blocks:
            h_g = block(h_g, g, image_mask)
        return self.classify(torch.cat([h_g[:, 0], self.co_attend(h, text_mask, t, tags_mask)], 1))


def read_tweets(args: Namespace) -> tuple[list[list[Tweet]], dict[str, bytes]]:
    """The training, validation and test tweets, and the pictures that the data set itself has, by id."""
    if args.dataset != "mvsa_single":
        return (read_mmsd2 if args.dataset == "mmsd2" else read_cai)(args.data), {}
    posts = list({post.text: post for post in read_mvsa(args.data)}.values())  # a repeat could leak across splits
    tweets = [Tweet(str(row), post.text, post.sentiment) for row, post in enumerate(posts)]
    splits = [[tweet for row, tweet in enumerate(tweets) if row % 10 in part] for part in (range(7), [7], [8, 9])]
    return splits, {str(row): post.image for row, post in enumerate(posts)}


def read_pictures(folder: Path, tweets: list[Tweet]) -> list[bytes]:
    try:
        return [(folder / f"{tweet.id}.jpg").read_bytes() for tweet in tweets]
    except OSError as error:
        raise InputError(f"--images needs a file ID.jpg for every tweet: {error}") from error


def read_image_text(path: Path, tweets: list[Tweet]) -> list[str]:
    with parsing(path, "a JSON object from tweet ids to the text in their images"):
        texts = {key: text.strip() for key, text in json.loads(read_text(path)).items()}
    if not any(tweet.id in texts for tweet in tweets):
        raise InputError(f"{path} names none of the tweets, whose ids look like {tweets[0].id}")
    return [texts.get(tweet.id, "") for tweet in tweets]


def encode(args: Namespace, tweets: list[Tweet], own: dict[str, bytes], device: torch.device) -> list[TokenFeatures]:
    """The features of each tweet's text, image and hashtags. With no hashtags, the encoder's special tokens remain."""
    pictures = read_pictures(args.images, tweets) if args.images else [own[tweet.id] for tweet in tweets if own]
    attributes = [] if pictures else read_attributes(args.data, tweets)
    if args.image_text:
        tags = read_image_text(args.image_text, tweets)
    else:
        tags = [" ".join(HASHTAG.findall(tweet.text)) for tweet in tweets]
    encoder = TextEncoder(args.encoder, device, max_length=75)
    text = encoder([tweet.text for tweet in tweets])
    if pictures:
        regions = image_regions(pictures, device)
        vectors, offsets = regions.flatten(0, 1), torch.arange(len(tweets) + 1) * regions.shape[1]
        image = TokenFeatures(vectors, torch.zeros(len(vectors), dtype=torch.long), offsets)
    else:
        image = encoder(attributes)
    encoder.max_length = 32 if args.image_text else 12  # the paper's ten hashtag tokens, plus two special ones
    return [text, image, encoder(tags)]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = make_parser("incongruity", __doc__)
    parser.add_argument("--quantum", action="store_true", help="use the overlap of states as the affinity")
    parser.add_argument("--dataset", choices=["cai2019", "mmsd2", "mvsa_single"], help="(default: the one in --data)")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the tweets' pictures, as ID.jpg")
    parser.add_argument(
        "--image-text", type=Path, metavar="FILE", help="JSON, id -> the text in the picture; replaces the hashtags"
    )
    parser.add_argument("--encoder", default=SMALL_ENCODER, metavar="NAME", help="(default: %(default)s)")
    parser.add_argument("--epochs", type=positive, default=5, metavar="N", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    marks = {"mmsd2": MMSD2[0], "mvsa_single": DataFile("data.zip")}
    args.dataset = args.dataset or next((name for name, file in marks.items() if file.find(args.data)), "cai2019")
    trainer = Trainer(args.device, args.seed)

    splits, own_pictures = read_tweets(args)
    splits = [thinned(split, args, size) for split, size in zip(splits, (64, 24, 24), strict=True)]
    if not all(splits) or len({tweet.label for tweet in splits[0]}) < 2:
        raise InputError("every split needs tweets, and those for training need at least two labels")
    tweets = [tweet for split in splits for tweet in split]
    labels = torch.tensor([tweet.label for tweet in tweets])
    parts = encode(args, tweets, own_pictures, trainer.device)

    def load(rows: Tensor) -> Batch:
        return [x for vectors, _, mask in (part.pad(rows) for part in parts) for x in (vectors, mask)], labels[rows]

    train, validation, test = (Split(rows, load) for rows in consecutive(list(map(len, splits))))
    model = Incongruity(parts[0].vectors.shape[1], parts[1].vectors.shape[1], int(labels.max()) + 1, args.quantum)
    history = trainer.fit(
        model,
        train,
        Schedule(args.epochs, weight_decay=0.05, anneal=True),
        validate=lambda: accuracy_score(labels[validation.rows], trainer.predict(model, validation).argmax(1)),
    )
    means = torch.cat([part.mean() for part in parts], 1)
    linear = fit_linear((means[train.rows], labels[train.rows]), (means[validation.rows], labels[validation.rows]))

    def score(predicted: ArrayLike) -> Metrics:
        metrics = classification_metrics(labels[test.rows], predicted)
        if args.dataset != "mvsa_single":
            metrics["sarcasm_f1"] = float(f1_score(labels[test.rows], predicted, zero_division=0))
        return metrics

    name = "incongruity with overlaps" if args.quantum else "incongruity"
    return publish(
        args,
        trainer,
        model=(name, score(trainer.predict(model, test).argmax(1))),
        baseline=("logistic regression", score(linear.predict(means[test.rows].numpy()))),
        majority=majority_metrics(labels[train.rows], labels[test.rows]),
        history=history,
    )


if __name__ == "__main__":
    launch(main)
