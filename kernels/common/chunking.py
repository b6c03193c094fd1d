"""Run a pass on its tensors' device, and in pieces of the batch if its scratch memory would be large."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qlayers.backends import Call, Kernel

Pass = Callable[[Call], None]
SCRATCH_BYTES = 2**28
_SHARED = ("vectors", "gate")


def on_device(device: int, function: Callable[..., Any], *arguments: Any) -> None:
    if device < 0 or device == torch.cuda.current_device():
        function(*arguments)
        return
    with torch.cuda.device(device):
        function(*arguments)


def _on_its_device(run: Pass, call: Call) -> None:
    for value in reversed(vars(call).values()):  # sizes and options come first
        if isinstance(value, Tensor):
            return on_device(value.get_device(), run, call)


def guarded(module: ModuleType) -> Kernel:
    """The kernel that a file of `ops/` defines."""
    backward = functools.partial(_on_its_device, module.backward) if hasattr(module, "backward") else None
    return Kernel(functools.partial(_on_its_device, module.forward), backward)


def in_pieces(row_bytes: Callable[[Call], int]) -> Callable[[Pass], Pass]:
    """For a measurement whose pass needs so much scratch memory for each state. It shares its vectors and gate."""

    def cut(run: Pass, call: Call) -> None:
        size = max(SCRATCH_BYTES // row_bytes(call), 1)
        if size >= call.batch:
            return run(call)
        size = size // 64 * 64 or size // 16 * 16 or size  # whole tiles, and offsets that keep every alignment
        batched = {
            name: x.view(call.batch, -1)
            for name, x in vars(call).items()
            if isinstance(x, Tensor) and not name.startswith(_SHARED)
        }
        shared = {name: x for name, x in vars(call).items() if name.startswith(_SHARED) and x is not None}
        totals = {name: x for name, x in shared.items() if name.endswith("_gradient")}
        shares = {name: torch.empty_like(total.zero_()) for name, total in totals.items()}
        for first in range(0, call.batch, size):
            parts = {name: x[first : first + size] for name, x in batched.items()}
            run(Call(**vars(call) | parts | shares | {"batch": min(size, call.batch - first)}))
            for name, total in totals.items():
                total.add_(shares[name])

    return lambda run: functools.partial(cut, run)
