"""CUDA graphs. A graph holds the addresses that its kernels read, and does not keep that memory alive."""

import torch

_kept: dict[int, object] = {}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_good(value: object) -> None:
    """For something small that a graph reads. Nothing tells when the graph is gone."""
    _kept[id(value)] = value
