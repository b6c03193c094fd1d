"""A small density-matrix classifier of scikit-learn's 8×8 digits. It downloads nothing.

It prints its accuracy beside logistic regression, the active back end, and its speed against naive torch.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import qlayers as ql
from examples.common.cli import launch, make_parser
from examples.common.report import classification_metrics, majority_metrics, publish
from examples.common.training import Schedule, Split, Trainer

PIXELS, DIM, MEASUREMENTS, CLASSES = 64, 32, 64, 10


class DigitNet(nn.Module):
    """Each pixel has a learned ket, and an image mixes them by its ink: ρ = Σ_l ink_l ψ_l ψ_l† / Σ_l ink_l."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = ql.ComplexEmbeddingMixture(PIXELS, DIM)
        self.measurement = ql.Measurement(DIM, MEASUREMENTS, scaled=True)
        self.head = nn.Sequential(nn.BatchNorm1d(MEASUREMENTS), nn.ReLU(), nn.Linear(MEASUREMENTS, CLASSES))

    def probabilities(self, pixels: Tensor, ink: Tensor) -> Tensor:
        """The probabilities times D, so that they are of order one."""
        return self.measurement(self.embedding(pixels, weights=ink))

    def naive_probabilities(self, pixels: Tensor, ink: Tensor) -> Tensor:
        """The same numbers from a paper's formulas in plain torch, with every matrix stored."""
        kets = nn.functional.normalize(self.embedding.amplitude[pixels], dim=-1)
        kets = kets * torch.exp(1j * self.embedding.phase[pixels])
        weights = ink / ink.sum(-1, keepdim=True)
        rho = (weights[..., None, None] * (kets[..., :, None] * kets[..., None, :].conj())).sum(1)
        vectors = nn.functional.normalize(torch.view_as_complex(self.measurement.weight), dim=-1)
        projectors = vectors[:, :, None] * vectors[:, None, :].conj()
        return DIM * (rho.flatten(1) @ projectors.flatten(1).mH).real

    def forward(self, pixels: Tensor, ink: Tensor) -> Tensor:
        return self.head(self.probabilities(pixels, ink))


def milliseconds(probabilities: Callable[..., Tensor], inputs: Sequence[Tensor], repeats: int) -> float:
    """The median time of a forward and backward pass, after one warm-up pass."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        probabilities(*inputs).square().sum().backward()
        if inputs[0].device.type != "cpu":
            torch.accelerator.synchronize(inputs[0].device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = make_parser("quickstart", __doc__, data=False).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    images, digits = load_digits(return_X_y=True)
    ink, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(digits)
    data = Split.of_tensors([torch.arange(PIXELS).expand(len(ink), -1), ink], labels)
    train, test = train_test_split(range(len(ink)), test_size=0.25, stratify=digits, random_state=0)
    if args.quick:
        train = train[:320]

    net = DigitNet()
    trainer.fit(net, data[train], Schedule(epochs=20, learning_rate=0.01, anneal=True))
    predicted = trainer.predict(ql.freeze(net), data[test]).argmax(1)  # freezing measures each ket only once
    linear = LogisticRegression(max_iter=1000).fit(ink[train], labels[train]).predict(ink[test])

    batch = [tensor.to(trainer.device) for tensor in data.load(torch.arange(Schedule.batch_size))[0]]
    fused, naive = milliseconds(net.probabilities, batch, 50), milliseconds(net.naive_probabilities, batch, 10)
    report = publish(
        args,
        trainer,
        model=("density-matrix net", classification_metrics(labels[test], predicted)),
        baseline=("logistic regression", classification_metrics(labels[test], linear)),
        majority=majority_metrics(labels[train], labels[test]),
        milliseconds={"qlayers": fused, "naive": naive},
    )
    trainer.print(f"forward and backward: qlayers {fused:.2f} ms, naive torch {naive:.2f} ms, {naive / fused:.1f}x")
    return report


if __name__ == "__main__":
    launch(main)
