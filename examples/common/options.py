"""The further options of the examples that run on several data sets."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from examples.common.cli import make_parser, positive
from examples.common.training import Schedule

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Row = TypeVar("Row")


def dataset_parser(name: str, description: str | None, datasets: Sequence[str], encoder: bool = True) -> ArgumentParser:
    parser = make_parser(name, description)
    parser.add_argument(
        "--dataset", choices=datasets, default=datasets[0], help=f"which one --data holds (default: {datasets[0]})"
    )
    if encoder:
        parser.add_argument(
            "--encoder", default=SMALL_ENCODER, metavar="NAME", help="a hub name or a folder (default: %(default)s)"
        )
    parser.add_argument("--epochs", type=positive, metavar="N", help="train this long (default: by data set)")
    parser.add_argument("--validate", action="store_true", help="score validation rows and leave the test rows unseen")
    return parser


def chosen_schedule(args: Namespace, default: Schedule) -> Schedule:
    return replace(default, epochs=args.epochs or (min(3, default.epochs) if args.quick else default.epochs))


def thinned(rows: list[Row], args: Namespace, count: int) -> list[Row]:
    """All the rows or, with `--quick`, about `count` evenly spaced ones."""
    return rows[:: max(1, len(rows) // count)] if args.quick else rows
