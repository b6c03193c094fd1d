"""What a stage costs. The records state their work, and each kind of back end has its rates for that work."""

import functools
import inspect
import math
import operator
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from qlayers.runtime.record import Operation, Work
from qlayers.runtime.sizes import estimate
from qlayers.runtime.stages import Slot, Stage

Option = TypeVar("Option")

# Nanoseconds for each unit of work, forward plus backward, as `python -m tests.benchmarks.fit_costs` prints them.
# The row "" serves the operations that have none of their own.
_CPU = {
    "": Work(0.03, 0.28, 0.3, 10, 2e3),
    "einsum": Work(0.23, 0.6, 0, 0, 2e3),
    "matmul": Work(0.035, 0.7, 0, 75, 4e3),
    "measure_kets": Work(0.035, 0.9, 2.3, 47, 6e3),
    "measure_kets_via_matrix": Work(0.035, 1.4, 0.7, 38, 1.2e4),
    "measure_matrix_projectors": Work(0.035, 1.5, 1, 47, 8e3),
    "measure_matrix_matvec": Work(0.068, 1, 5.3, 44, 8e3),
    "measure_product": Work(0.035, 1.1, 2.5, 130, 8e3),
    "measure_max": Work(0.035, 0.66, 0.85, 71, 8e3),
    "mixture_matrix": Work(0.04, 0.9, 0, 25, 4e3),
    "reduced_matrix": Work(0.027, 1.1, 0, 39, 4e3),
    "mixture_overlap": Work(0.022, 0.77, 0.88, 3, 7e3),
    "mixture_product_diagonal": Work(0.035, 1, 1.3, 41, 7e3),
    "matrix_product_diagonal": Work(0, 0.74, 0, 95, 3e3),
    "apply_local_gate": Work(0.06, 0.78, 3.8, 230, 4e3),
    "pool": Work(0.1, 0.5, 0.13, 20, 3e3),
    "pool_segments": Work(0.19, 0.14, 0.11, 14, 3e3),
    "pool_max": Work(0.1, 6, 0.4, 13, 3e3),
    "mixture_weights": Work(0, 1.4, 0, 0, 2e3),
    "channel_scan": Work(0.032, 1.3, 10, 130, 1e4),
    "circuit": Work(0.6, 1, 0, 10, 5e3),
}
_CPU_WITHOUT_KERNELS = {
    "": Work(0.035, 3, 3, 0, 1.5e5),
    "einsum": Work(1.5, 1, 0, 0, 4e4),
    "matmul": Work(0.035, 0.6, 0, 300, 5e4),
    "circuit": Work(2, 3, 0, 30, 1e6),
    "pool": Work(0.3, 0.6, 0, 30, 1.5e5),
}
# From an H100. The work is set by the device's time under graph replay, and the calls by the host's time.
_DATA_CENTRE = {
    "": Work(1e-4, 0.004, 0.004, 0, 4e4),
    "einsum": Work(0.004, 0.004, 0, 0, 5e4),
    "reduced_matrix": Work(1e-3, 0.007, 0, 0, 4e4),  # not measured: it multiplies without the tensor cores
    "matmul": Work(2e-4, 0.005, 0, 0, 6e4),
    "measure_kets": Work(4.2e-5, 0.024, 0.024, 0, 1.2e5),
    "measure_kets_via_matrix": Work(6e-5, 0.02, 0.0018, 0, 2e5),
    "measure_matrix_projectors": Work(2e-5, 0.036, 0.0018, 0, 1.6e5),
    "measure_matrix_matvec": Work(1.3e-4, 0.03, 0, 0, 1.4e5),
    "mixture_matrix": Work(1.2e-4, 0.007, 0, 0, 1.2e5),
    "mixture_overlap": Work(2e-3, 0.007, 0, 0, 1e5),
    "mixture_product_diagonal": Work(2e-3, 0.007, 0, 0, 1e5),
    "pool": Work(0.01, 0.004, 0, 0.5, 1.2e5),
    "circuit": Work(2e-3, 0.004, 0, 0, 1e5),
    "channel_scan": Work(1.5e-3, 0.016, 0, 200, 1.2e5),
}
RATES = {
    "CPU": _CPU,
    "CPU without kernels": _CPU_WITHOUT_KERNELS,
    "data-centre GPU": _DATA_CENTRE,
    # Not measured: such a card has about a quarter of the tensor cores' rate and of the bandwidth.
    "consumer GPU": {
        name: Work._make([*[4 * x for x in work[:-1]], work.calls]) for name, work in _DATA_CENTRE.items()
    },
    "GPU without kernels": {"": Work(1e-3, 0.1, 0.1, 0, 4e5), "einsum": Work(0.02, 0.02, 0, 0, 6e4)},
}
_ENORMOUS = 2**200  # sizes are cut off here, so that a cost stays within a float's range


def _size(size: Any) -> int:
    return min(estimate(size), _ENORMOUS)


def floats_in(shape: Iterable[Any], is_complex: bool) -> int:
    return _size(math.prod([estimate(size) for size in shape])) * (1 + is_complex)


@functools.cache
def _arguments_of(operation: Operation) -> frozenset[str]:
    assert operation.work is not None
    parameters = inspect.signature(operation.work).parameters.values()
    return frozenset(x.name for x in parameters if x.kind is not x.VAR_KEYWORD)


def work_of(stage: Stage) -> Work:
    operation, operands = stage.operation, [slot for slot in stage.reads.values() if slot is not None]
    sizes = stage.sizes if operation.shapes is None else dict(zip("abcd", stage.options[1], strict=False))
    if operation.work is not None:
        known: dict[str, Any] = dict(zip(operation.options, stage.options, strict=True))
        known |= {name: _size(size) for name, size in sizes.items()}
        known |= {"real": not any([slot.is_complex() for slot in operands]), "real_kets": not operands[0].is_complex()}
        return operation.work(**{name: known.get(name, 1) for name in _arguments_of(operation)})
    results = [stage.writes[name].slot() for name in operation.results]
    entries = sum([floats_in(x.shape, x.dtype.is_complex) for x in (*operands, *results)])
    products = 0
    if operation.name == "einsum" and len(operands) == 2:
        products = floats_in(stage.options[1], any([slot.is_complex() for slot in operands]))
    return Work(products, entries, 0, _size(stage.sizes["batch"]) * _size(stage.sizes.get("tokens", 1)))


def cost_of(stage: Stage) -> float:
    """Estimated nanoseconds."""
    if stage.cost is None:
        rates = RATES[stage.draft.target]
        amounts = zip(work_of(stage), rates.get(stage.operation.name, rates[""]), strict=True)
        stage.cost = sum([min(amount, _ENORMOUS) * rate for amount, rate in amounts])
    return stage.cost


def slots_in(value: Any) -> list[Slot]:
    if isinstance(value, Slot):
        return [value]
    return [slot for item in value for slot in slots_in(item)] if isinstance(value, tuple) else []


def total_cost(value: Any) -> float:
    """Of filling a slot, or all slots of a tuple. A stage that several of them need counts once."""
    # `fsum` does not depend on the order of the set, so neither does the plan.
    return math.fsum(map(cost_of, frozenset().union(*[slot.stages for slot in slots_in(value)])))


class Choice(Generic[Option]):
    """The cheapest of several ways to one value. The first wins a tie."""

    def __init__(self, *options: Iterable[Option]) -> None:
        self.best: Option | None = None
        self.least = math.inf
        self._costs: dict[str, float] = {}
        for group in options:
            self.offer(group)

    def offer(self, options: Iterable[Option]) -> None:
        for option in options:
            cost = total_cost(option)
            if cost < self.least:
                self.best, self.least = option, cost
            if isinstance(option, Slot) and option.stages:
                name = _dearest(option).operation.name
                self._costs[name] = min(cost, self._costs.get(name, math.inf))

    def can_win(self, *ingredients: Any) -> bool:
        """Whether it is worth planning a way that starts from these."""
        return all([x is not None for x in ingredients]) and total_cost(ingredients) < self.least

    def made(self) -> Option:
        assert self.best is not None
        if isinstance(self.best, Slot) and self.best.stages and len(self._costs) > 1:
            _dearest(self.best).rivals = self._costs  # for `explain`
        return self.best


def _dearest(slot: Slot) -> Stage:
    """The slot's most expensive stage. `total_cost` must have been called on the slot, since it notes those costs."""
    return max(slot.stages, key=operator.attrgetter("cost", "position"))


def cheapest(*options: Iterable[Option]) -> Option:
    return Choice(*options).made()
