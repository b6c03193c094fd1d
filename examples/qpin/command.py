"""QPIN: sarcasm detection by measuring the density matrix of an utterance and its context.

With no options it trains QPIN-QM on MUStARD's five folds, beside an SVM on the same features.
--tune also trains the encoder's top layers, once under QPIN and once under a linear head.
It also trains on your own file (--train, --save), and labels new rows with a saved model (--model, --predict).
"""

import json
import os
import random
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from examples.common.cli import InputError, make_parser, output_file, positive
from examples.common.features import TextEncoder
from examples.common.files import replacing
from examples.common.report import classification_metrics, majority_metrics, mean_metrics, publish
from examples.common.training import Schedule, Trainer
from examples.datasets.dialogues import Dialogue, Fold, usual_spellings
from examples.datasets.figlang import read_reddit
from examples.datasets.mustard import read_mustard
from examples.datasets.user_files import read_dialogues, read_training_dialogues
from examples.qpin.classifier import Classifier, Corpus
from examples.qpin.model import CHOICES, Design

ENCODER, LAYER = "google-bert/bert-base-cased", 9
REDDIT_DESIGN = Design(context_turns=2, measurements=800, dropout=0.5)
SCHEDULE, REDDIT_EPOCHS, MIN_STEPS = Schedule(epochs=12, anneal=True), 2, 60
TUNED_ENCODER, TUNED_LAYER, TUNED_ON_CPU, TUNED_CONTEXT = "FacebookAI/roberta-large", 18, 4, 1
TUNED_SCHEDULE = Schedule(epochs=3, batch_size=32, anneal=True, warm_up=0.1)
QUICK_TRAIN_ROWS, QUICK_TEST_ROWS = 64, 32


def build_parser() -> ArgumentParser:
    parser = make_parser("qpin", __doc__)
    add = parser.add_argument
    add("--dataset", choices=["mustard", "friends", "reddit"], help="friends is MUStARD with that show as the test set")
    add("--validate", action="store_true", help="score a fifth of each training set and leave the test rows unseen")
    add = parser.add_argument_group("the model").add_argument
    add("--variant", choices=CHOICES["variant"], help="measure ρ, convolve it, or both (default: qm)")
    add("--composition", choices=CHOICES["composition"], help="how the context joins in (default: mixture)")
    add("--speakers", choices=CHOICES["speakers"], help="how speakers enter (default: none)")
    add("--context-turns", type=positive, metavar="N", help="the latest turns that count (default: 4; reddit: 2)")
    add("--cnn-dim", type=positive, metavar="N", help=f"the size of the matrix to convolve (default: {Design.cnn_dim})")
    add("--epochs", type=positive, metavar="N", help=f"default: {SCHEDULE.epochs}; reddit: {REDDIT_EPOCHS}")
    add("--encoder", metavar="NAME", help=f"a hub name or a folder (default: {ENCODER})")
    add("--layer", type=int, metavar="N", help=f"the encoder's layer (default: {LAYER}; with --encoder, its last)")
    add = parser.add_argument_group(
        "fine-tuning",
        f"The defaults become layer {TUNED_LAYER} of {TUNED_ENCODER}, {TUNED_CONTEXT} turn of context "
        f"and {TUNED_SCHEDULE.epochs} epochs (reddit: {REDDIT_EPOCHS}).",
    ).add_argument
    tune = f"train N layers, the last of them --layer (default: {TUNED_ON_CPU} on a CPU, all on a GPU)"
    add("--tune", type=positive, nargs="?", const=True, default=False, metavar="N", help=tune)
    add = parser.add_argument_group("your own data, as CSV or JSON lines").add_argument
    add("--train", type=Path, metavar="FILE", help="columns: utterance, label; context, speaker, context_speakers")
    add("--test", type=Path, metavar="FILE", help="the rows to score (default: a fifth of --train)")
    add("--save", type=output_file, metavar="MODEL", help="save a model trained on all the training rows")
    add("--model", type=Path, metavar="MODEL", help="a saved model, for --predict")
    add("--predict", type=Path, metavar="FILE", help="label these rows, as JSON lines")
    add("--output", type=output_file, metavar="FILE", help="where --predict writes (default: standard output)")
    return parser


def file_identity(path: Path) -> object:
    """A key that is equal for all names of one file: its links, and on some systems other cases and Unicode forms."""
    return (path.stat().st_dev, path.stat().st_ino) if os.path.exists(path) else os.path.realpath(path)


def check_options(parser: ArgumentParser, args: Namespace) -> None:
    """Refuses options that would be ignored, and outputs that would replace another file of this run."""
    given = {name for name, value in vars(args).items() if value != parser.get_default(name)}
    needs = {"test": "train", "predict": "model", "model": "predict", "output": "predict"}
    for name, other in needs.items():
        if name in given and other not in given:
            parser.error(f"--{name} needs --{other}")
    training = set(vars(args)) - {"predict", "model", "output", "encoder", "device", "seed"}
    for name, excluded in {"predict": training, "train": {"data", "dataset"}}.items():
        if name in given and given & excluded:
            parser.error(f"--{min(given & excluded).replace('_', '-')} does not go with --{name}")
    files = {name: file_identity(value) for name, value in vars(args).items() if isinstance(value, Path)}
    for output in sorted(files.keys() & {"save", "report", "output"}):
        for other, path in files.items():
            if other != output and path == files[output]:
                parser.error(f"--{output} would replace the file given to --{other}")


def by_label(dialogues: Sequence[Dialogue], rows: list[int]) -> list[list[int]]:
    """The rows of each label, in a shuffled order that is the same for every seed."""
    groups = defaultdict(list)
    for row in random.Random(0).sample(rows, len(rows)):
        groups[dialogues[row].label].append(row)
    return list(groups.values())


def hold_out(dialogues: Sequence[Dialogue], rows: list[int]) -> Fold:
    """Splits off a fifth of each label's rows."""
    held = {row for group in by_label(dialogues, rows) for row in group[1::5]}
    if not held:
        raise InputError("there are too few rows to hold any out")
    return [row for row in rows if row not in held], sorted(held)


def small_part(dialogues: Sequence[Dialogue], fold: Fold) -> tuple[list[Dialogue], list[Fold]]:
    parts = []
    for rows, count in zip(fold, (QUICK_TRAIN_ROWS, QUICK_TEST_ROWS), strict=True):
        groups = by_label(dialogues, rows)
        parts.append([dialogues[row] for group in groups for row in group[: max(1, count // len(groups))]])
    return joined(*parts)


def joined(train: list[Dialogue], test: list[Dialogue]) -> tuple[list[Dialogue], list[Fold]]:
    rows = list(range(len(train) + len(test)))
    return train + test, [(rows[: len(train)], rows[len(train) :])]


def read_data(args: Namespace) -> tuple[list[Dialogue], list[Fold]]:
    if args.train is not None:
        dialogues = read_training_dialogues(args.train)
        if args.test is None:
            return dialogues, [hold_out(dialogues, list(range(len(dialogues))))]
        labels = {dialogue.label for dialogue in dialogues}
        return joined(dialogues, list(read_dialogues(args.test, labels=labels).values()))
    if args.dataset == "reddit":
        return read_reddit(args.data)
    return read_mustard(args.data, hold_out_friends=args.dataset == "friends")


def chosen_design(args: Namespace) -> Design:
    design = REDDIT_DESIGN if args.dataset == "reddit" else Design()
    design = replace(design, context_turns=TUNED_CONTEXT) if args.tune else design
    options = {name: getattr(args, name) for name in (*CHOICES, "context_turns", "cnn_dim")}
    return replace(design, **{name: value for name, value in options.items() if value})


def chosen_schedule(args: Namespace, rows: int) -> Schedule:
    schedule = TUNED_SCHEDULE if args.tune else SCHEDULE
    # A small file has few batches, so it needs more epochs to reach enough steps.
    enough = 1 if args.quick else -(-MIN_STEPS // max(1, rows // schedule.batch_size))
    epochs = REDDIT_EPOCHS if args.dataset == "reddit" else max(schedule.epochs, enough)
    return replace(schedule, epochs=args.epochs or epochs)


def chosen_encoder(args: Namespace, device: torch.device) -> tuple[str, int, TextEncoder]:
    """The encoder's name, the layer that QPIN reads, and the encoder."""
    usual_name, usual_layer = (TUNED_ENCODER, TUNED_LAYER) if args.tune else (ENCODER, LAYER)
    name = args.encoder or usual_name
    layer = args.layer if args.layer is not None else usual_layer if name == usual_name else -1
    if args.tune is True:  # --tune was given without a number
        return (
            name,
            layer,
            TextEncoder(name, device, layer, tuned=TUNED_ON_CPU if device.type == "cpu" else sys.maxsize),
        )
    encoder = TextEncoder(name, device, layer, tuned=args.tune)
    if len(encoder.top) < args.tune:
        raise InputError(f"--tune {args.tune} is more than the {len(encoder.top)} layers up to the one that is read")
    return name, layer, encoder


def train(args: Namespace) -> dict[str, Any]:
    dialogues, folds = read_data(args)
    if args.quick:
        dialogues, folds = small_part(dialogues, folds[0])
    # A model that is saved is also trained on the rows that were held out for scoring.
    own_split = args.train is not None and args.test is None
    all_training = list(range(len(dialogues))) if own_split else sorted({row for rows, _ in folds for row in rows})
    if args.validate:
        folds = [hold_out(dialogues, rows) for rows, _ in folds]

    design, schedule = chosen_design(args), chosen_schedule(args, len(folds[0][0]))
    if design.speakers != "none" and not any(dialogue.speaker or dialogue.context_speakers for dialogue in dialogues):
        raise InputError(f"--speakers {design.speakers} needs speakers, and the data has none")

    trainer = Trainer(args.device, args.seed)
    with trainer.accelerator.main_process_first():  # the other processes then find the features in the cache
        name, layer, encoder = chosen_encoder(args, trainer.device)
        heard = (speaker for row in all_training for _, speaker in dialogues[row].turns(design.context_turns))
        corpus = Corpus(dialogues, encoder, design, usual_spellings(heard))
    trainer.print(
        f"{len(dialogues)} utterances, {sum(bool(dialogue.context) for dialogue in dialogues)} with context, "
        f"{sum(bool(dialogue.speaker) for dialogue in dialogues)} with a speaker; {len(set(corpus.labels))} labels"
    )

    scores, baseline_name = [], "linear head" if args.tune else "SVM"
    for number, (rows, scored) in enumerate(folds, 1):
        title = f"fold {number} of {len(folds)}"
        classifier = Classifier.fit(trainer, corpus, rows, design, schedule, title)
        answers = {"metrics": classifier.answers(trainer, corpus, scored)}
        answers["frozen" if args.tune else "baseline"] = classifier.svm_labels(corpus, rows, scored)
        if args.tune:
            linear = Classifier.fit(trainer, corpus, rows, design, schedule, f"{title}, linear head", linear=True)
            answers["baseline"] = linear.answers(trainer, corpus, scored)
        seen, truth = ([corpus.labels[row] for row in part] for part in (rows, scored))
        fold = {key: classification_metrics(truth, labels) for key, labels in answers.items()}
        scores.append(fold | {"majority": majority_metrics(seen, truth)})
        ours, plain = fold["metrics"]["accuracy"], fold["baseline"]["accuracy"]
        trainer.print(f"{title}: accuracy {ours:.3f}, {baseline_name} {plain:.3f}, on {len(scored)} rows")
    mean = {key: mean_metrics([fold[key] for fold in scores]) for key in scores[0]}
    report = publish(
        args,
        trainer,
        model=(f"QPIN-{design.variant.upper()}", mean["metrics"]),
        baseline=(baseline_name, mean["baseline"]),
        majority=mean["majority"],
        others={"SVM on the frozen layers": mean["frozen"]} if args.tune else None,
        folds=scores,
        design=vars(design),
        epochs=schedule.epochs,
        tuned_layers=len(encoder.top),
    )

    if args.save is not None:
        if all_training != folds[-1][0]:
            classifier = Classifier.fit(trainer, corpus, all_training, design, schedule, "all training rows")
        source = str(Path(name).resolve()) if Path(name).is_dir() else name
        if trainer.is_main:
            classifier.save(args.save, source, layer, encoder)
        trainer.print(f"saved {args.save}, trained on {len(all_training)} rows")
    return report


def predict(args: Namespace) -> None:
    dialogues = read_dialogues(args.predict, labelled=False)
    trainer = Trainer(args.device, args.seed)
    with trainer.accelerator.main_process_first():
        classifier, encoder = Classifier.load(args.model, trainer.device, args.encoder)
        corpus = Corpus(list(dialogues.values()), encoder, classifier.design, classifier.speakers)
    probabilities = classifier.probabilities(trainer, corpus, list(range(len(dialogues))))
    lines = []
    for (row, dialogue), chances in zip(dialogues.items(), probabilities, strict=True):
        answer = {
            "row": row,
            "utterance": dialogue.utterance,
            "label": classifier.labels[chances.argmax()],
            "probabilities": {label: round(float(p), 4) for label, p in zip(classifier.labels, chances, strict=True)},
        }
        lines.append(json.dumps(answer))
    if args.output is None:
        trainer.print(*lines, sep="\n")
    elif trainer.is_main:
        with replacing(args.output) as scratch:
            scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> dict[str, Any] | None:
    parser = build_parser()
    args = parser.parse_args(argv)
    check_options(parser, args)
    if args.predict is None:
        return train(args)
    predict(args)
    return None
