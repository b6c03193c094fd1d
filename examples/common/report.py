"""Computing, printing and saving test metrics."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

import qlayers as ql
from examples.common.files import replacing
from examples.common.training import Trainer

Metrics = dict[str, float]


def classification_metrics(labels: ArrayLike, predicted: ArrayLike) -> Metrics:
    """Accuracy, and precision, recall and F1 weighted by the classes' sizes."""
    precision, recall, f1, _ = precision_recall_fscore_support(labels, predicted, average="weighted", zero_division=0)
    accuracy = accuracy_score(labels, predicted)
    return {"accuracy": float(accuracy), "precision": float(precision), "recall": float(recall), "f1": float(f1)}


def majority_metrics(train_labels: ArrayLike, test_labels: ArrayLike) -> Metrics:
    """The metrics of always predicting the most frequent training label."""
    classes, counts = np.unique(np.asarray(train_labels), return_counts=True)
    return classification_metrics(test_labels, np.full(np.shape(test_labels), classes[counts.argmax()]))


def mean_metrics(runs: Sequence[Metrics]) -> Metrics:
    """The mean over folds or seeds."""
    return {name: fmean(run[name] for run in runs) for name in runs[0]}


def format_table(rows: Mapping[str, Metrics]) -> str:
    """A table with one line for each model and one column for each metric."""
    columns = list(dict.fromkeys(name for metrics in rows.values() for name in metrics))
    lines = {"": columns} | {
        title: [f"{metrics[name]:.3f}" if name in metrics else "" for name in columns]
        for title, metrics in rows.items()
    }
    first, rest = max(map(len, lines)), max(6, *map(len, columns)) + 2
    return "\n".join(title.ljust(first) + "".join(cell.rjust(rest) for cell in cells) for title, cells in lines.items())


def publish(
    args: Namespace,
    trainer: Trainer,
    *,
    model: tuple[str, Metrics],
    baseline: tuple[str, Metrics],
    majority: Metrics | None = None,
    others: Mapping[str, Metrics] | None = None,
    **details: Any,
) -> dict[str, Any]:
    """Prints the figures and writes them to `--report`, in the main process only.

    Args:
        args: The parsed command line, saved as `options`.
        trainer: Says which process and device this is.
        model: The main model's name and test figures, saved as `metrics`.
        baseline: The same for its plain baseline.
        majority: The majority class's figures, for a classifier.
        others: Further rows of the table, by name.
        **details: Anything else that JSON can hold; saved but not printed.

    Returns:
        The report.
    """
    table = dict([model, baseline]) | dict(others or {})
    report: dict[str, Any] = {"metrics": model[1], "baseline": baseline[1]}
    if majority is not None:
        table["majority class"] = report["majority"] = majority
    if others:
        report["others"] = dict(others)
    backend = ql.active_backend(trainer.device)
    report |= {
        "model_name": model[0],
        "baseline_name": baseline[0],
        "backend": backend,
        "options": vars(args),
    } | details
    trainer.print(f"{format_table(table)}\nback end: {backend} on {trainer.device}")
    if args.report is not None and trainer.is_main:
        with replacing(args.report) as path:
            path.write_text(json.dumps(report, indent=2, default=str) + "\n", encoding="utf-8")
    return report
