"""Apple's GPUs have no float64 and no complex QR, so steps that need them are taken on the CPU."""

from typing import Any

import torch
from torch import Tensor

from qlayers.runtime.entry import Function, wrapping
from qlayers.runtime.record import DOUBLE

WITHOUT_DOUBLE = ("mps",)  # kinds of device


def _moved(value: Any, device: torch.device) -> Any:
    """Tensors and states, alone or in a tuple, in single precision on the device."""
    if isinstance(value, tuple):
        return tuple([_moved(item, device) for item in value])
    if isinstance(value, Tensor) and value.dtype in DOUBLE:
        value = value.to(torch.complex64 if value.is_complex() else torch.float32)
    return value.to(device)


def on_cpu_for_mps(function: Function) -> Function:
    """Run a function on the CPU if its tensors or states are on an Apple GPU, and move its results back.

    Gradients pass through the moves, so the function's backward pass runs on the CPU too.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        devices = [x.device for x in (*args, *kwargs.values()) if hasattr(type(x), "device")]
        if not devices or getattr(devices[0], "type", None) not in WITHOUT_DOUBLE:
            return function(*args, **kwargs)

        def on_cpu(value: Any) -> Any:
            return value.to("cpu") if hasattr(type(value), "device") else value

        return _moved(function(*map(on_cpu, args), **{key: on_cpu(x) for key, x in kwargs.items()}), devices[0])

    return wrapping(function, call)
