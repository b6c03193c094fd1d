"""Which back end serves a call: the first that can. Each of the others says why it cannot."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qlayers import backends
from qlayers.backends import Kernel
from qlayers.runtime.record import Operation, Sizes

NAMES = ("triton", "native", "reference")
_CANDIDATES = {"cpu": ("native",), "cuda": ("triton", "native")}


class Server(NamedTuple):
    backend: str
    kernel: Kernel | None = None
    refusals: tuple[str, ...] = ()


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


_choice = _Choice()
_warned: set[tuple[torch.device, str]] = set()
# Why a back end's kernel of an operation is no longer used on a device.
retired: dict[tuple[str, str, torch.device], str] = {}


def forced() -> str | None:
    return _choice.forced


def _refuse(wanted: str, reason: str) -> RuntimeError:
    return RuntimeError(f"use_backend({wanted!r}) cannot serve this call: {reason}. 'reference' serves any call")


def _warn(device: torch.device, reason: str) -> None:
    if (device, reason) not in _warned:
        _warned.add((device, reason))
        warnings.warn(f"qlayers runs its slower reference on {device}: {reason}", RuntimeWarning, stacklevel=2)


def choose(operation: Operation, device: torch.device, dtype: torch.dtype, sizes: Sizes, wanted: str | None) -> Server:
    """A wanted back end must be able to run. What it has no kernel for is served as if none were wanted."""
    if wanted == "reference":
        return Server("reference", None, ("use_backend('reference') is in force",))
    if operation.needs_formula(dtype):
        if wanted is not None:
            raise _refuse(wanted, "it computes in float32 and the input is float64")
        return Server("reference", None, ("the kernels compute in float32 and the input is float64",))
    usual, refusals = _CANDIDATES.get(device.type, ()), list[str]()
    for name in dict.fromkeys((wanted, *usual) if wanted else usual):
        backend = backends.load(name)
        obstacle = backend.obstacle(device, operation.name) or retired.get((name, operation.name, device))
        if obstacle and name == wanted:
            raise _refuse(name, obstacle)
        if obstacle and name == usual[0]:
            _warn(device, obstacle)
        found = obstacle or backend.kernel(operation.name, sizes, device)
        if isinstance(found, Kernel):
            return Server(name, found, tuple(refusals))
        refusals.append(f"{name}: {found}")
    return Server("reference", None, tuple(refusals) or (f"no kernel runs on {device.type}",))


def retire(backend: str, operation: Operation, device: torch.device, reason: str, wanted: str | None) -> None:
    """Stop using a kernel that has failed, unless it was asked for."""
    if wanted == backend:
        raise _refuse(backend, reason)
    retired[backend, operation.name, device] = reason
    _warn(device, reason)


def active_backend(device: torch.device | str = "cpu") -> str:
    """Name the back end that serves float32 calls on a device: "triton", "native" or "reference".

    Example:
        >>> with use_backend("reference"):
        ...     active_backend()
        'reference'
    """
    device, wanted = torch.device(device), forced()
    name = wanted or _CANDIDATES.get(device.type, ("reference",))[0]
    obstacle = None if name == "reference" else backends.load(name).obstacle(device)
    if obstacle is None:
        return name
    if wanted:
        raise _refuse(wanted, obstacle)
    _warn(device, obstacle)
    return "reference"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end for the calls that this thread makes in the block, and for their backward passes.

    A call that the back end cannot serve raises `RuntimeError`, as does a kernel of it that fails. An operation for
    which it has no kernel is served as usual. "triton" takes CPU tensors under `TRITON_INTERPRET=1`.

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
