"""Classify thirteen styles with one encoder-decoder, relate them, and write in one (Kang and Hovy, ACL 2021).

T5-small's encoder is frozen and its decoder is trained on all styles together. The single-style classifiers are
logistic regressions on the same encoder, and with --separate also one decoder for each style. xSLUE's own files are
not used, so no figure is comparable with the paper's. --data is the folder that holds the folders hummingbird,
stanford_politeness, emobank, cr, mmsd2 and hahackathon.

--quantum replaces the decoder with one density matrix that all styles share, and one measurement for each style.
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor, nn

from examples.common.cli import InputError, composed, launch, make_parser, positive
from examples.common.features import TextEncoder, TokenFeatures, load_pretrained
from examples.common.linear import fit_linear
from examples.common.report import Metrics, format_table, mean_metrics, publish
from examples.common.training import Batch, Schedule, Split, Trainer
from examples.datasets.style_sets import STYLES, Splits, read_styles
from examples.styles.models import SharedDecoder, SharedState

NAMES = list(STYLES)
TRAIN, VALIDATION, TEST = range(3)


def macro_f1(labels: ArrayLike, predicted: ArrayLike) -> float:
    return float(f1_score(labels, predicted, labels=[0, 1], average="macro", zero_division=0))


class Questions:
    """Every labelled pair of a text and a style, with at most `limits[split]` of each style in a split."""

    def __init__(self, styles: dict[str, Splits], limits: Sequence[int], encoder: TextEncoder) -> None:
        texts: dict[str, int] = {}
        table = []
        for style, name in enumerate(NAMES):
            for split, rows in enumerate(styles[name]):
                # One row of each label goes first, so that even the smallest sample has both labels.
                firsts = list({label: (text, label) for text, label in reversed(rows)}.values())
                if len(firsts) < 2:
                    raise InputError(f"{name} needs both of its labels among its training, validation and test texts")
                kept = (firsts + [row for row in rows if row not in firsts])[: max(2, limits[split])]
                table += [(texts.setdefault(text, len(texts)), style, label, split) for text, label in kept]
        self.text, self.style, self.label, self.split = torch.tensor(table).T
        self.features = encoder(list(texts))
        kinds = 2 * self.style + self.label
        counts = kinds[self.split == TRAIN].bincount().view(-1, 2)
        self.weight = (counts.float().mean(1, keepdim=True) / counts).flatten()[kinds]  # balances each style's labels

    def rows(self, split: int, styles: Sequence[int]) -> Tensor:
        return ((self.split == split) & torch.isin(self.style, torch.tensor(styles))).nonzero()[:, 0]

    def load(self, rows: Tensor) -> Batch:
        states, _, mask = self.features.pad(self.text[rows])
        return [states, mask, self.style[rows]], (self.label[rows], self.weight[rows])

    def score(self, rows: Tensor, predicted: Tensor) -> dict[str, Metrics]:
        """The figures of each style among `rows`."""
        scores = {}
        for style in self.style[rows].unique():
            truth, answers = (labels[self.style[rows] == style] for labels in (self.label[rows], predicted))
            scores[NAMES[style]] = {"accuracy": float(accuracy_score(truth, answers)), "f1": macro_f1(truth, answers)}
        return scores

    def evaluate(self, trainer: Trainer, model: nn.Module, split: int, styles: Sequence[int]) -> dict[str, Metrics]:
        rows = self.rows(split, styles)
        rows = rows[self.features.offsets.diff()[self.text[rows]].argsort(stable=True)]  # less padding
        return self.score(rows, trainer.predict(model, Split(rows, self.load)).argmax(1))


def weighted_loss(log_p: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
    return (nn.functional.nll_loss(log_p, target[0], reduction="none") * target[1]).mean()


def ask(trainer: Trainer, model: nn.Module, texts: TokenFeatures, style: int) -> Tensor:
    """ln p(label | text) of one style, `[N, 2]`."""

    def load(rows: Tensor) -> Batch:
        states, _, mask = texts.pad(rows)
        return [states, mask, torch.full_like(rows, style)], None

    order = texts.offsets.diff().argsort(stable=True)
    return trainer.predict(model, Split(order, load))[order.argsort()]


def correlations(trainer: Trainer, model: nn.Module, texts: TokenFeatures, names: Sequence[str]) -> np.ndarray:
    """Pearson's r between the predicted probabilities of the styles `names`, over the texts."""
    return np.corrcoef([ask(trainer, model, texts, NAMES.index(name))[:, 1].exp().numpy() for name in names])


def write_samples(args: Namespace, trainer: Trainer, model: nn.Module, encoder: TextEncoder) -> dict[str, list[str]]:
    """Continuations of the prompt: unguided, and guided to each label of the style, from the same random numbers."""
    from examples.styles.generation import Judge, StyleGuide, generate  # imports transformers, which takes seconds

    tokenizer, writer = load_pretrained(args.language_model, "AutoModelForCausalLM")
    writer.to(trainer.device)
    tokens = 3 if args.quick else 16

    def judge(label: int) -> Judge:
        return lambda texts: ask(trainer, model, encode_once(encoder, texts), NAMES.index(args.style))[:, label]

    guides = {"unguided": StyleGuide(tokenizer, judge(0), 0)}
    guides |= {word: StyleGuide(tokenizer, judge(y), args.strength) for y, word in enumerate(STYLES[args.style])}
    samples = {}
    for name, guide in guides.items():
        torch.manual_seed(args.seed)
        samples[name] = [generate(writer, tokenizer, args.prompt, guide, tokens) for _ in range(args.samples)]
    return samples


def encode_once(encoder: TextEncoder, texts: list[str]) -> TokenFeatures:
    """Encodes texts without the cache, since they will not be needed again."""
    return TokenFeatures(**encoder.encode(encoder.tokenizer(texts)["input_ids"]))


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = make_parser("styles", __doc__)
    parser.add_argument("--quantum", action="store_true", help="one shared state, one measurement for each style")
    parser.add_argument("--separate", action="store_true", help="also train the model anew for each style alone")
    parser.add_argument("--rows", type=positive, default=1000, metavar="N", help="to train on, a style (default: 1000)")
    parser.add_argument("--epochs", type=positive, metavar="N", help="(default: 3; with --quantum, 8)")
    parser.add_argument("--model", default="google-t5/t5-small", metavar="NAME", help="a T5 (default: %(default)s)")
    writing = parser.add_argument_group("generation")
    writing.add_argument("--style", choices=NAMES, default="sentiment", help="(default: %(default)s)")
    writing.add_argument("--prompt", type=composed, default="I bought this phone last week and", metavar="TEXT")
    writing.add_argument("--samples", type=positive, default=1, metavar="N", help="for each label (default: 1)")
    writing.add_argument("--strength", type=float, default=5.0, metavar="X", help="power of p(style | x) (default: 5)")
    writing.add_argument("--language-model", default="openai-community/gpt2", metavar="NAME", help="gives p(x)")
    args = parser.parse_args(argv)
    if not 0 <= args.strength < math.inf:
        parser.error(f"--strength must be a finite number from 0 up, not {args.strength}")
    if not args.prompt.strip() or len(args.prompt.encode()) > 500:
        parser.error("--prompt must hold some text, of at most 500 bytes")
    args.epochs = args.epochs or (1 if args.quick else 8 if args.quantum else 3)
    return args


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = parse(argv)
    trainer = Trainer(args.device, args.seed)
    styles, human = read_styles(args.data)
    encoder = TextEncoder(args.model, trainer.device, kind="T5EncoderModel")
    questions = Questions(styles, (4, 2, 2) if args.quick else (args.rows, 200, 600), encoder)
    t5 = None if args.quantum else load_pretrained(args.model, "T5ForConditionalGeneration")[1]
    schedule = Schedule(args.epochs, 32, 3e-3 if args.quantum else 5e-4, anneal=True, max_gradient_norm=1.0)
    every = list(range(len(NAMES)))

    def train(chosen: list[int]) -> tuple[nn.Module, list[dict[str, float]]]:
        model = SharedState(encoder.dim, len(NAMES)) if args.quantum else SharedDecoder(t5, encoder.tokenizer, STYLES)

        def validate() -> float:
            return mean_metrics(list(questions.evaluate(trainer, model, VALIDATION, chosen).values()))["f1"]

        data = Split(questions.rows(TRAIN, chosen), questions.load)
        groups = model.parameter_groups() if isinstance(model, SharedDecoder) else None
        return model, trainer.fit(model, data, schedule, loss=weighted_loss, validate=validate, parameters=groups)

    model, history = train(every)
    name = "shared state" if args.quantum else "shared decoder"
    results = {name: questions.evaluate(trainer, model, TEST, every), "logistic": {}, "majority": {}}
    means, linear = questions.features.mean()[questions.text], {}
    for style in every:
        *seen, test = (questions.rows(split, [style]) for split in (TRAIN, VALIDATION, TEST))
        train_set, validation_set = ((means[rows], questions.label[rows]) for rows in seen)
        linear[NAMES[style]] = fitted = fit_linear(train_set, validation_set, macro_f1, balanced=True)
        results["logistic"] |= questions.score(test, torch.from_numpy(fitted.predict(means[test].numpy())))
        results["majority"] |= questions.score(test, train_set[1].mode().values.expand_as(test))
        if args.separate:
            results.setdefault("separate", {}).update(questions.evaluate(trainer, train([style])[0], TEST, [style]))
    trainer.print(
        "Macro F1", format_table({s: {row: results[row][s]["f1"] for row in results} for s in NAMES}), sep="\n"
    )

    tweets = encoder([text for text, _ in styles["sarcasm"][TEST][: 4 if args.quick else 300]])
    links = correlations(trainer, model, tweets, NAMES)
    pairs = sorted(zip(*np.triu_indices(len(NAMES), 1), strict=True), key=lambda pair: -abs(links[pair]))
    trainer.print("\nStrongest links:", ", ".join(f"{NAMES[a]}-{NAMES[b]} {links[a, b]:+.2f}" for a, b in pairs[:5]))
    held_out = encoder([text for text, _ in human["joy"][: 4 if args.quick else None]])
    predicted = correlations(trainer, model, held_out, list(human))
    annotated = np.corrcoef([[label for _, label in rows] for rows in human.values()])
    upper = np.triu_indices(len(human), 1)
    agreement = float(np.corrcoef(predicted[upper], annotated[upper])[0, 1])
    trainer.print(f"Predicted links against those of Hummingbird's human labels: r = {agreement:.2f}\n")

    samples, judged = write_samples(args, trainer, model, encoder), {}
    for guide, texts in samples.items():
        p = linear[args.style].predict_proba(encode_once(encoder, texts).mean().numpy())[:, 1]
        judged[guide] = float(p.mean())
        trainer.print(f"{guide} ({STYLES[args.style][1]} by the logistic regression: {judged[guide]:.2f})")
        trainer.print(*(f"  {text!r}" for text in texts), sep="\n")

    overall = {row: mean_metrics(list(by_style.values())) for row, by_style in results.items()}
    return publish(
        args,
        trainer,
        model=(name, overall[name]),
        baseline=("logistic regression for each style", overall["logistic"]),
        majority=overall["majority"],
        others={"the same model for each style": overall["separate"]} if args.separate else None,
        by_style=results,
        correlations={
            style: dict(zip(NAMES, row, strict=True)) for style, row in zip(NAMES, links.tolist(), strict=True)
        },
        agreement_with_humans=agreement,
        samples=samples,
        samples_judged=judged,
        history=history,
    )


if __name__ == "__main__":
    launch(main)
