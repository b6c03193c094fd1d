"""QMF: a word is a product state of text, vision and audio, and windows of words are mixed and measured.

Li, Gkoumas, Lioma and Melucci, "Quantum-inspired Multimodal Fusion for Video Sentiment Analysis", Information Fusion
65, 2021. On mosi a sequence is an utterance among its neighbours in its video, and phases go by position. On
mosi-words it is an utterance's words, as in the paper, and the figures are from five-fold cross-validation by video.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common import opinions
from examples.common.cli import launch
from examples.common.files import DataFile
from examples.common.folds import Fold, Tasks, score_majority, score_models, train_and_score, train_fold
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import publish
from examples.common.training import Schedule, Trainer
from examples.datasets import mosi

SCHEDULE = Schedule(epochs=8, batch_size=32, learning_rate=2e-3, anneal=True)
DIM, OPERATORS, HIDDEN, WIDTH = 10, 30, 24, 32
WINDOWS = (1, 2)
REACH = 2  # neighbours on each side


class Encoders(nn.Module):
    """Each modality's features `[B, L, F]` → `[B, L, DIM]`: an LSTM and dense layers for text, dense for the rest."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.lstm = nn.LSTM(sizes[0], WIDTH, batch_first=True)
        self.dense = nn.ModuleList(
            nn.Sequential(nn.Linear(size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, DIM))
            for size in (WIDTH, *sizes[1:])
        )

    def forward(self, modalities: Sequence[Tensor]) -> list[Tensor]:
        text, *others = modalities
        return [dense(x) for dense, x in zip(self.dense, (self.lstm(text)[0], *others), strict=True)]


def classifier() -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm1d(OPERATORS), nn.Linear(OPERATORS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))


class QMF(nn.Module):
    """Reads each modality's features `[B, L, F]`, their mask, and each position's row in the phase tables."""

    def __init__(self, sizes: Sequence[int], words: int) -> None:
        super().__init__()
        self.encoders = Encoders(sizes)
        # The paper starts a word's phases at 0, π/2 or π by its sentiment. That is a global phase, which has no effect
        # on a mixture, so they start at zero here.
        self.phases = nn.Parameter(torch.zeros(len(sizes), words, DIM))
        self.beta = nn.Parameter(torch.zeros(len(sizes)))
        self.measurement = ql.Measurement(DIM ** len(sizes), OPERATORS, scaled=True)
        self.classifier = classifier()
        self.keep: Sequence[int] | None = None

    def forward(self, modalities: Sequence[Tensor], mask: Tensor, ids: Tensor) -> Tasks:
        amplitudes = torch.stack(self.encoders(modalities))  # [M, B, L, D]
        words = F.tensor_product(*F.polar(amplitudes, self.phases[:, ids]))  # t ⊗ v ⊗ a
        scores = amplitudes.norm(dim=-1).movedim(0, -1)  # a word weighs Σ_m β_m ‖x_m‖
        kept = list(self.keep or range(len(amplitudes)))
        weights = F.masked_softmax(scores[..., kept] @ self.beta[kept].softmax(0), mask)
        rho = F.mix(words, weights, mask, window=WINDOWS)
        p = self.measurement(rho) if self.keep is None else self.measure_part(rho, kept)
        strongest = F.masked_max(p.amax(-2), mask)
        return {"sentiment": self.classifier(strongest), "outcomes": strongest}

    def measure_part(self, rho: ql.DensityMatrix, keep: Sequence[int]) -> Tensor:
        """The scaled outcomes if the other modalities were maximally mixed, by partial traces of state and vectors."""
        dims = [DIM] * len(self.beta)
        operators = F.partial_trace(self.measurement.vectors, dims, keep)
        return DIM ** len(keep) * F.expectation(F.partial_trace(rho, dims, keep), operators)


class Concatenation(nn.Module):
    """The baseline: the same encoders side by side, two dense layers, max pooling and the same classifier."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.encoders = Encoders(sizes)
        wide = DIM ** len(sizes)  # as many parameters as the measurement has
        self.fusion = nn.Sequential(nn.Linear(DIM * len(sizes), wide), nn.ReLU(), nn.Linear(wide, OPERATORS))
        self.classifier = classifier()

    def forward(self, modalities: Sequence[Tensor], mask: Tensor, ids: Tensor) -> Tasks:
        return {"sentiment": self.classifier(F.masked_max(self.fusion(torch.cat(self.encoders(modalities), -1)), mask))}


def trace_to(keep: Sequence[int], trainer: Trainer, model: QMF, fold: Fold) -> QMF:
    """A copy of the model that predicts from some modalities alone. Only the outcomes' statistics are refitted."""
    model = copy.deepcopy(model)
    model.keep = keep
    norm = model.classifier[0]
    variance, mean = torch.var_mean(trainer.predict(model, fold.split(fold.train), 256)["outcomes"], 0)
    norm.running_var, norm.running_mean = variance.to(trainer.device), mean.to(trainer.device)
    return model


def with_ids(fold: Fold, ids: Tensor) -> Fold:
    """Adds each position's row in the phase tables, from `ids` `[N, L]`, to the inputs."""

    def inputs(rows: Tensor) -> list[Any]:
        modalities, mask = fold.inputs(rows)
        return [modalities, mask, ids[rows, : mask.shape[1]]]

    return replace(fold, inputs=inputs)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = dataset_parser("qmf", __doc__, ["mosi", "mosi-words"]).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    if args.dataset == "mosi":
        splits = opinions.splits(args)
        ids = torch.arange(2 * REACH + 1).expand(len(splits[0].labels), -1)
        folds = [opinions.among_neighbours(data, REACH) for data in splits]
    else:
        segments = mosi.read_word_aligned(DataFile("valid_word_aligned.npz").locate(args.data))
        ids, folds = segments.words, opinions.word_by_word(segments, args.encoder)[: 1 if args.quick else None]
    folds = [with_ids(fold.without_test() if args.validate else fold, ids) for fold in folds]
    if args.quick:
        folds = [replace(fold, train=fold.train[:: 1 + len(fold.train) // 400], test=fold.test[::4]) for fold in folds]
    sizes, schedule = [x.shape[-1] for x in folds[0].inputs(folds[0].train[:1])[0]], chosen_schedule(args, SCHEDULE)
    models = [train_fold(trainer, QMF(sizes, int(ids.max()) + 1), fold, schedule) for fold in folds]
    whole, parts = score_models(trainer, models, folds), {}
    for keep in [*combinations(range(3), 1), *combinations(range(3), 2)]:
        traced = [trace_to(keep, trainer, model, fold) for model, fold in zip(models, folds, strict=True)]
        parts[f"QMF traced to {' and '.join(mosi.MODALITIES[m] for m in keep)}"] = score_models(trainer, traced, folds)
    plain = train_and_score(trainer, lambda: Concatenation(sizes), folds, schedule)
    return publish(
        args,
        trainer,
        model=("QMF", whole),
        baseline=("concatenation", plain),
        majority=score_majority(folds),
        others=parts,
    )


if __name__ == "__main__":
    launch(main)
