"""The plain baseline of the classifiers: logistic regression on the features that the model reads."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler


def fit_linear(
    train: tuple[ArrayLike, ArrayLike],
    validation: tuple[ArrayLike, ArrayLike],
    score: Callable[[ArrayLike, ArrayLike], float] = accuracy_score,
    balanced: bool = False,
) -> Pipeline:
    """A standardised logistic regression with the penalty that scores best on `validation`.

    Args:
        train: Features `[N, D]` and labels `[N]`.
        validation: The same.
        score: From the labels and the predictions, higher being better.
        balanced: Whether every class weighs the same, however rare.
    """
    features, labels = map(np.asarray, train)
    held_out, truth = map(np.asarray, validation)
    weights = "balanced" if balanced else None
    fits = [
        make_pipeline(StandardScaler(), LogisticRegression(C=c, class_weight=weights, max_iter=1000, tol=1e-3)).fit(
            features, labels
        )
        for c in (0.001, 0.01, 0.1, 1.0)
    ]
    return max(fits, key=lambda fit: score(truth, fit.predict(held_out)))
