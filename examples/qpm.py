"""QPM: modalities interfere, turns are mixed, and each task reads that one state with a measurement of its own.

A reconstruction from the abstract of Liu, Zhang, Li, Wang and Song, "What Does Your Smile Mean?", Findings of EMNLP
2021. On mustard_pp it has text, context and two tasks; on mvsa_single, text and image and one task.
"""

from argparse import Namespace
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common.cli import launch
from examples.common.folds import Fold, Tasks, score_majority, score_models, train_and_score, train_fold
from examples.common.options import chosen_schedule, dataset_parser, thinned
from examples.common.posts import (
    IDS,
    POST_CLASSES,
    MeanTokens,
    Tokens,
    encode_posts,
    encode_texts,
    five_folds,
    token_sizes,
)
from examples.common.report import publish
from examples.common.training import Schedule, Trainer
from examples.datasets.mustard_pp import read_mustard_pp

SCHEDULE = Schedule(epochs=6, batch_size=32, learning_rate=3e-3, anneal=True)
DIM, OPERATORS = 32, 64
TURNS = 4  # the utterance and the three before it
CONSTANT = 5.0


class ComplexEncoder(nn.Module):
    """Tokens → one ket u = unit(Σ_j w_j unit(W h_j + b) e^{i(φ_j + θ)}), where w is the softmax of their norms."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.amplitude = nn.Linear(size, DIM)
        # A measurement cannot tell x from -x, but can tell c + x from c - x.
        nn.init.constant_(self.amplitude.bias[0], CONSTANT)
        self.phase = nn.Embedding.from_pretrained(torch.zeros(IDS, DIM), freeze=False)
        self.theta = nn.Parameter(torch.rand(()))  # matters only relative to another modality

    def forward(self, tokens: Tokens) -> Tensor:
        phase = self.phase(tokens.ids) + self.theta
        return F.superpose(self.amplitude(tokens.vectors), phase, "norm", tokens.mask)


def classifier(classes: int) -> nn.Module:
    layers = nn.BatchNorm1d(OPERATORS), nn.Dropout(0.5), nn.Linear(OPERATORS, DIM), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(DIM, classes))


class QPM(nn.Module):
    """Reads each modality's `Tokens` `[B, U, L, F]`, where turn 0 is the utterance and the rest are its context."""

    def __init__(self, sizes: Sequence[int], classes: dict[str, int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(ComplexEncoder(size) for size in sizes)
        self.paths = nn.Parameter(torch.ones(len(sizes)))  # α and β
        self.turn_scores = nn.Parameter(torch.tensor([1.0] + [0.0] * (TURNS - 1)))
        self.measurements = nn.ModuleDict({task: ql.Measurement(DIM, OPERATORS, scaled=True) for task in classes})
        self.heads = nn.ModuleDict({task: classifier(count) for task, count in classes.items()})

    def forward(self, *modalities: Tokens) -> Tasks:
        kets = torch.stack([encode(tokens) for encode, tokens in zip(self.encoders, modalities, strict=True)], -2)
        turns = F.superpose(kets, weights=self.paths)  # unit(α u_t + β e^{iθ} u_v); a missing turn is zero
        rho = F.mix(turns, self.turn_scores[: turns.shape[1]].softmax(0))
        return {task: self.heads[task](measurement(rho)) for task, measurement in self.measurements.items()}


def incompatibility(first: Tensor, second: Tensor) -> float:
    """The mean of ‖[aa†, bb†]‖² = 2s(1 - s), s = |⟨a|b⟩|², over all pairs of two tasks' vectors; 0 if they commute."""
    s = F.measure(first, second)
    return (2 * s * (1 - s)).mean().item()


def encode_scenes(args: Namespace, device: torch.device) -> list[Fold]:
    dialogues, sentiments = zip(*thinned(read_mustard_pp(args.data), args, 100), strict=True)
    splits = five_folds(args, [dialogue.utterance for dialogue in dialogues])
    scenes = [[text for text, _ in dialogue.turns(TURNS - 1)] for dialogue in dialogues]
    present = torch.arange(TURNS) < torch.tensor([len(scene) for scene in scenes])[:, None]
    numbers = present.flatten().cumsum(0).view_as(present) - 1
    words = encode_texts(args, device, [text for scene in scenes for text in scene])
    sarcasm = torch.tensor([dialogue.label == "sarcastic" for dialogue in dialogues]).long()
    sentiment = torch.tensor(sentiments)

    def inputs(rows: Tensor) -> list[Tokens]:
        vectors, ids, mask = words.pad(numbers[rows])
        return [Tokens(vectors, ids, mask & present[rows, :, None])]

    return [Fold(inputs, lambda rows: {"sarcasm": sarcasm[rows], "sentiment": sentiment[rows]}, *s) for s in splits]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = dataset_parser("qpm", __doc__, ["mustard_pp", "mvsa_single"]).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    if args.dataset == "mustard_pp":
        folds, classes = encode_scenes(args, trainer.device), {"sarcasm": 2, "sentiment": 3}
    else:
        folds, classes = encode_posts(args, trainer.device), POST_CLASSES
    sizes, schedule = token_sizes(folds[0]), chosen_schedule(args, SCHEDULE)
    models = [train_fold(trainer, QPM(sizes, classes), fold, schedule) for fold in folds]
    details: dict[str, Any] = {}
    if len(classes) == 2:
        details["incompatibility"] = fmean(
            incompatibility(*(layer.vectors for layer in each.modules() if isinstance(layer, ql.Measurement)))
            for each in models
        )
        trainer.print(f"incompatibility of the two tasks' measurements: {details['incompatibility']:.3f}")
    plain = train_and_score(trainer, lambda: MeanTokens(sizes, DIM, OPERATORS, classes), folds, schedule)
    return publish(
        args,
        trainer,
        model=("QPM", score_models(trainer, models, folds)),
        baseline=("mean tokens", plain),
        majority=score_majority(folds),
        **details,
    )


if __name__ == "__main__":
    launch(main)
