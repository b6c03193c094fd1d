"""The back ends. Each fills the buffers of a call, and knows nothing of autograd."""

import functools
import importlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import torch


class Call(SimpleNamespace):
    """One pass of an operation, with everything under the name that the operation's record gives it.

    It has the sizes, the options, the operands, the buffers, `precision` and `rounding`. In the backward pass,
    `NAME_gradient` is the gradient that reaches a result, or the buffer for that of an operand. Tensors are contiguous,
    with no lazy conjugate, and None where they are absent or not wanted.
    """


class Kernel(NamedTuple):
    forward: Callable[[Call], None]
    backward: Callable[[Call], None] | None


class KernelFailure(RuntimeError):
    """A kernel cannot be compiled or started, or is wrong. Neither the input nor a lack of memory is to blame."""


class Backend(Protocol):
    def obstacle(self, device: torch.device, operation: str | None = None) -> str | None:
        """Say why this back end cannot run on the device, with the cure, or return None if it can."""

    def kernel(self, operation: str, sizes: Mapping[str, int], device: torch.device) -> Kernel | str:
        """Return the kernel of an operation at these sizes, or say that there is none."""


@functools.cache
def load(name: str) -> Backend:
    """Import a back end on first use, so that `import qlayers` stays light."""
    return importlib.import_module(f"qlayers.backends.{name}")
