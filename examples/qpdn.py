"""QPDN: a sentence is a mixture of its words' states, and measuring it gives the features of a classifier.

Wang, Li, Melucci and Song, "Semantic Hilbert Space for Text Representation Learning", WWW 2019.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common.cli import launch, positive
from examples.common.folds import Fold, Tasks, consecutive, cross_validation, score_majority, train_and_score
from examples.common.options import chosen_schedule, dataset_parser, thinned
from examples.common.report import Metrics, publish
from examples.common.training import Schedule, Trainer
from examples.common.words import word_table
from examples.datasets.sentences import FILES, read_sentences

SCHEDULE = Schedule(epochs=4, batch_size=128, learning_rate=3e-3, anneal=True)
DIM, OPERATORS = 100, 100
CONSTANT = 0.5
DROPOUT = 0.3
WORD_DROPOUT = {"trec": 0.0, "mpqa": 0.0}  # these texts are too short to drop words; the other sets drop a quarter


class QPDN(nn.Module):
    def __init__(self, vectors: Tensor, operators: int, classes: int) -> None:
        super().__init__()
        self.words = ql.ComplexEmbeddingMixture.from_pretrained(vectors, freeze=False, padding_idx=0)
        self.importance = nn.Parameter(torch.zeros(len(vectors)))
        self.measurement = ql.Measurement(vectors.shape[1], operators, scaled=True)
        self.head = nn.Sequential(nn.BatchNorm1d(operators), nn.Dropout(DROPOUT), nn.Linear(operators, classes))

    def forward(self, ids: Tensor) -> Tasks:
        weights = F.masked_softmax(self.importance[ids], ids != 0)
        rho = self.words(ids, weights)  # ρ = Σ_l w_l ψ_l ψ_l†
        return {"class": self.head(self.measurement(rho))}  # the head reads D p_k, where p_k = ⟨v_k|ρ|v_k⟩


class BagOfWords(nn.Module):
    """The baseline: the mean of the same trainable word vectors, then a hidden layer as wide as the measurement."""

    def __init__(self, vectors: Tensor, width: int, classes: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag.from_pretrained(vectors.clone(), freeze=False, padding_idx=0)
        self.hidden = nn.Sequential(nn.Linear(vectors.shape[1], width), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(width, classes))

    def forward(self, ids: Tensor) -> Tasks:
        return {"class": self.head(self.hidden(self.words(ids)))}


class DropWords(nn.Dropout):
    """Turns some words into padding during training. Without it, the tables memorise the sentences in two epochs."""

    def forward(self, ids: Tensor) -> Tensor:
        return ids * super().forward(torch.ones_like(ids, dtype=torch.float32)).bool()


def prepare(args: Namespace) -> tuple[Tensor, int, list[Fold]]:
    """The word vectors, the number of classes, and the official split or else the folds of a cross-validation."""
    parts = [thinned(part, args, 500) for part in read_sentences(args.dataset, args.data)]
    texts, classes = zip(*(sentence for part in parts for sentence in part), strict=True)
    table, labels = word_table(texts, args.encoder, args.dim, CONSTANT), torch.tensor(classes)
    rows = consecutive([len(part) for part in parts])
    if len(parts) == 1:
        splits = cross_validation(range(len(texts)) if args.split_repeats else texts, 10)[: 1 if args.quick else None]
    elif len(parts) == 2:
        most, validation, rest = cross_validation(texts[: len(parts[0])], 10)[0]
        splits = [(torch.cat([most, rest]), validation, rows[1])]
    else:
        splits = [(rows[0], rows[1], rows[2])]
    folds = [Fold(lambda rows: [table.pad(rows)], lambda rows: {"class": labels[rows]}, *split) for split in splits]
    return table.vectors, max(classes) + 1, [fold.without_test() if args.validate else fold for fold in folds]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = dataset_parser("qpdn", __doc__, list(FILES))
    parser.add_argument("--dim", type=positive, default=DIM, help="of a word's state (default: %(default)s)")
    parser.add_argument(
        "--operators", type=positive, default=OPERATORS, help="measurement vectors (default: %(default)s)"
    )
    parser.add_argument("--split-repeats", action="store_true", help="let a repeated text fall into different folds")
    args = parser.parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    vectors, classes, folds = prepare(args)
    schedule, drop = chosen_schedule(args, SCHEDULE), DropWords(WORD_DROPOUT.get(args.dataset, 0.25))

    def score(kind: type[QPDN | BagOfWords]) -> Metrics:
        return train_and_score(
            trainer, lambda: nn.Sequential(drop, kind(vectors, args.operators, classes)), folds, schedule
        )

    return publish(
        args,
        trainer,
        model=("QPDN", score(QPDN)),
        baseline=("bag of words", score(BagOfWords)),
        majority=score_majority(folds),
    )


if __name__ == "__main__":
    launch(main)
