"""Run a pass on its tensors' device, and in pieces of the batch if its scratch memory would be large."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from qlayers.backends import Call, Kernel

Pass = Callable[[Call], None]
SCRATCH_BYTES = 2**28


def _on_its_device(run: Pass, call: Call) -> None:
    device = next(x for x in vars(call).values() if isinstance(x, Tensor)).get_device()
    if device < 0 or device == torch.cuda.current_device():
        return run(call)
    with torch.cuda.device(device):
        run(call)


def guarded(module: ModuleType) -> Kernel:
    """The kernel that a file of `ops/` defines."""
    backward = functools.partial(_on_its_device, module.backward) if hasattr(module, "backward") else None
    return Kernel(functools.partial(_on_its_device, module.forward), backward)


def in_pieces(row_bytes: Callable[[Call], int]) -> Callable[[Pass], Pass]:
    """For a measurement's pass that needs so much scratch memory for each state. Only its vectors are shared."""

    def cut(run: Pass, call: Call) -> None:
        size = max(SCRATCH_BYTES // row_bytes(call), 1)
        if size >= call.batch:
            return run(call)
        size = size // 64 * 64 or size // 16 * 16 or size  # whole tiles, and offsets that keep every alignment
        batched = {
            name: x.view(call.batch, -1)
            for name, x in vars(call).items()
            if isinstance(x, Tensor) and not name.startswith("vectors")
        }
        total = getattr(call, "vectors_gradient", None)
        share = None if total is None else torch.empty_like(total.zero_())
        for first in range(0, call.batch, size):
            parts = {name: x[first : first + size] for name, x in batched.items()}
            run(Call(**vars(call) | parts | {"batch": min(size, call.batch - first), "vectors_gradient": share}))
            if total is not None:
                total.add_(share)

    return lambda run: functools.partial(cut, run)
