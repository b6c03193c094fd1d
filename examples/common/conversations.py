"""Batches of whole conversations, for the models that label every turn. A row of a `Fold` is then a conversation."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.common.features import TextEncoder, TokenFeatures
from examples.common.folds import Fold, Tasks, consecutive
from examples.common.options import thinned
from examples.datasets.dialogues import name_key
from examples.datasets.meld import EMOTIONS, SENTIMENTS, read_meld

SPEAKERS = 7  # the six most frequent speakers get their own numbers, and the rest share 0
MELD_CLASSES = {"emotion": len(EMOTIONS), "sentiment": len(SENTIMENTS)}


@dataclass(frozen=True)
class Conversations:
    turns: list[Tensor]  # the numbers of each conversation's utterances
    labels: Tasks  # [N] for each task

    def pad(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Utterance numbers `[B, T]` and their mask."""
        utterances = pad_sequence([self.turns[row] for row in rows.tolist()], True, -1)
        return utterances.clamp_min(0), utterances >= 0

    def targets(self, rows: Tensor) -> Tasks:
        """The labels of all turns, concatenated in the order of `values[mask]`."""
        utterances, mask = self.pad(rows)
        return {task: labels[utterances[mask]] for task, labels in self.labels.items()}


@dataclass(frozen=True)
class EncodedConversations(Conversations):
    tokens: TokenFeatures
    speakers: Tensor  # [N], below SPEAKERS
    voices: Tensor  # [N], a number for each name, which also distinguishes the rarer speakers
    parts: tuple[Tensor, Tensor, Tensor]  # the training, validation and test conversations

    def fold(self, inputs: Callable[[Tensor, Tensor], Sequence[Any]]) -> Fold:
        """The official split. `inputs` maps utterance numbers and their mask to a model's arguments."""
        return Fold(lambda rows: inputs(*self.pad(rows)), self.targets, *self.parts)


def encode_conversations(
    args: Namespace, device: torch.device, read: Callable[..., list[Any]] = read_meld
) -> EncodedConversations:
    parts = [thinned(part, args, count) for part, count in zip(read(args.data), (30, 5, 8), strict=True)]
    conversations = [conversation for part in parts for conversation in part]
    turns = [turn for conversation in conversations for turn in conversation]
    names = [name_key(turn.speaker) for turn in turns]
    heard = Counter(name_key(turn.speaker) for conversation in parts[0] for turn in conversation)
    numbers = {name: number for number, (name, _) in enumerate(heard.most_common(SPEAKERS - 1), 1)}
    train, validation, test = consecutive([len(part) for part in parts])
    return EncodedConversations(
        consecutive([len(conversation) for conversation in conversations]),
        {task: torch.tensor([getattr(turn, task) for turn in turns]) for task in MELD_CLASSES},
        TextEncoder(args.encoder, device)([turn.text for turn in turns]),
        torch.tensor([numbers.get(name, 0) for name in names]),
        torch.from_numpy(np.unique(names, return_inverse=True)[1]),
        (train, validation, validation if args.validate else test),
    )


def spread(turns: Tensor, mask: Tensor) -> Tensor:
    """Scatters concatenated turns `[U, ...]` into `[B, T, ...]`, padded with zeros."""
    return turns.new_zeros(*mask.shape, *turns.shape[1:]).index_put((mask,), turns)
