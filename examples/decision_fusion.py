"""Quantum-cognitive decision fusion: three classifiers' verdicts are incompatible measurements of one qubit.

Gkoumas, Li, Dehdashti, Melucci, Yu and Song, "Quantum Cognitively Motivated Decision Fusion for Video Sentiment
Analysis", AAAI 2021.
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import least_squares
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common import opinions
from examples.common.cli import launch
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import Metrics, classification_metrics, majority_metrics, publish
from examples.common.training import Schedule, Split, Trainer
from examples.datasets import mosi

SCHEDULE = Schedule(epochs=3, batch_size=64, learning_rate=2e-3, anneal=True)
WIDTH, REACH = 16, 2
STARTS, TURNS = 8, 180


def qubit(theta: Tensor, phi: Tensor) -> Tensor:
    """|θ, φ⟩ = cos(θ/2) |0⟩ + e^{iφ} sin(θ/2) |1⟩."""
    return F.polar(torch.stack([(theta / 2).cos(), (theta / 2).sin()], -1), torch.stack([0 * phi, phi], -1))


def fit_observables(verdicts: Tensor) -> Tensor:
    """Each modality's positive eigenstate |M⟩, `[M, 2]`, from its verdicts `[N, M]`. The data set's state |G⟩ is |0⟩.

    By least squares, |⟨M|G⟩|² is M's share of positive verdicts and 2|⟨M|N⟩|² - 1 the correlation of M's with N's.
    """
    count, verdicts = verdicts.shape[1], verdicts.double()
    shares, correlations = verdicts.mean(0), verdicts.T.corrcoef().nan_to_num()  # NaN for a constant verdict
    pairs, data_set = torch.ones(count, count, dtype=torch.bool).triu(1), torch.tensor([1.0, 0.0], dtype=torch.float64)

    def errors(angles: Any) -> Any:
        kets = qubit(*torch.from_numpy(angles).view(2, count))
        between = 2 * F.measure(kets, kets) - 1 - correlations
        return torch.cat([F.measure(data_set, kets) - shares, between[pairs]]).numpy()

    starts = math.pi * torch.rand(STARTS, 2 * count, dtype=torch.float64)
    best = min((least_squares(errors, start.numpy(), max_nfev=30) for start in starts), key=lambda fit: fit.cost)
    return qubit(*torch.from_numpy(best.x).view(2, count))


@dataclass(frozen=True)
class QuantumFusion:
    observables: Tensor  # [M, 2]
    positive: Tensor  # |+⟩, the state of a positive sentiment

    @classmethod
    def fit(cls, probabilities: Tensor, labels: Tensor) -> "QuantumFusion":
        """Sets |⟨+|G⟩|² to the share of positive labels, and picks the remaining phase of |+⟩ that fits them best."""
        observables = fit_observables(probabilities > 0.5)
        theta = 2 * labels.double().mean().sqrt().acos()
        candidates = qubit(theta.expand(TURNS), torch.arange(TURNS, dtype=torch.float64) * 2 * math.pi / TURNS)
        verdicts = F.measure(F.estimate_state(probabilities.double(), observables), candidates) > 0.5
        return cls(observables, candidates[(verdicts == labels[:, None]).sum(0).argmax()])

    def states(self, probabilities: Tensor) -> ql.DensityMatrix:
        """Solves ⟨S|E_M|S⟩ = P_M for the POVMs E_M = η I/2 + (1 - η) |M⟩⟨M|, as ρ = η I/2 + (1 - η) |S⟩⟨S|."""
        return F.estimate_state(probabilities.double(), self.observables)

    def predict(self, probabilities: Tensor) -> Tensor:
        return (F.measure(self.states(probabilities), self.positive[None])[:, 0] > 0.5).long()


class AttentiveGRU(nn.Module):
    """One modality's classifier: a Bi-GRU over an utterance's neighbours, pooled by attention, beside the utterance."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gru = nn.GRU(size, WIDTH, batch_first=True, bidirectional=True)
        self.attention, self.classifier = nn.Linear(2 * WIDTH, 1), nn.Linear(4 * WIDTH, 1)

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        hidden = self.gru(features * mask.unsqueeze(-1))[0]
        context = (F.masked_softmax(self.attention(hidden)[..., 0], mask).unsqueeze(-1) * hidden).sum(1)
        return self.classifier(torch.cat([hidden[:, REACH], context], -1))


class Classifiers(nn.ModuleList):
    """Gives each modality's logit, `[B, M]`. They share no parameter, so joint training equals separate training."""

    def forward(self, modalities: Sequence[Tensor], mask: Tensor) -> Tensor:
        return torch.cat([classify(features, mask) for classify, features in zip(self, modalities, strict=True)], -1)


def classify(trainer: Trainer, data: mosi.Utterances, schedule: Schedule) -> tuple[Tensor, Tensor]:
    """Trains the classifiers, and gives their probabilities of a positive label on the training and the test rows."""

    def load(rows: Tensor) -> tuple[list[Any], Tensor]:
        around, mask = data.neighbours(rows, REACH)
        labels = data.labels[rows, None].float().expand(-1, len(data.features))
        return [[features[around] for features in data.features], mask], labels

    model = Classifiers(AttentiveGRU(features.shape[1]) for features in data.features)
    trainer.fit(model, Split(data.train, load), schedule, loss=nn.functional.binary_cross_entropy_with_logits)
    train, test = (trainer.predict(model, Split(rows, load), 512).sigmoid() for rows in (data.train, data.test))
    return train, test


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = dataset_parser("decision_fusion", __doc__, ["mosi"], encoder=False).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    data, schedule = mosi.read_utterances(args.data), chosen_schedule(args, SCHEDULE)
    # The features leak the training labels, so the fusions are fitted to videos that `mosi.rehearsal` held out.
    rehearsals = opinions.splits(Namespace(**vars(args) | {"validate": True}))
    held_out = torch.cat([classify(trainer, each, schedule)[1] for each in rehearsals])
    held_out_labels = torch.cat([each.labels[each.test] for each in rehearsals])
    seen, asked = classify(trainer, data, schedule)
    asked, truth = (held_out, held_out_labels) if args.validate else (asked, data.labels[data.test])

    def score(predicted: Any) -> Metrics:
        return classification_metrics(truth, torch.as_tensor(predicted).long())

    fusion = QuantumFusion.fit(held_out, held_out_labels)
    others = {
        "fusion fitted to training rows": score(QuantumFusion.fit(seen, data.labels[data.train]).predict(asked)),
        "soft voting": score(asked.mean(1) > 0.5),
        "hard voting": score((asked > 0.5).sum(1) >= 2),
    } | {f"{name} alone": score(asked[:, column] > 0.5) for column, name in enumerate(mosi.MODALITIES)}
    unsolvable = (F.purity(fusion.states(asked)) > 1).float().mean().item()
    trainer.print(f"utterances whose probabilities fit no state with η ≥ 0: {unsolvable:.1%}")
    return publish(
        args,
        trainer,
        model=("quantum fusion", score(fusion.predict(asked))),
        baseline=("logistic regression", score(LogisticRegression().fit(held_out, held_out_labels).predict(asked))),
        majority=majority_metrics(data.labels[data.train], truth),
        others=others,
        unsolvable=unsolvable,
    )


if __name__ == "__main__":
    launch(main)
