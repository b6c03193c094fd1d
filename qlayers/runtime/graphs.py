"""CUDA graphs. A graph holds the addresses that its kernels read, and does not keep that memory alive."""

import torch
from torch import Tensor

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
