"""MVSA-Single's texts and images as tokens, and the plain baseline for models that read tokens."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from examples.common.features import TextEncoder, TokenFeatures
from examples.common.folds import Fold, Heads, Tasks, cross_validation
from examples.common.images import image_regions
from examples.common.options import thinned
from examples.datasets.meld import SENTIMENTS
from examples.datasets.mvsa import read_mvsa

POST_CLASSES = {"sentiment": len(SENTIMENTS)}
IDS = 256


class Tokens(NamedTuple):
    """The word pieces of texts, or the regions of images."""

    vectors: Tensor  # [..., L, F]
    ids: Tensor  # [..., L], below IDS: the piece's rank by frequency, or the region's place
    mask: Tensor  # [..., L]

    def mean(self) -> Tensor:
        """`[..., F]`; zero where there is no token."""
        weights = self.mask / self.mask.sum(-1, True).clamp_min(1)
        return (weights.unsqueeze(-2) @ self.vectors).squeeze(-2)


def encode_texts(args: Namespace, device: torch.device, texts: Sequence[str]) -> TokenFeatures:
    """The tokens of the texts. The most frequent word pieces get their own ids, and the rest share the last one."""
    words = TextEncoder(args.encoder, device)(texts)
    ranks = words.ids.bincount().argsort(descending=True, stable=True).argsort()
    return replace(words, ids=ranks[words.ids].clamp_max(IDS - 1))


def five_folds(args: Namespace, keys: Sequence[str]) -> list[tuple[Tensor, Tensor, Tensor]]:
    splits = cross_validation(keys, 5)[: 1 if args.quick else None]
    return [(train, validation, validation if args.validate else test) for train, validation, test in splits]


def encode_posts(args: Namespace, device: torch.device) -> list[Fold]:
    """Five folds whose inputs are the `Tokens` `[B, 1, L, F]` of the text and of the image's four quarters."""
    posts = thinned(read_mvsa(args.data), args, 60)
    texts = [post.text for post in posts]
    splits, words = five_folds(args, texts), encode_texts(args, device, texts)
    maps = image_regions([post.image for post in posts], device).float().mT.unflatten(-1, (4, 4))
    quarters = nn.functional.avg_pool2d(maps, 2).flatten(-2).mT.contiguous()
    quarters = nn.functional.normalize(quarters, dim=-1) * words.vectors.float().norm(dim=-1).mean()  # the words' norm
    labels = torch.tensor([post.sentiment for post in posts])

    def inputs(rows: Tensor) -> list[Tokens]:
        places = torch.arange(4).expand(len(rows), 1, 4)
        return [Tokens(*words.pad(rows[:, None])), Tokens(quarters[rows, None], places, places >= 0)]

    return [Fold(inputs, lambda rows: {"sentiment": labels[rows]}, *split) for split in splits]


class MeanTokens(nn.Module):
    """The baseline, for `Tokens` `[B, U, L, F]` of an utterance and then its context.

    Each modality's mean token passes a dense layer. The utterance's result, and the mean of its context's, go through a
    hidden layer to the classifiers.
    """

    def __init__(self, sizes: Sequence[int], dim: int, width: int, classes: dict[str, int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(size, dim) for size in sizes)
        self.hidden = nn.Sequential(nn.Linear(2 * dim * len(sizes), width), nn.BatchNorm1d(width), nn.ReLU())
        self.heads = nn.Sequential(nn.Dropout(0.5), Heads(width, classes))

    def forward(self, *modalities: Tokens) -> Tasks:
        features = []
        for encode, tokens in zip(self.encoders, modalities, strict=False):
            turns = encode(tokens.mean())
            features += [turns[:, 0], Tokens(turns[:, 1:], tokens.ids, tokens.mask[:, 1:].any(-1)).mean()]
        return self.heads(self.hidden(torch.cat(features, -1)))


def token_sizes(fold: Fold) -> list[int]:
    """The number of features F of each modality."""
    return [tokens.vectors.shape[-1] for tokens in fold.inputs(fold.train[:1])]
