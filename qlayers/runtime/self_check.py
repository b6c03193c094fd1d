"""Checking a GPU kernel against its formula on a small input, before its first use.

The sample has the call's dimensions, dtypes and options, so it runs the tiles that the call will. It asks for every
gradient, so a call that asks for fewer runs the same code with some parts left out.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers.backends import Call, KernelFailure, graphs
from qlayers.runtime import dispatch
from qlayers.runtime.dispatch import Server
from qlayers.runtime.precision import ROUNDING
from qlayers.runtime.record import Operation, Sizes, as_tuple, shape_of

# Far above rounding, and far below what a wrong kernel gives.
TOLERANCE = {"float32": 1e-4, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 5e-2}
CHECKED_DEVICES = ("cuda",)  # CPU kernels are compiled and tested beforehand
_MOST_ENTRIES = 2**23
# No tile grows with a dimension or with a number of operators or features beyond these.
_LARGEST_DIM, _LARGEST_COUNT = 8192, 256
_LENGTHS = {"batch": 2, "tokens": 19, "sites": 9, "positions": 3, "windows": 2, "branches": 2, "symbols": 3}
_DIMS = {"first_dim": 4, "second_dim": 5, "dim": 20}
_passed: set[tuple[Any, ...]] = set()


class Trial(NamedTuple):
    """A kernel, and how it is about to be called."""

    operation: Operation
    server: Server
    device: torch.device
    settings: Mapping[str, Any]  # the sizes, the options and the precision
    dtypes: Sequence[torch.dtype | None]

    @property
    def options(self) -> tuple[Any, ...]:
        """Those of the call, with the record's small samples in the place of sizes and of the scale of an equation."""
        found = []
        for name, (sample, *_) in self.operation.options.items():
            option = self.settings[name]
            if self.operation.shapes is not None and name == "sizes":
                small = itertools.chain(sample, [2] * 5, itertools.repeat(1))
                option = tuple([1 if size == 1 else other for size, other in zip(option, small, strict=False)])
            elif type(sample) is int or (name == "scale" and option != 1):
                option = sample
            found.append(option)
        return tuple(found)

    @property
    def sizes(self) -> dict[str, int]:
        """Of the smallest sample that runs the call's tiles. Triton also compiles for sizes that 16 divides."""
        operation, settings = self.operation, self.settings
        given = [(name, settings[name] if tiled else None) for name, tiled in _axes(operation) if name in settings]
        return dict(_sample_for(operation, tuple(given)))


@functools.cache
def _axes(operation: Operation) -> list[tuple[str, bool]]:
    return [(name, name.endswith(operation.tiled_by)) for name in sample_sizes(operation)]


@functools.lru_cache(4096)  # each new length asks again
def _sample_for(operation: Operation, given: tuple[tuple[str, int | None], ...]) -> Sizes:
    """The call's size is given for each axis that tiles depend on."""
    sizes = {name: size for name, size in sample_sizes(operation).items() if name in dict(given)}
    for name, size in given:
        if size is not None:
            sizes[name] = min(max(size, 1), (_LARGEST_DIM if name.endswith("dim") else _LARGEST_COUNT) + size % 16)
    shaped = [part.axes for group in (operation.operands, operation.results) for part in group.values()]
    while max([math.prod(shape_of(axes, (2,), sizes)) for axes in shaped]) > _MOST_ENTRIES:
        name = max(sizes, key=sizes.__getitem__)
        sizes[name] = sizes[name] // 32 * 16 + sizes[name] % 16
    return sizes


def _key(trial: Trial) -> tuple[Any, ...]:
    sizes, options = trial.operation.fit(trial.sizes, trial.options)
    return trial.operation, trial.device, options, trial.settings["precision"], *sizes.items(), *trial.dtypes


def is_due(trial: Trial) -> bool:
    return trial.device.type in CHECKED_DEVICES and _key(trial) not in _passed


def must_wait(device: torch.device) -> bool:
    return graphs.is_capturing(device)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64))


def _relative_error(found: Tensor, exact: Tensor, floor: float = 1e-2) -> float:
    exact = _widened(exact)
    rounding = torch.finfo(found.dtype).eps if found.element_size() == 2 else 0  # such gradients are rounded again
    return float((_widened(found) - exact).norm() / exact.norm().clamp_min(floor)) - rounding


def error(trial: Trial, sizes: Sizes) -> float:
    """The largest relative error of a result or gradient of the kernel, on a sample of these sizes."""
    operation, device, kernel = trial.operation, trial.device, trial.server.kernel
    sizes, options = operation.fit(sizes, trial.options)
    assert kernel is not None
    sample: list[Any] = operation.sample(sizes, options, trial.dtypes)
    numbers = [x is not None and (x.is_floating_point() or x.is_complex()) for x in sample]
    wide = [_widened(x).requires_grad_() if number else x for x, number in zip(sample, numbers, strict=True)]
    batch, named = operation.sizes(sample, options)
    precision = trial.settings["precision"]
    # The formula runs in double precision, and so clamps no more than a kernel does for float32.
    call = Call(
        **named | dict(zip(operation.options, options, strict=True)), precision=precision, rounding=ROUNDING["float32"]
    )
    names = vars(call)
    names |= operation.derived(named, options)
    names |= {name: None if x is None else x.to(device) for name, x in zip(operation.operands, sample, strict=True)}
    for name, (shape, dtype) in operation.buffers(batch, named, sample[0].dtype, options).items():
        names[name] = torch.empty(shape, dtype=dtype, device=device)
    kernel.forward(call)
    formula = operation.cheaper_formula or operation.formula
    found, exact = [names[name] for name in operation.results], as_tuple(formula(*wide, *options))
    if operation.invariant is not None:
        return _relative_error(operation.invariant(*found), operation.invariant(*exact).detach())
    if operation.adjoint is None:
        assert kernel.backward is not None
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in found]
        names |= {f"{name}_gradient": x.to(device) for name, x in zip(operation.results, upstream, strict=True)}
        for name, number in zip(operation.operands, numbers, strict=True):
            names[f"{name}_gradient"] = torch.zeros_like(names[name]) if number else None
        kernel.backward(call)
        found += [names[f"{name}_gradient"] for name in itertools.compress(operation.operands, numbers)]
        leaves = list(itertools.compress(wide, numbers))
        # A result may depend on no leaf, as uniform weights do, so each leaf also gets a gradient of zero.
        pairs = [(x, _widened(dx)) for x, dx in zip(exact, upstream, strict=True) if x.requires_grad]
        outputs, gradients = zip(*pairs, *[(leaf, torch.zeros_like(leaf)) for leaf in leaves], strict=True)
        exact += torch.autograd.grad(outputs, leaves, gradients)
    floor = 1 if 1 in sizes.values() else 1e-2  # the gradient of a unit ket of one entry is nothing but rounding
    return float(torch.tensor([_relative_error(a, b.detach(), floor) for a, b in zip(found, exact, strict=True)]).max())


def sample_sizes(operation: Operation) -> dict[str, int]:
    axes = [axis for operand in operation.operands.values() for axis in operand.axes.split() if axis.isidentifier()]
    return {name: (_LENGTHS | _DIMS).get(name, 24) for name in ("batch", *axes)}


def examine(operation: Operation, device: torch.device) -> tuple[Server, float]:
    """What serves an operation, and the largest error of its kernel under any of the options."""
    sizes, errors = sample_sizes(operation), [0.0]
    for options in itertools.product(*operation.options.values()):
        dtypes = operation.sample_dtypes(options)
        server = dispatch.choose(operation, device, dtypes, sizes, dispatch.forced())
        settings = dict(zip(operation.options, options, strict=True), precision="float32")
        if server.backend != "reference":
            errors.append(error(Trial(operation, server, device, settings, dtypes), sizes))
    return server, float(torch.tensor(errors).max())


def _least_error(trial: Trial, sizes: Sizes) -> float:
    """In a lower precision, rounding may change the winner of a maximum, and so its gradient: try other samples."""
    precision = trial.settings["precision"]
    for fewer in range(1 if precision == "float32" or "tokens" not in sizes else 4):
        found = error(trial, {name: size - fewer * (name == "tokens") for name, size in sizes.items()})
        if found <= TOLERANCE[precision]:
            break
    return found


def verify(trial: Trial) -> None:
    """Raise `KernelFailure` if the kernel is wrong."""
    # This one wait for the device is ours, and no fault of the user's code.
    strictness = torch.cuda.get_sync_debug_mode() if trial.device.type == "cuda" else 0
    if strictness:
        torch.cuda.set_sync_debug_mode(0)
    try:
        found = graphs.in_a_fresh_thread(lambda: _least_error(trial, trial.sizes))
    finally:
        if strictness:
            torch.cuda.set_sync_debug_mode(strictness)
    if not found <= TOLERANCE[trial.settings["precision"]]:
        raise KernelFailure(f"is wrong on this device: it errs by {found:.1e} on a sample")
    _passed.add(_key(trial))
