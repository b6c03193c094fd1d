"""CMU-MOSI as the multimodal models read it: one sequence `[B, L, F]` for each modality, zero where it is padding."""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from examples.common.folds import Fold, cross_validation
from examples.common.words import word_table
from examples.datasets import mosi

NOISE = (1.2, 8.0, 8.0)  # for each modality, in units of its standard deviation
REHEARSALS = 4
WORD_DIM = 16


def splits(args: Namespace) -> list[mosi.Utterances]:
    """The official split or, with `--validate`, the splits of `mosi.rehearsal`, which are the same for every seed."""
    data = mosi.read_utterances(args.data)
    if not args.validate:
        return [data]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return [mosi.rehearsal(data, fold, REHEARSALS) for fold in range(1 if args.quick else REHEARSALS)]


def features(data: mosi.Utterances, rows: Tensor) -> list[Tensor]:
    """Each modality's features of the rows `[...]`, with fresh noise on the training rows.

    On those rows the text and vision features leak the label, so a model would learn to rely on both too much. The
    noise is the difference of two random training utterances, so it lies along the directions that leak.
    """
    training, modalities = torch.isin(rows, data.train).unsqueeze(-1), []
    for table, noise in zip(data.features, NOISE, strict=True):
        first, second = table[data.train[torch.randint(len(data.train), (2, *rows.shape))]]
        noisy = (table[rows] + noise * (first - second) / 2**0.5) / (1 + noise**2) ** 0.5
        modalities.append(torch.where(training, noisy, table[rows]))
    return modalities


def among_neighbours(data: mosi.Utterances, reach: int) -> Fold:
    """Each utterance with `reach` neighbours on each side. An extra feature marks it, since pooling ignores order."""

    def inputs(rows: Tensor) -> list[Any]:
        around, mask = data.neighbours(rows, reach)
        mark = 10.0 * (around == rows[:, None]).unsqueeze(-1)  # about the norm of the other features together
        return [[torch.cat([x, mark], -1) * mask.unsqueeze(-1) for x in features(data, around)], mask]

    return Fold(inputs, lambda rows: {"sentiment": data.labels[rows]}, data.train, None, data.test)


def word_by_word(data: mosi.Segments, encoder: str) -> list[Fold]:
    """Five folds of word-aligned utterances, split by video. A word's text vector is the mean of its word pieces'."""
    table = word_table(data.vocabulary, encoder, WORD_DIM)
    vectors = table.vectors[table.ids].sum(1) / (table.ids != 0).sum(1, True).clamp_min(1) * WORD_DIM**0.5

    def inputs(rows: Tensor) -> list[Any]:
        mask = data.mask[rows]
        longest = max(1, int(mask.sum(1).max()))
        modalities = vectors[data.words[rows]], data.video[rows], data.audio[rows]
        return [[x[:, :longest] for x in modalities], mask[:, :longest]]

    parts = cross_validation(data.videos.tolist(), 5)
    return [Fold(inputs, lambda rows: {"sentiment": data.labels[rows]}, *rows) for rows in parts]
