"""The back ends. Each runs kernels that fill the buffers of a call, and knows nothing of autograd."""

import functools
import importlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import torch


class Call(SimpleNamespace):
    """The arguments of one forward or backward pass, under the names that the operation's record gives them.

    It has the sizes, the options, the operands, the buffers, `precision` and `rounding`. In the backward pass,
    `NAME_gradient` is the upstream gradient of a result, or the buffer for the gradient of an operand. Tensors are
    contiguous and have no lazy conjugate. Those that are absent or not wanted are None.
    """


class Kernel(NamedTuple):
    forward: Callable[[Call], None]
    backward: Callable[[Call], None] | None


class KernelFailure(RuntimeError):
    """A kernel cannot be compiled or launched, or gives wrong results. Bad input and lack of memory raise others."""


class Backend(Protocol):
    def obstacle(self, device: torch.device, operation: str | None = None) -> str | None:
        """Say why this back end cannot run on the device and how to fix that, or return None if it can."""

    def kernel(self, operation: str, sizes: Mapping[str, int], device: torch.device) -> Kernel | str:
        """Return the kernel of an operation at these sizes, or the reason why there is none."""


@functools.cache
def load(name: str) -> Backend:
    """Import a back end on first use, so that `import qlayers` stays light."""
    return importlib.import_module(f"qlayers.backends.{name}")
