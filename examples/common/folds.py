"""Training and testing a classifier of one or more tasks on the folds of a data set.

A model returns, and `Fold.targets` gives, a dict with one entry for each task. The first task is the main one.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import qlayers as ql
from examples.common.cli import InputError
from examples.common.report import Metrics, classification_metrics
from examples.common.training import Schedule, Split, Trainer

Tasks = dict[str, Tensor]
Model = TypeVar("Model", bound=nn.Module)
PARTS = 10


@dataclass(frozen=True)
class Fold:
    """Functions from row numbers to a model's arguments and to its labels, and the rows of each part."""

    inputs: Callable[[Tensor], Sequence[Any]]
    targets: Callable[[Tensor], Tasks]
    train: Tensor
    validation: Tensor | None  # used to choose the epoch; without it the last epoch is kept
    test: Tensor

    def split(self, rows: Tensor) -> Split:
        return Split(rows, lambda batch: (self.inputs(batch), self.targets(batch)))

    def without_test(self) -> "Fold":
        """Scores the validation rows in place of the test rows, for choosing settings."""
        return self if self.validation is None else replace(self, test=self.validation)


class Heads(nn.ModuleDict):
    """One linear classifier for each task, given by its name and its number of classes."""

    def __init__(self, width: int, classes: dict[str, int]) -> None:
        super().__init__({task: nn.Linear(width, count) for task, count in classes.items()})

    def forward(self, features: Tensor) -> Tasks:
        return {task: head(features) for task, head in self.items()}


def consecutive(sizes: Sequence[int]) -> list[Tensor]:
    """The row numbers of consecutive parts of these sizes."""
    return list(torch.arange(sum(sizes)).split(list(sizes)))


def cross_validation(keys: Sequence[Hashable], folds: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Training, validation and test rows for 2, 5 or 10 folds, the same for every seed.

    Each row is tested once, a tenth validate, and rows with equal keys, such as repeated texts, stay together.
    """
    groups = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if len(groups) < PARTS:
        raise InputError(f"cross-validation needs at least {PARTS} distinct rows, but there are {len(groups)}")
    shuffled = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))
    part, tested = shuffled[[groups[key] for key in keys]] % PARTS, PARTS // folds
    places = [(part - fold * tested) % PARTS for fold in range(folds)]
    rows = torch.arange(len(keys))
    return [(rows[place > tested], rows[place == tested], rows[place < tested]) for place in places]


def summed_cross_entropy(logits: Tasks, labels: Tasks) -> Tensor:
    return torch.stack([nn.functional.cross_entropy(logits[task], labels[task]) for task in labels]).sum()


def train_fold(
    trainer: Trainer,
    model: Model,
    fold: Fold,
    schedule: Schedule,
    loss: Callable[[Tasks, Tasks], Tensor] = summed_cross_entropy,
) -> Model:
    """Trains `model`, and keeps the epoch with the best validation accuracy, averaged over the tasks."""

    def accuracy() -> float:
        assert fold.validation is not None
        logits, labels = trainer.predict(model, fold.split(fold.validation)), fold.targets(fold.validation)
        return fmean((logits[task].argmax(-1) == labels[task]).float().mean().item() for task in labels)

    validate = None if fold.validation is None else accuracy
    trainer.fit(model, fold.split(fold.train), schedule, loss=loss, validate=validate, title=type(model).__name__)
    return model


def pooled_metrics(folds: Sequence[Fold], predicted: Sequence[Tasks]) -> Metrics:
    """Accuracy and weighted F1 over the test rows of all folds. Those of further tasks have the task as a prefix."""
    labels = [fold.targets(fold.test) for fold in folds]
    metrics: Metrics = {}
    for position, task in enumerate(labels[0]):
        figures = classification_metrics(*(torch.cat([each[task] for each in side]) for side in (labels, predicted)))
        metrics |= {f"{task}_{name}" if position else name: figures[name] for name in ("accuracy", "f1")}
    return metrics


def score_models(trainer: Trainer, models: Sequence[nn.Module], folds: Sequence[Fold]) -> Metrics:
    """The test metrics of trained models, one for each fold."""
    frozen = map(ql.freeze, models)  # one at a time, since each may cache a table of its words' outcomes
    outputs = [trainer.predict(model, fold.split(fold.test)) for model, fold in zip(frozen, folds, strict=True)]
    return pooled_metrics(folds, [{task: logits.argmax(-1) for task, logits in each.items()} for each in outputs])


def train_and_score(
    trainer: Trainer,
    build: Callable[[], nn.Module],
    folds: Sequence[Fold],
    schedule: Schedule,
    loss: Callable[[Tasks, Tasks], Tensor] = summed_cross_entropy,
) -> Metrics:
    """Trains a new model on each fold, and returns the test metrics."""
    return score_models(trainer, [train_fold(trainer, build(), fold, schedule, loss) for fold in folds], folds)


def score_majority(folds: Sequence[Fold]) -> Metrics:
    """The test metrics of always predicting each fold's most frequent training label."""
    answers = []
    for fold in folds:
        seen, asked = fold.targets(fold.train), fold.targets(fold.test)
        answers.append({task: seen[task].mode().values.expand_as(asked[task]) for task in seen})
    return pooled_metrics(folds, answers)
