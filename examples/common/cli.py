"""The command line that every example has."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch


class InputError(Exception):
    """A mistake in the user's files or options, shown as a message with no traceback."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2**32 - 1, not {text}")
    return int(text)


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the kind of device
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {str(error).splitlines()[0]}") from error
    return device


def output_file(text: str) -> Path:
    """Refuses now a path that would otherwise fail only after the training."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder: name a file")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: {nearest} is not a folder")
    return path


def make_parser(name: str, description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    """The common options of `python -m examples.NAME`, to which an example adds its own."""
    parser = argparse.ArgumentParser(
        f"python -m examples.{name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if data:
        parser.add_argument("--data", type=Path, metavar="DIR", help="the data set's folder (default: download it)")
    parser.add_argument("--quick", action="store_true", help="use a small part of the data")
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="random seed (default: 0)")
    parser.add_argument(
        "--device", type=usable_device, metavar="D", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)"
    )
    parser.add_argument("--report", type=output_file, metavar="FILE", help="write the figures as JSON")
    return parser


def launch(main: Callable[[], object]) -> None:
    """Runs an example's `main` as a program."""
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
