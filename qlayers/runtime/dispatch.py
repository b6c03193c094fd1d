"""Which back end serves a call: the first that can. Each of the others says why it cannot."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from qlayers import backends
from qlayers.backends import Call, Kernel, KernelFailure
from qlayers.runtime.record import Operation, Sizes, name_of

NAMES = ("triton", "native", "reference")
_CANDIDATES = {"cpu": ("native",), "cuda": ("triton", "native")}


class Server(NamedTuple):
    backend: str
    kernel: Kernel | None = None
    refusals: tuple[str, ...] = ()


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


choice = _Choice()
_warned: set[tuple[torch.device, str]] = set()
# Why a back end's kernel of an operation is no longer used on a device.
retired: dict[tuple[str, str, torch.device], str] = {}


def forced() -> str | None:
    return choice.forced


def refusal(wanted: str, reason: str) -> RuntimeError:
    return RuntimeError(f"use_backend({wanted!r}) cannot serve this call: {reason}. 'reference' serves any call")


def _warn(device: torch.device, reason: str) -> None:
    if (device, reason) not in _warned:
        _warned.add((device, reason))
        warnings.warn(f"qlayers runs its slower reference on {device}: {reason}", RuntimeWarning, stacklevel=2)


def _filling(operation: Operation, call: Call) -> None:
    """The record's own backward pass, in the place of a kernel."""
    assert operation.backward is not None
    for name, gradient in zip(operation.operands, operation.backward(call), strict=True):
        if (buffer := getattr(call, f"{name}_gradient")) is not None:
            buffer.zero_() if gradient is None else buffer.copy_(gradient)


def _served(backend: str, operation: Operation, kernel: Kernel, refusals: Sequence[str]) -> Server:
    if operation.backward is not None:
        kernel = kernel._replace(backward=functools.partial(_filling, operation))
    return Server(backend, kernel, tuple(refusals))


def in_torch(operation: Operation, refusals: Sequence[str]) -> Server:
    """The reference: the record's own passes if it has any, and else its formula."""
    if operation.forward is None:
        return Server("reference", None, tuple(refusals))
    return _served("reference", operation, Kernel(operation.forward, None), refusals)


def choose(
    operation: Operation, device: torch.device, dtypes: Sequence[torch.dtype | None], sizes: Sizes, wanted: str | None
) -> Server:
    """A wanted back end must be able to run. What it has no kernel for is served as if none were wanted."""
    if not operation.has_kernels_for(dtypes):
        names = ", ".join([name_of(dtype) for dtype in dtypes if dtype is not None])
        return in_torch(operation, [f"no kernel takes {names}"])
    if wanted == "reference":
        return in_torch(operation, ["use_backend('reference') is in force"])
    if device.type == "meta":
        return in_torch(operation, ["a meta tensor has no values"])
    usual, refusals = _CANDIDATES.get(device.type, ()), list[str]()
    for name in dict.fromkeys((wanted, *usual) if wanted else usual):
        backend = backends.load(name)
        obstacle = backend.obstacle(device, operation.name) or retired.get((name, operation.name, device))
        if obstacle and name == wanted:
            raise refusal(name, obstacle)
        if obstacle and name == usual[0]:
            _warn(device, obstacle)
        found = obstacle or backend.kernel(operation.name, sizes, device)
        if isinstance(found, Kernel):
            return _served(name, operation, found, refusals)
        refusals.append(f"{name}: {found}")
    return in_torch(operation, refusals or [f"no kernel runs on {device.type}"])


def retire(
    backend: str, operation: Operation, device: torch.device, failure: KernelFailure, wanted: str | None
) -> None:
    """Stop using a kernel that has failed, unless it was asked for."""
    reason = f"the {backend} kernel of {operation.name} {failure}"
    if wanted == backend:
        raise refusal(backend, reason)
    retired[backend, operation.name, device] = reason
    _warn(device, reason)


def target_of(device: torch.device, double: bool, wanted: str | None) -> str:
    """Name the back end and kind of device whose costs the planner should weigh."""
    name = wanted or _CANDIDATES.get(device.type, ("reference",))[0]
    fused = name != "reference" and not double and backends.load(name).obstacle(device) is None
    if device.type != "cuda" or not torch.cuda.is_available():
        return "CPU" if fused else "CPU without kernels"
    major, minor = torch.cuda.get_device_capability(device)
    kind = "data-centre GPU" if (major, minor) == (8, 0) or major in (9, 10) else "consumer GPU"
    return kind if fused else "GPU without kernels"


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
        raise refusal(wanted, obstacle)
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
    previous, choice.forced = choice.forced, name
    # A checkpointed block runs again in the backward pass, which on a GPU has a thread of its own unless told not to.
    one_thread = contextlib.nullcontext if torch.compiler.is_compiling() else torch.autograd.set_multithreading_enabled
    try:
        with one_thread(False):
            yield
    finally:
        choice.forced = previous
