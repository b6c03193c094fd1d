"""Showing users which algebra and back end served a call, and why."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from qlayers.runtime import plan
from qlayers.runtime.passes import Job, Tensors
from qlayers.runtime.record import Algebras, Operation


class Step(NamedTuple):
    """One fused operation of a call."""

    operation: str
    sizes: dict[str, int]
    backend: str
    refusals: tuple[str, ...]  # why other back ends did not serve
    costs: dict[str, float]  # estimated milliseconds of each algebra, forward plus backward; empty if there is one
    device_kind: str

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes.items())
        lines = [f"{self.operation} ({sizes}) on the {self.backend} back end"]
        if self.costs:
            estimates = ", ".join(f"{name} {cost:.3g} ms" for name, cost in self.costs.items())
            lines.append(f"the cheapest algebra on a {self.device_kind}, by estimate: {estimates}")
        return "\n  ".join([*lines, *self.refusals])


class Explanation(list[Step]):
    """The steps of a call, in their order. It prints as text."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no fused operation ran"


class _Listener(threading.local):
    steps: Explanation | None = None


listener = _Listener()


def note(target: Operation | Algebras, job: Job, tensors: Tensors) -> None:
    assert listener.steps is not None
    costs = plan.costs(target, tensors) if isinstance(target, Algebras) else {}
    milliseconds = {name: cost / 1e6 for name, cost in sorted(costs.items(), key=lambda item: item[1])}
    sizes, (backend, _, refusals) = job.operation.sizes(tensors)[1], job.server
    listener.steps.append(Step(job.operation.name, sizes, backend, refusals, milliseconds, plan.kind_of(job.device)))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call a function, layer or whole net, and report each fused operation that it ran.

    Returns:
        A list that prints as text. Each step has the `.operation` that was chosen, its `.sizes`, the `.backend`, the
        `.refusals` of the other back ends, and the estimated `.costs` of each algebra in milliseconds.

    Example:
        >>> import torch, qlayers as ql
        >>> rho = ql.functional.mix(torch.randn(256, 64, 8, dtype=torch.complex64))
        >>> step = explain(ql.Measurement(8, 200), rho)[-1]
        >>> step.operation, list(step.costs)
        ('measure_kets_via_matrix', ['measure_kets_via_matrix', 'measure_kets'])
    """
    outer, steps = listener.steps, Explanation()
    listener.steps = steps
    try:
        function(*args, **kwargs)
    finally:
        listener.steps = outer
    return steps
