"""Choosing the algebra: the records state their work, and this weighs it for the kind of device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.passes import Tensors
from qlayers.runtime.record import Algebras, Operation, Sizes, Work, first_of
from qlayers.runtime.tensors import runs_eagerly

Answer = TypeVar("Answer")
Steps = Sequence[tuple[Operation, Sizes]]

# Nanoseconds for each unit of work, as `python -m tests.benchmarks.fit_costs` prints them.
_CPU = {
    "measure_matrix_projectors": Work(0.0145, 1.17, 0.394, 40.4, 6.79e04),
    "measure_matrix_matvec": Work(0.033, 0.516, 0, 20.9, 7.01e04),
    "measure_kets": Work(0.0155, 0.787, 0.959, 29.3, 8.52e04),
    "measure_kets_via_matrix": Work(0.0141, 0.919, 0.329, 25.7, 9.48e04),
    "gram": Work(0.0141, 0.919, 0, 25.7, 6e04),
    "matmul": Work(0.0145, 0.4, 0, 150, 6e04),
    "pool": Work(0.1, 0.3, 0, 10, 5e04),
    "channel_scan": Work(0.017, 0.5, 2, 60, 7e04),
    "delay": Work(0, 0.4, 0, 5, 1e05),
}
# From an H100, forward plus backward.
_DATA_CENTRE = {
    "measure_matrix_projectors": Work(2e-5, 0.036, 0.0018, 0, 4.5e5),
    "measure_matrix_matvec": Work(1.3e-4, 0.03, 0, 0, 4e5),
    "measure_kets": Work(4.2e-5, 0.024, 0.024, 0, 4.5e5),
    "measure_kets_via_matrix": Work(6e-5, 0.02, 0.0018, 0, 5.5e5),
    "gram": Work(1.2e-4, 0.007, 0, 0, 4e5),
    "matmul": Work(2e-4, 0.005, 0, 0, 1.2e5),
    "pool": Work(0.01, 0.004, 0, 0.5, 5e5),
    "channel_scan": Work(1.5e-3, 0.016, 0, 200, 5e5),
    "delay": Work(0, 0.006, 0, 0, 2.5e5),
}
_FUSED_CALL, _LAUNCH = 3e5, 3e4  # on that host: a small fused operation, and one kernel of torch's under autograd
# Not measured: such a card has about a quarter of the tensor cores' rate and of the bandwidth.
_CONSUMER = {
    name: Work._make([*[4 * rate for rate in rates[:-1]], rates.calls]) for name, rates in _DATA_CENTRE.items()
}
RATES = {"CPU": _CPU, "data-centre GPU": _DATA_CENTRE, "consumer GPU": _CONSUMER}


@_torch.run_while_tracing
def kind_of(device: torch.device) -> str:
    return _kind_of_card(device) if device.type == "cuda" else "CPU"


@functools.cache
def _kind_of_card(device: torch.device) -> str:
    if not torch.cuda.is_available():
        return "CPU"
    major, minor = torch.cuda.get_device_capability(device)
    return "data-centre GPU" if (major, minor) == (8, 0) or major in (9, 10) else "consumer GPU"


def remembered(choice: Callable[..., Answer]) -> Callable[..., Answer]:
    """For a function of sizes alone, which would otherwise cost as much as a small call's work."""
    cached = functools.lru_cache(4096)(choice)

    def choose(*sizes: Any) -> Answer:
        traced = torch.compiler.is_compiling() or _torch.dispatch_modes() or torch.jit.is_tracing()
        return choice(*sizes) if traced else cached(*sizes)

    return choose


def cost_of(steps: Steps, device: torch.device) -> float:
    """Estimated nanoseconds, forward plus backward. Any choice is right, so traced sizes are read with no guard."""
    rates, total = RATES[kind_of(device)], 0.0
    for operation, sizes in steps:
        assert operation.work is not None
        work = operation.work(**{name: _torch.example_of(size) for name, size in sizes.items()})
        total += sum([amount * rate for amount, rate in zip(work, rates[operation.name], strict=True)])
    return total


def cost_of_calls(device: torch.device, fused: int = 0, launches: int = 0) -> float:
    """Of the small steps around those that state their work. The rates of a CPU include them."""
    return 0.0 if kind_of(device) == "CPU" else fused * _FUSED_CALL + launches * _LAUNCH


def counts_calls(tensor: Tensor) -> bool:
    """Whether each call, even a view, costs the host more than a pass over a small tensor costs the device."""
    return tensor.is_cuda and runs_eagerly(tensor)


def costs(algebras: Algebras, tensors: Tensors) -> dict[str, float]:
    sizes, device = algebras.operations[0].sizes(tensors)[1], first_of(tensors).device
    return {operation.name: cost_of([(operation, sizes)], device) for operation in algebras.operations}


def cheapest(target: Operation | Algebras, tensors: Tensors) -> Operation:
    if isinstance(target, Operation):
        return target
    found, best = costs(target, tensors), target.operations[0]
    for operation in target.operations[1:]:  # torch.compile cannot trace `min` with a key over traced sizes
        if found[operation.name] < found[best.name]:
            best = operation
    return best
