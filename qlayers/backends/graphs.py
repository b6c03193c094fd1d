"""CUDA graphs. A graph holds the addresses that its kernels read, and does not keep that memory alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_kept: dict[int, object] = {}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_good(value: object) -> None:
    """For something small that a graph reads. Nothing tells when the graph is gone."""
    _kept[id(value)] = value


def note_read(tensor: Tensor) -> None:
    """Mark a tensor's memory if a graph is being captured, which will then read it again in each replay."""
    if is_capturing(tensor.device):
        vars(tensor.untyped_storage())["read_by_a_graph"] = True


def is_read_by_a_graph(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "read_by_a_graph")


def in_a_fresh_thread(function: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's modes, hooks or autocast, and allocates outside any graph's memory.

    An executor would refuse work once the main thread has ended. Early releases of Python 3.12 then refuse any new
    thread, so the caller's own thread serves.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                outcome.set_result(function())
        except BaseException as failure:
            outcome.set_exception(failure)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:
        run()
    return outcome.result()
