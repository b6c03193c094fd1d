"""The command line that every example has."""

import argparse
import os
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


class InputError(Exception):
    """A mistake in the user's files or options, shown as a message with no traceback."""


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Reports any exception in the block as an `InputError`, since a damaged file can make a decoder raise anything."""
    try:
        yield
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "strerror", None) or str(error)
        raise InputError(f"{problem}: {cause or repr(error)}") from error


def composed(text: str) -> str:
    """The text in Unicode NFC, so that é compares equal whether it is one character or an e with an accent."""
    return unicodedata.normalize("NFC", text)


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
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the kind of device
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {str(error).splitlines()[0]}") from error
    return device


def output_path(text: str) -> Path:
    """Checks an output path at the start, so that a bad one does not fail only after the training."""
    path = Path(text)
    real = path if os.path.exists(path) else Path(os.path.realpath(path))
    for nearest in (real, *real.parents):
        try:
            nearest.stat()
            break
        except FileNotFoundError:
            continue
        except OSError as error:  # such as a loop of symbolic links, or a file where a folder should be
            raise argparse.ArgumentTypeError(f"cannot write {path}: {error.strerror}") from error
    if not os.access(nearest, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path}: {nearest} is read-only")
    return path


def output_file(text: str) -> Path:
    if (path := output_path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder: name a file")
    return path


def new_folder(text: str) -> Path:
    if (path := output_path(text)).exists():
        raise argparse.ArgumentTypeError(f"{path} exists already: name a new folder")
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
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.barrier()  # gloo aborts the process if Python exits while its threads free a tensor
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
