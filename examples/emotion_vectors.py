"""Represent each emotion as the mean soft label of its examples (Wang and Zong, ACL 2021).

A classifier on a frozen encoder gives the soft labels of GoEmotions' 27 emotions. The similarities between emotions
are compared with those of their names' word vectors, used to map 21 emotions to the six basic ones, checked against
the similarities that MELD gives, and drawn in two dimensions (--plot).

--quantum represents an emotion as the density matrix that mixes its examples' kets sqrt(p), and compares by fidelity.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import KernelPCA
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common.cli import InputError, launch, make_parser, output_file, positive
from examples.common.features import TextEncoder
from examples.common.files import replacing
from examples.common.linear import fit_linear
from examples.common.options import SMALL_ENCODER
from examples.common.report import Metrics, publish
from examples.common.training import Schedule, Split, Trainer
from examples.datasets import meld
from examples.datasets.goemotions import Comment, read_ekman, read_goemotions

BASIC = sorted(set(meld.EMOTIONS) - {"neutral"})  # Ekman's six


def cosines(vectors: Tensor) -> Tensor:
    unit = nn.functional.normalize(vectors)
    return unit @ unit.T


def centres(soft_labels: Tensor, members: Tensor) -> Tensor:
    """Each category's mean soft label, `[C, C]`, from soft labels `[N, C]` and bool `members` `[N, C]`."""
    return torch.stack([soft_labels[rows].mean(0) for rows in members.T])


def category_states(soft_labels: Tensor, members: Tensor) -> ql.DensityMatrix:
    """ρ_c = the mean of |√p⟩⟨√p|. Its diagonal is the centre; the rest says which emotions occur together."""
    return ql.DensityMatrix.from_state(F.stack([F.mix(soft_labels[rows].sqrt()) for rows in members.T]))


def vector_similarity(soft_labels: Tensor, members: Tensor) -> Tensor:
    return cosines(centres(soft_labels, members))


def state_similarity(soft_labels: Tensor, members: Tensor) -> Tensor:
    rho = category_states(soft_labels, members)
    return F.fidelity(rho[:, None], rho[None])


def diagonal_similarity(soft_labels: Tensor, members: Tensor) -> Tensor:
    """The fidelity of the diagonals alone, which is the control for `state_similarity`."""
    roots = centres(soft_labels, members).sqrt()
    return F.measure(roots, roots)


@dataclass(frozen=True)
class Corpus:
    """The training, validation and test texts of some emotions: features `[N, D]` and bool members `[N, C]`."""

    names: list[str]
    features: list[Tensor]
    members: list[Tensor]

    def pairs(self, split: int) -> tuple[Tensor, Tensor]:
        """Features and labels, with a text repeated for each emotion that it has."""
        rows, labels = self.members[split].nonzero().T
        return self.features[split][rows], labels

    def accuracy(self, split: int, scores: Tensor) -> float:
        """How often the emotion with the best score is among the text's labels."""
        return self.members[split].gather(1, scores.argmax(1, keepdim=True)).float().mean().item()


def make_corpus(splits: list[list[Comment]], names: list[str], encoder: TextEncoder, quick: bool) -> Corpus:
    """Leaves out the texts with none of the emotions `names`, such as the neutral ones."""
    features, members = [], []
    for split, title in zip(splits, ("training", "validation", "test"), strict=True):
        table = torch.tensor([[name in emotions for name in names] for _, emotions in split]).view(-1, len(names))
        if absent := [name for name, found in zip(names, table.any(0), strict=True) if not found]:
            raise InputError(f"the {title} texts have no example of {', '.join(absent)}")
        rows = (table & (table.cumsum(0) <= 2) if quick else table).any(1).nonzero()[:, 0]
        features.append(encoder([split[row][0] for row in rows.tolist()]).mean())
        members.append(table[rows])
    return Corpus(names, features, members)


Labeller = Callable[[Tensor], Tensor]  # features -> soft labels


def neural_labeller(corpus: Corpus, trainer: Trainer, epochs: int) -> Labeller:
    features, labels = corpus.pairs(0)
    dim, classes = features.shape[1], len(corpus.names)
    model = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 256), nn.GELU(), nn.Dropout(0.3), nn.Linear(256, classes))

    def label(texts: Tensor) -> Tensor:
        return trainer.predict(model, Split.of_tensors([texts], texts), 1024).softmax(1)

    schedule = Schedule(epochs, batch_size=128, learning_rate=2e-3, weight_decay=0.05, anneal=True)
    data = Split.of_tensors([features], labels)
    trainer.fit(model, data, schedule, validate=lambda: corpus.accuracy(1, label(corpus.features[1])))
    return label


def linear_labeller(corpus: Corpus) -> Labeller:
    model = fit_linear(corpus.pairs(0), corpus.pairs(1))
    return lambda texts: torch.from_numpy(model.predict_proba(texts.numpy())).float()


def nearest_basic(similarity: Tensor, names: list[str]) -> dict[str, str]:
    """For each emotion that is not basic, the most similar basic one."""
    nearest = similarity[:, [names.index(name) for name in BASIC]].argmax(1)
    return {name: BASIC[basic] for name, basic in zip(names, nearest, strict=True) if name not in BASIC}


def pair_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's r between two tables of similarities, over the pairs of different emotions."""
    pairs = np.triu_indices(len(first), 1)
    return float(np.corrcoef(first.numpy()[pairs], second.numpy()[pairs])[0, 1])


def judge(similarity: Tensor, names: list[str], groups: dict[str, str]) -> Metrics:
    """Agreement with Ekman's groups: of the mapping, and how often a pair within a group outranks a pair across two."""
    pairs = np.triu_indices(len(names), 1)
    together = [groups[names[a]] == groups[names[b]] for a, b in zip(*pairs, strict=True)]
    mapped = [groups[name] == basic for name, basic in nearest_basic(similarity, names).items()]
    return {"mapping": float(np.mean(mapped)), "pair_auc": float(roc_auc_score(together, similarity.numpy()[pairs]))}


def draw(similarity: Tensor, names: list[str], groups: dict[str, str], path: Path) -> None:
    """Places the emotions by kernel PCA of the logarithm of their similarity, coloured by Ekman's groups."""
    from matplotlib.figure import Figure

    kernel = similarity.double().clamp_min(1e-6).log().numpy()
    points = KernelPCA(2, kernel="precomputed").fit_transform(kernel)
    figure = Figure(figsize=(9, 7), layout="constrained")
    ax = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "xmargin": 0.1})
    for basic in BASIC:
        ax.scatter(*points[[groups[name] == basic for name in names]].T, label=basic)
    for name, point in zip(names, points, strict=True):
        ax.annotate(name, point, xytext=(0, 5), textcoords="offset points", ha="center", fontsize=8, parse_math=False)
    figure.legend(loc="outside right upper", frameon=False)
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())


def read_second_corpus(folder: Path | None, data: Path | None) -> list[list[Comment]]:
    if folder is None and data is not None and (beside := data.resolve().parent / "meld").is_dir():
        folder = beside
    try:
        splits = meld.read_meld(folder)
    except InputError as error:
        raise InputError(str(error).replace("--data", "--meld")) from error
    return [[(turn.text, [meld.EMOTIONS[turn.emotion]]) for turns in split for turn in turns] for split in splits]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = make_parser("emotion_vectors", __doc__)
    parser.add_argument("--quantum", action="store_true", help="compare density matrices by fidelity")
    parser.add_argument("--meld", type=Path, metavar="DIR", help="(default: `meld` beside --data, or download it)")
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="draw the emotions, as .png, .svg or .pdf")
    parser.add_argument("--encoder", default=SMALL_ENCODER, metavar="NAME", help="(default: %(default)s)")
    parser.add_argument("--epochs", type=positive, default=6, metavar="N", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    if args.plot is not None and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, not {args.plot.name}")
    trainer = Trainer(args.device, args.seed)
    comments, groups = read_goemotions(args.data), read_ekman(args.data)
    utterances, names = read_second_corpus(args.meld, args.data), sorted(groups)
    if not set(groups.values()) == set(BASIC) < set(names):
        raise InputError(f"the Ekman mapping must list {', '.join(BASIC)}, each with itself and its finer emotions")

    encoder = TextEncoder(args.encoder, trainer.device)
    corpora = make_corpus(comments, names, encoder, args.quick), make_corpus(utterances, BASIC, encoder, args.quick)
    main_corpus, basic = corpora[0], [names.index(name) for name in BASIC]
    table = encoder.model.get_input_embeddings().weight.detach().float().cpu()
    pieces = encoder.tokenizer(names, add_special_tokens=False)["input_ids"]
    words = cosines(torch.stack([table[ids].mean(0) for ids in pieces]) - table.mean(0))

    def study(labellers: list[Labeller], compare: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Metrics]:
        first, second = (
            compare(label(corpus.features[0]), corpus.members[0])
            for label, corpus in zip(labellers, corpora, strict=True)
        )
        return first, {
            "accuracy": main_corpus.accuracy(2, labellers[0](main_corpus.features[2])),
            **judge(first, names, groups),
            "r_meld": pair_correlation(first[basic][:, basic], second),
            "r_words": pair_correlation(first, words),
        }

    neural = [neural_labeller(corpus, trainer, args.epochs) for corpus in corpora]
    compare = state_similarity if args.quantum else vector_similarity
    similarity, metrics = study(neural, compare)
    others = {"word vectors": judge(words, names, groups)}
    if args.quantum:
        others["diagonals alone"] = study(neural, diagonal_similarity)[1]
    mapping = nearest_basic(similarity, names)
    for name in BASIC:
        trainer.print(f"{name}: {', '.join(emotion for emotion in mapping if mapping[emotion] == name)}")
    counts, truth = main_corpus.members[0].sum(0), [groups[name] for name in mapping]
    report = publish(
        args,
        trainer,
        model=("density matrices" if args.quantum else "emotion vectors", metrics),
        baseline=("from logistic regression", study(list(map(linear_labeller, corpora)), compare)[1]),
        majority={
            "accuracy": main_corpus.accuracy(2, counts.expand_as(main_corpus.members[2])),
            "mapping": max(map(truth.count, BASIC)) / len(truth),
        },
        others=others,
        nearest_basic=mapping,
        emotions=names,
        similarity=similarity.tolist(),
    )
    if args.plot is not None and trainer.is_main:
        draw(similarity, names, groups, args.plot)
    return report


if __name__ == "__main__":
    launch(main)
