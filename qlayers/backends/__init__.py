"""Which back end serves a call, and at what precision."""

import contextlib
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Protocol

import torch

from qlayers.backends.operations import Buffers, Call, Operands, Precision

NAMES = ("triton", "native", "reference")
_FUSED_ON = {"cpu": "native", "cuda": "triton"}


class Fused(Protocol):
    """A module that runs the operations of `operations.py` on contiguous tensors with no lazy conjugate."""

    def obstacle(self, device: torch.device) -> str | None:
        """Say why this back end cannot run on the device, with the cure, or return None if it can."""

    def forward(self, call: Call, operands: Operands, buffers: Buffers) -> None:
        """Fill the buffers."""

    def backward(self, call: Call, operands: Operands, buffers: Buffers, upstream: torch.Tensor, out: Operands) -> None:
        """Fill each gradient in `out` that is not None, changing nothing else."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


_choice = _Choice()
_loaded: dict[str, Fused] = {}
_automatic: dict[torch.device, str] = {}


def load(name: str) -> Fused:
    """Import a fused back end on first use, so that `import qlayers` stays light."""
    if name not in _loaded:
        _loaded[name] = importlib.import_module(f"qlayers.backends.{name}")
    return _loaded[name]


def obstacle(name: str, device: torch.device) -> str | None:
    """Say why a back end cannot run on the device, or return None if it can."""
    return None if name == "reference" else load(name).obstacle(device)


def forced() -> str | None:
    return _choice.forced


def choose(device: torch.device, double: bool, wanted: str | None) -> str:
    """Name the fastest back end that fits, or the wanted one, which must fit."""
    if wanted is not None:
        reason = "it computes in float32 and the input is float64" if double else None
        reason = None if wanted == "reference" else reason or obstacle(wanted, device)
        if reason:
            raise RuntimeError(f"use_backend({wanted!r}) cannot serve this call: {reason}. 'reference' serves any call")
        return wanted
    if double:
        return "reference"
    if device not in _automatic:
        name = _FUSED_ON.get(device.type, "reference")
        reason = obstacle(name, device)
        _automatic[device] = "reference" if reason else name
        if reason:
            warnings.warn(f"qlayers runs its slower reference on {device}: {reason}", RuntimeWarning, stacklevel=2)
    return _automatic[device]


def active_backend(device: torch.device | str = "cpu") -> str:
    """Name the back end that serves float32 calls on a device: "triton", "native" or "reference".

    Example:
        >>> with use_backend("reference"):
        ...     active_backend()
        'reference'
    """
    return choose(torch.device(device), False, forced())


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end for the calls that this thread makes in the block, and for their backward passes.

    A call that the back end cannot serve raises `RuntimeError`. "triton" takes CPU tensors under `TRITON_INTERPRET=1`.

    Example:
        >>> import qlayers as ql
        >>> with use_backend("reference"):
        ...     ql.functional.unit(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(map(repr, NAMES))}, got {name!r}")
    previous, _choice.forced = _choice.forced, name
    # A checkpointed block runs again in the backward pass, which on a GPU has a thread of its own unless told not to.
    one_thread = contextlib.nullcontext if torch.compiler.is_compiling() else torch.autograd.set_multithreading_enabled
    try:
        with one_thread(False):
            yield
    finally:
        _choice.forced = previous


def autocast_dtype(device_type: str) -> torch.dtype | None:
    fused_device = device_type in _FUSED_ON
    return torch.get_autocast_dtype(device_type) if fused_device and torch.is_autocast_enabled(device_type) else None


def precision(device_type: str, autocast: torch.dtype | None) -> Precision:
    """The arithmetic that the user has asked torch for, through autocast or the float32 matmul precision."""
    if autocast is torch.bfloat16:
        return "bfloat16"
    if autocast is torch.float16:
        return "float16"
    # Unlike get_float32_matmul_precision, this also answers after the newer per-library settings were used.
    setting = torch._C._get_fp32_precision_getter("cuda" if device_type == "cuda" else "mkldnn", "matmul")
    return "bfloat16" if setting == "bf16" else "tf32" if setting == "tf32" else "float32"
