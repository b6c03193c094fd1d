"""Checking a GPU kernel against its formula on a small input, before its first use.

The sample has the call's dimensions, dtypes and options, so it runs the very machine code that the call will.
"""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from qlayers.backends import KernelFailure
from qlayers.runtime import dispatch, passes
from qlayers.runtime.dispatch import Server
from qlayers.runtime.passes import Job, Tensors
from qlayers.runtime.record import Operation, Sizes, first_of, shape_of

# Far above rounding, and far below what a wrong kernel gives.
TOLERANCE = {"float32": 1e-4, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 5e-2}
CHECKED_DEVICES = ("cuda",)  # CPU kernels are compiled and tested beforehand
_MOST_ENTRIES = 2**21
_LENGTHS = {"batch": 2, "tokens": 19, "positions": 3, "windows": 2, "branches": 2, "symbols": 3}
_DIMS = {"first_dim": 4, "second_dim": 5, "dim": 20}
_passed: set[tuple[Any, ...]] = set()


def _key(job: Job, tensors: Tensors) -> tuple[Any, ...]:
    sizes, options = job.operation.fit(job.operation.sizes(tensors)[1], job.options)
    dims = [size for name, size in sizes.items() if name.endswith("dim")]
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    return job.operation, job.device, options, job.settings["precision"], *dims, *dtypes


def is_due(job: Job, tensors: Tensors) -> bool:
    return job.device.type in CHECKED_DEVICES and _key(job, tensors) not in _passed


def must_wait(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _small(operation: Operation, sizes: Sizes) -> dict[str, int]:
    """Triton compiles a kernel for whether a size is a multiple of 16, so that is kept."""
    small = {
        name: _LENGTHS.get(name, max(size if name.endswith("dim") else min(size, 16 + size % 16), 2))
        for name, size in sizes.items()
    }
    shaped = [part.axes for group in (operation.operands, operation.results) for part in group.values()]
    while max([math.prod(shape_of(axes, (2,), small)) for axes in shaped]) > _MOST_ENTRIES:
        largest = max(small, key=small.__getitem__)
        small[largest] = small[largest] // 32 * 16 + small[largest] % 16
    return small


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64))


def _relative_error(found: Tensor, exact: Tensor) -> float:
    rounding = torch.finfo(found.dtype).eps if found.element_size() == 2 else 0  # such gradients are rounded again
    return float((_widened(found) - exact).norm() / exact.norm().clamp_min(1e-2)) - rounding


def error(job: Job, sizes: Sizes, dtypes: Sequence[torch.dtype | None] | None = None) -> float:
    """The largest relative error of a result or gradient of the job's kernel, on a sample of these sizes."""
    operation, generator = job.operation, torch.Generator().manual_seed(1)
    sizes, options = operation.fit(sizes, job.options)
    sample = operation.sample(sizes, dtypes)
    numbers = [x is not None and (x.is_floating_point() or x.is_complex()) for x in sample]
    needed = [number and operation.invariant is None for number in numbers]
    wide = [_widened(x).requires_grad_() if x is not None and n else x for x, n in zip(sample, numbers, strict=True)]
    tensors = [None if x is None else x.to(job.device) for x in sample]
    job = passes.make_job(operation, tensors, options, job.server, job.settings["precision"], True)
    values = passes.forward(job, tensors)
    found, exact = [values[name] for name in operation.results], passes.as_tuple(operation.formula(*wide, *job.options))
    if operation.invariant is not None:
        return _relative_error(operation.invariant(*found), operation.invariant(*exact).detach())
    upstream = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in found]
    saved = [values[name] for name in operation.saved]
    gradients = passes.backward(job, tensors, saved, [x.to(job.device) for x in upstream], needed)
    leaves = [x for x, gradient in zip(wide, gradients, strict=True) if gradient is not None and x is not None]
    expected = torch.autograd.grad(exact, leaves, [_widened(x) for x in upstream], materialize_grads=True)
    pairs = zip([*found, *[x for x in gradients if x is not None]], [*exact, *expected], strict=True)
    return float(torch.tensor([_relative_error(ours, theirs.detach()) for ours, theirs in pairs]).max())


def sample_sizes(operation: Operation) -> dict[str, int]:
    axes = [axis for operand in operation.operands.values() for axis in operand.axes.split() if axis.isidentifier()]
    return {name: (_LENGTHS | _DIMS).get(name, 24) for name in ("batch", *axes)}


def examine(operation: Operation, device: torch.device) -> tuple[Server, float]:
    """What serves an operation, and the largest error of its kernel under any of the options."""
    sizes = sample_sizes(operation)
    tensors = [None if x is None else x.to(device) for x in operation.sample(sizes)]
    server = dispatch.choose(operation, device, first_of(tensors).dtype, sizes, dispatch.forced())
    if server.kernel is None:
        return server, 0.0
    choices = itertools.product(*operation.options.values())
    jobs = [Job(operation, options, server, None, device, {"precision": "float32"}, {}) for options in choices]
    errors = [error(job, sizes, operation.sample_dtypes(job.options)) for job in jobs]
    return server, float(torch.tensor(errors).max())


def _least_error(job: Job, sizes: Sizes, dtypes: Sequence[torch.dtype | None]) -> float:
    """In a lower precision, rounding may change the winner of a maximum, and so its gradient: try other samples."""
    precision = job.settings["precision"]
    for fewer in range(1 if precision == "float32" or "tokens" not in sizes else 4):
        found = error(job, {name: size - fewer * (name == "tokens") for name, size in sizes.items()}, dtypes)
        if found <= TOLERANCE[precision]:
            break
    return found


def verify(job: Job, tensors: Tensors) -> None:
    """Raise `KernelFailure` if the job's kernel is wrong."""
    sizes = _small(job.operation, job.operation.sizes(tensors)[1])
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    # This one wait for the device is ours, and no fault of the user's code.
    strictness = torch.cuda.get_sync_debug_mode() if job.device.type == "cuda" else 0
    if strictness:
        torch.cuda.set_sync_debug_mode(0)
    try:
        with ThreadPoolExecutor(1) as thread:  # a new thread has none of the caller's modes, hooks or autocast
            found = thread.submit(_least_error, job, sizes, dtypes).result()
    finally:
        if strictness:
            torch.cuda.set_sync_debug_mode(strictness)
    if not found <= TOLERANCE[job.settings["precision"]]:
        raise KernelFailure(f"is wrong on this device: it errs by {found:.1e} on a sample")
    _passed.add(_key(job, tensors))
