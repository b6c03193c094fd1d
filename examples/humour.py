"""Recognise jokes by how uncertain GPT-2 is about the punchline, and how surprised by it (Xie, Li and Pu, ACL 2021).

An SVM reads those two figures and the mean word vectors of set-up and punchline. The word vectors are GPT-2's own,
reduced to 50 principal components, where the paper has GloVe-50. The figures are from five-fold cross-validation on
HaHackathon's two-sentence texts; the seed draws the folds.

--quantum adds the von Neumann entropy of the set-up's density matrix and its overlap with the punchline's.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

import qlayers.functional as F
from examples.common.cli import InputError, launch, make_parser
from examples.common.features import cached, fast_dtype, load_pretrained, mixed_precision
from examples.common.report import classification_metrics, majority_metrics, mean_metrics, publish
from examples.common.training import Trainer
from examples.datasets.hahackathon import read_hahackathon

Joke = tuple[list[int], list[int]]  # the tokens of the set-up and of the punchline
SENTENCE_END = re.compile(
    r"""(?:(?<=[.!?])|(?<=[.!?]["'”’)]))(?<!\bMr\.)(?<!\bMrs\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bSt\.)(?<!\b[A-Z]\.)\s+"""
)
MAX_TOKENS = 64  # in a sentence
JOKES_PER_BATCH = 32


@torch.no_grad()
def uncertainty_and_surprisal(model: Any, jokes: Sequence[Joke]) -> Tensor:
    """The means over each punchline y of −Σ_w p_i(w) ln p_i(w) and of −ln p_i(y_i), `[N, 2]`."""
    ids = pad_sequence([torch.tensor(setup + punchline) for setup, punchline in jokes], batch_first=True)
    with mixed_precision(model.device):  # padding comes last, where a causal model cannot see it
        states = model.base_model(ids.to(model.device), use_cache=False).last_hidden_state
    # Position i − 1 predicts token i. GPT-2's logits are near −100, too coarse in bfloat16, so the head is float32.
    before = [row[len(setup) - 1 :][: len(punchline)] for row, (setup, punchline) in zip(states, jokes, strict=True)]
    log_p = model.get_output_embeddings()(torch.cat(before).float()).log_softmax(-1)
    y = torch.tensor([token for _, punchline in jokes for token in punchline], device=model.device)
    uncertainty = -(log_p.exp() * log_p).sum(-1)
    surprisal = -log_p.gather(1, y[:, None])[:, 0]
    by_joke = torch.stack([uncertainty, surprisal], 1).cpu().split([len(punchline) for _, punchline in jokes])
    return torch.stack([positions.mean(0) for positions in by_joke])


def entropy_and_overlap(setup: Tensor, punchline: Tensor) -> Tensor:
    """S(ρ) and tr(ρσ), `[N, 2]`, where ρ and σ mix the word vectors `[N, L, D]` of each part. Zeros are padding."""
    rho, sigma = F.mix(setup), F.mix(punchline)
    return torch.stack([F.entropy(rho), F.overlap(rho, sigma)], 1)


def split_joke(text: str) -> tuple[str, str] | None:
    """The set-up and punchline of a text that has exactly two sentences."""
    sentences = SENTENCE_END.split(text.strip())
    has_two = len(sentences) == 2 and all(re.search(r"\w", sentence) for sentence in sentences)
    return (sentences[0], sentences[1]) if has_two else None


def language_features(model: Any, jokes: list[Joke]) -> Tensor:
    """`uncertainty_and_surprisal`, cached, in batches of jokes of similar length."""

    def compute() -> dict[str, Tensor]:
        figures = torch.empty(len(jokes), 2)
        by_length = torch.tensor([len(setup + punchline) for setup, punchline in jokes]).argsort(stable=True)
        for rows in tqdm(by_length.split(JOKES_PER_BATCH), desc="reading jokes", leave=False, disable=None):
            figures[rows] = uncertainty_and_surprisal(model, [jokes[row] for row in rows])
        return {"figures": figures}

    return cached(["punchlines", model, str(fast_dtype(model.device)), jokes], compute)["figures"]


@torch.no_grad()
def word_features(table: Tensor, jokes: list[Joke]) -> tuple[Tensor, Tensor]:
    """The mean word vectors of both parts, `[N, 2 D]`, and their `entropy_and_overlap`."""
    table = table - table.mean(0)  # otherwise the direction that all words share would dominate every state
    means, quantum = [], []
    for start in range(0, len(jokes), JOKES_PER_BATCH):
        parts = [[table[ids] for ids in part] for part in zip(*jokes[start : start + JOKES_PER_BATCH], strict=True)]
        means.append(torch.cat([torch.stack([words.mean(0) for words in part]) for part in parts], 1))
        quantum.append(entropy_and_overlap(*(pad_sequence(part, batch_first=True) for part in parts)))
    return torch.cat(means).cpu(), torch.cat(quantum).cpu()


def cross_validate(
    figures: np.ndarray, words: np.ndarray, labels: np.ndarray, folds: int, seed: int
) -> dict[str, dict[str, float]]:
    """The mean test metrics of each classifier. Components and scales are fitted to each fold's training rows."""
    runs: dict[str, list[dict[str, float]]] = {}
    splits = list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(figures, labels))
    for train, test in tqdm(splits, desc="folds", leave=False, disable=None):
        half = words.shape[1] // 2
        components = PCA(min(50, half, 1 + len(train) // 10), random_state=seed)  # fewer for a small sample
        reduce = make_column_transformer((components, slice(0, half)), (components, slice(half, None)))
        reduced = reduce.fit(words[train]).transform(words)
        both = np.hstack([figures, reduced])
        for name, classifier, features in [
            ("SVM", SVC(), both),
            ("logistic regression", LogisticRegression(), both),
            ("SVM without the word vectors", SVC(), figures),
            ("SVM on the word vectors alone", SVC(), reduced),
        ]:
            fitted = make_pipeline(StandardScaler(), classifier).fit(features[train], labels[train])
            runs.setdefault(name, []).append(classification_metrics(labels[test], fitted.predict(features[test])))
        runs.setdefault("majority", []).append(majority_metrics(labels[train], labels[test]))
    return {name: mean_metrics(metrics) for name, metrics in runs.items()}


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = make_parser("humour", __doc__)
    parser.add_argument("--quantum", action="store_true", help="add the set-up's entropy and overlap")
    parser.add_argument("--model", default="openai-community/gpt2", metavar="NAME", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    texts = [row for split in read_hahackathon(args.data) for row in split]
    rows = [(parts, label) for text, label in texts if (parts := split_joke(text))][: 48 if args.quick else None]
    labels, folds = np.array([label for _, label in rows], dtype=int), 5
    if np.bincount(labels, minlength=2).min() < folds:
        raise InputError(f"{folds} folds need at least {folds} jokes and {folds} other texts of two sentences")

    tokenizer, model = load_pretrained(args.model, "AutoModelForCausalLM")
    model.to(trainer.device).eval()
    setups = tokenizer([setup for (setup, _), _ in rows], add_special_tokens=False)["input_ids"]
    punchlines = tokenizer([f" {punchline}" for (_, punchline), _ in rows], add_special_tokens=False)["input_ids"]
    jokes = [(setup[-MAX_TOKENS:], punchline[:MAX_TOKENS]) for setup, punchline in zip(setups, punchlines, strict=True)]
    figures = language_features(model, jokes)
    words, quantum = word_features(model.get_input_embeddings().weight, jokes)
    if args.quantum:
        figures = torch.cat([figures, quantum], 1)

    results = cross_validate(figures.numpy(), words.numpy(), labels, folds, args.seed)
    names = ["uncertainty", "surprisal", "entropy", "overlap"][: figures.shape[1]]
    means = {
        kind: dict(zip(names, figures[labels == label].mean(0).tolist(), strict=True))
        for label, kind in enumerate(["other texts", "jokes"])
    }
    return publish(
        args,
        trainer,
        model=("SVM with entropy and overlap" if args.quantum else "SVM", results.pop("SVM")),
        baseline=("logistic regression", results.pop("logistic regression")),
        majority=results.pop("majority"),
        others=results,
        texts=len(jokes),
        feature_means=means,
    )


if __name__ == "__main__":
    launch(main)
