"""What a formula would cost, found by running it forward and backward on tensors that hold no data."""

import functools
import weakref
from typing import NamedTuple

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Round figures: FLOP/s, and bytes a second of a fresh tensor and its gradient. They only rank rivals.
_RATES = {"cpu": (2e11, 1e9), "cuda": (5e13, 5e11)}


class Estimate(NamedTuple):
    flops: int  # in matrix products
    largest: int  # bytes of the largest tensor made
    peak: int  # bytes held at once beyond the inputs, in eager mode; compiling lowers it

    def seconds(self, device):
        arithmetic, memory = _RATES[device]
        return self.flops / arithmetic + self.largest / memory


class _Ledger(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.flops = self.largest = self.peak = self.held = 0
        self.known = weakref.WeakSet(x.untyped_storage() for x in inputs)

    def release(self, size):
        self.held -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.flops += (8 if result.is_complex() else 2) * result.numel() * args[0].shape[-1]
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage not in self.known:
                self.known.add(storage)
                weakref.finalize(storage, self.release, storage.nbytes())
                self.held += storage.nbytes()
                self.largest, self.peak = max(self.largest, storage.nbytes()), max(self.peak, self.held)
        return result


@functools.cache
def estimate(formula, shapes):
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    with _Ledger(inputs) as ledger:
        output = formula(*inputs)
        torch.autograd.grad(output, inputs, torch.empty_like(output))
    return Estimate(ledger.flops, ledger.largest, ledger.peak)


def room(device):
    """The bytes that a rival may take. The margin is wider on the CPU, where running out kills the process."""
    if device == "cpu":
        return int(0.7 * psutil.virtual_memory().available)
    return int(0.9 * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()))
