"""QMNN: each utterance is a mixture of its modalities, and a unitary recurrent cell carries the conversation's state.

Li, Gkoumas, Sordoni, Nie and Melucci, "Quantum-inspired Neural Network for Conversational Emotion Recognition", AAAI
2021. On meld it has text and speakers; on mosi, three modalities, and each video is a conversation of one speaker.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common import opinions
from examples.common.cli import launch
from examples.common.conversations import MELD_CLASSES, SPEAKERS, Conversations, encode_conversations
from examples.common.folds import Fold, Heads, Tasks, score_majority, train_and_score
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import publish
from examples.common.training import Schedule, Trainer
from examples.datasets import mosi

SCHEDULES = {
    "meld": Schedule(epochs=6, batch_size=32, learning_rate=3e-3, anneal=True),
    "mosi": Schedule(epochs=16, batch_size=16, learning_rate=6e-3, anneal=True),
}
DIMS = {"meld": 100, "mosi": 16}
HIDDEN = 64


def classifier(width: int, classes: dict[str, int]) -> nn.Module:
    layers = nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, Heads(HIDDEN, classes))


class QMNN(nn.Module):
    """Labels the turns `[B, T]` under `mask`, from each modality's features `[B, T, F]`."""

    def __init__(self, sizes: Sequence[int], dim: int, classes: dict[str, int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(size, dim) for size in sizes)
        self.frequency, self.offset = (nn.Parameter(torch.zeros(SPEAKERS, len(sizes), dim)) for _ in range(2))
        self.input_unitary, self.hidden_unitary = ql.Unitary(dim), ql.Unitary(dim)
        self.memory = nn.Parameter(torch.tensor(-1.0))  # λ, before the sigmoid
        self.start = nn.Buffer(torch.eye(dim)[0])  # h_0 = |0⟩⟨0|
        self.basis = ql.Measurement(dim, dim, orthonormal=True)
        self.classifier = classifier(dim, classes)

    def probabilities(self, modalities: Sequence[Tensor], speakers: Tensor) -> Tensor:
        """The outcomes `[B, T, D]` of measuring each h_t in the learned basis."""
        x = torch.stack([encode(f).relu() for encode, f in zip(self.encoders, modalities, strict=True)], -2)
        time = torch.arange(speakers.shape[1], device=speakers.device)[:, None, None]
        kets = F.polar(x, self.frequency[speakers] * time + self.offset[speakers])
        rho = F.evolve(F.mix(kets, "norm"), self.input_unitary.matrix)  # U_x ρ_t U_x†, for all t at once
        memory, unitary = self.memory.sigmoid(), self.hidden_unitary.matrix
        # h_t = λ U_h h_{t-1} U_h† + (1 - λ) U_x ρ_t U_x†
        return self.basis(F.recur(self.start, memory.sqrt() * unitary[None], (1 - memory) * rho))

    def forward(self, modalities: Sequence[Tensor], speakers: Tensor, mask: Tensor) -> Tasks:
        return self.classifier(len(self.start) * self.probabilities(modalities, speakers)[mask])


class PlainGRU(nn.Module):
    """The baseline: the same dense layers and a vector for each speaker, a GRU, and the same classifier."""

    def __init__(self, sizes: Sequence[int], dim: int, classes: dict[str, int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(size, dim) for size in sizes)
        self.speaker = nn.Parameter(torch.zeros(SPEAKERS, len(sizes) * dim))
        self.gru = nn.GRU(len(sizes) * dim, dim, batch_first=True)
        self.classifier = classifier(dim, classes)

    def forward(self, modalities: Sequence[Tensor], speakers: Tensor, mask: Tensor) -> Tasks:
        x = torch.cat([encode(f).relu() for encode, f in zip(self.encoders, modalities, strict=True)], -1)
        return self.classifier(self.gru(x + self.speaker[speakers])[0][mask])


def meld_fold(args: Namespace, device: torch.device) -> Fold:
    meld = encode_conversations(args, device)
    features = meld.tokens.mean()
    return meld.fold(lambda turns, mask: [[features[turns]], meld.speakers[turns], mask])


def mosi_fold(data: mosi.Utterances) -> Fold:
    everyone = torch.arange(len(data.labels))
    videos = Conversations(
        [everyone[data.videos == video] for video in data.videos.unique()], {"sentiment": data.labels}
    )

    def inputs(rows: Tensor) -> list[Any]:
        turns, mask = videos.pad(rows)
        return [opinions.features(data, turns), torch.zeros_like(turns), mask]

    return Fold(inputs, videos.targets, data.videos[data.train].unique(), None, data.videos[data.test].unique())


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = dataset_parser("qmnn", __doc__, list(SCHEDULES)).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    if args.dataset == "meld":
        folds, classes = [meld_fold(args, trainer.device)], MELD_CLASSES
    else:
        folds, classes = [mosi_fold(data) for data in opinions.splits(args)], {"sentiment": 2}
    sizes = [features.shape[-1] for features in folds[0].inputs(folds[0].train[:1])[0]]
    dim, schedule = DIMS[args.dataset], chosen_schedule(args, SCHEDULES[args.dataset])
    quantum = train_and_score(trainer, lambda: QMNN(sizes, dim, classes), folds, schedule)
    plain = train_and_score(trainer, lambda: PlainGRU(sizes, dim, classes), folds, schedule)
    return publish(args, trainer, model=("QMNN", quantum), baseline=("GRU", plain), majority=score_majority(folds))


if __name__ == "__main__":
    launch(main)
