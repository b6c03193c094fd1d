"""EFNN: sentiment from entangled pairs of modalities, on CMU-MOSI (Gkoumas, Li, Yu and Song, IJCAI 2021).

A reconstruction from a summary by its authors. Each modality becomes a sequence of kets, each pair of modalities is
entangled and measured, and the largest probability of each measurement goes to a classifier.

On mosi a sequence is an utterance among its neighbours in its video. On mosi-words it is an utterance's words, as in
the paper, and the figures are from five-fold cross-validation by video.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import qlayers.functional as F
from examples.common import opinions
from examples.common.cli import output_file
from examples.common.files import DataFile, replacing
from examples.common.folds import Fold, Tasks, pooled_metrics, score_majority, score_models, train_and_score, train_fold
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import Metrics, publish
from examples.common.training import Schedule, Trainer
from examples.datasets import mosi
from examples.efnn.model import DIM, EFNN, MEASUREMENTS, classifier, convolution

REACH = 4  # neighbours on each side
KERNELS = {"mosi": 1, "mosi-words": 3}
SCHEDULES = {
    "mosi": Schedule(epochs=12, anneal=True),
    "mosi-words": Schedule(epochs=20, batch_size=32, learning_rate=3e-3),
}
PAIRS = [f"{first} and {second}" for first, second in combinations(mosi.MODALITIES, 2)]


class Sentiment(EFNN):
    """EFNN with its logits under the name of their task."""

    def forward(self, modalities: Sequence[Tensor], mask: Tensor) -> Any:
        return {"sentiment": super().forward(modalities, mask)}


class Concatenation(nn.Module):
    """The plain baseline: the same CNNs over the first `len(sizes)` modalities, a dense layer and max pooling."""

    def __init__(self, sizes: Sequence[int], kernel: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(convolution(size, kernel) for size in sizes)
        self.fusion = nn.Sequential(nn.ReLU(), nn.Linear(2 * DIM * len(sizes), MEASUREMENTS))
        self.classifier = classifier()

    def forward(self, modalities: Sequence[Tensor], mask: Tensor) -> Tasks:
        joint = torch.cat([encode(x.mT).mT for encode, x in zip(self.encoders, modalities, strict=False)], -1)
        return {"sentiment": self.classifier(F.masked_max(self.fusion(joint), mask))}


def score_linear(splits: Sequence[mosi.Utterances], folds: Sequence[Fold], modalities: int) -> Metrics:
    """Logistic regression on the first few modalities of the utterance alone."""
    answers = []
    for data in splits:
        features = torch.cat(data.features[:modalities], 1)
        model = LogisticRegression(max_iter=1000).fit(features[data.train], data.labels[data.train])
        answers.append({"sentiment": torch.from_numpy(model.predict(features[data.test]))})
    return pooled_metrics(folds, answers)


@torch.no_grad()
def pair_entropies(model: EFNN, fold: Fold, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's entanglement entropy along the test sequences, `[3, B, L]`, and their mask."""
    modalities, mask = fold.inputs(fold.test)
    pairs = model.pairs([features.to(device) for features in modalities])
    return torch.stack([F.entanglement_entropy(pair) for pair in pairs]).cpu(), mask


def draw(path: Path, captions: list[str], entropies: Tensor) -> None:
    from qlayers import plot  # loads matplotlib

    figure = plot.token_entropies(captions, dict(zip(PAIRS, entropies, strict=True)))
    figure.set_size_inches(max(8, 0.4 * len(captions)), 4)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=80)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = dataset_parser("efnn", __doc__, list(SCHEDULES))
    parser.add_argument("--plot", type=output_file, metavar="FILE.png", help="draw one test sequence's entropies")
    args = parser.parse_args(argv)
    if args.plot is not None and args.plot.suffix.lower() != ".png":
        parser.error(f"--plot writes a PNG file, so name it {args.plot.stem}.png")
    trainer, others = Trainer(args.device, args.seed), {}
    if args.dataset == "mosi":
        splits = opinions.splits(args)
        folds = [opinions.among_neighbours(data, REACH) for data in splits]
        others["logistic regression, text"] = score_linear(splits, folds, 1)
        others["logistic regression, all three"] = score_linear(splits, folds, 3)
        around, _ = splits[0].neighbours(splits[0].test, REACH)
        texts = [[" ".join(splits[0].texts[row].lower().split()[:4]) for row in rows] for rows in around]
    else:
        words = mosi.read_word_aligned(DataFile("valid_word_aligned.npz").locate(args.data))
        folds = opinions.word_by_word(words, args.encoder)[: 1 if args.quick else None]
        folds = [fold.without_test() for fold in folds] if args.validate else folds
        texts = [[words.vocabulary[word] for word in row] for row in words.words[folds[0].test]]
    sizes = [features.shape[-1] for features in folds[0].inputs(folds[0].test[:1])[0]]
    kernel, schedule = KERNELS[args.dataset], chosen_schedule(args, SCHEDULES[args.dataset])

    models = [train_fold(trainer, Sentiment(sizes, kernel), fold, schedule) for fold in folds]
    rivals: dict[str, Callable[[], nn.Module]] = {
        "EFNN without entanglement": partial(Sentiment, sizes, kernel, entangled=False),
        "concatenation": partial(Concatenation, sizes, kernel),
        "text alone": partial(Concatenation, sizes[:1], kernel),
    }
    others = {name: train_and_score(trainer, build, folds, schedule) for name, build in rivals.items()} | others

    entropies, mask = pair_entropies(models[0], folds[0], trainer.device)
    report = publish(
        args,
        trainer,
        model=("EFNN", score_models(trainer, models, folds)),
        baseline=("concatenation", others.pop("concatenation")),
        majority=score_majority(folds),
        others=others,
        mean_entropies=dict(zip(PAIRS, entropies[:, mask].mean(1).tolist(), strict=True)),
    )
    if args.plot is not None and trainer.is_main:
        longest = int(mask.sum(1).argmax())
        shown = mask[longest].nonzero()[:, 0]
        draw(args.plot, [texts[longest][position] for position in shown], entropies[:, longest, shown])
    return report
