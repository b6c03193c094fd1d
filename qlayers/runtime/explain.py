"""Showing users the plans that a call ran: their stages, the back end of each, and the algebras that lost."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qlayers.runtime.executor import LENIENT, STRICT, Bound, listener
from qlayers.runtime.interpreters import evaluated, server_of
from qlayers.runtime.stages import Block


class Step(NamedTuple):
    """One stage of a plan."""

    operation: str
    sizes: dict[str, int]
    backend: str
    refusals: tuple[str, ...]  # why other back ends did not serve
    costs: dict[str, float]  # estimated milliseconds of each way to its result, by the way's last stage
    device_kind: str
    plan: str  # the name of the plan that it opens, if it is the first stage of one
    flow: str  # the slots that it writes and reads

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes.items())
        lines = [f"  {self.flow} with {sizes} on the {self.backend} back end"]
        if self.costs:
            estimates = ", ".join(f"{name} {cost:.3g} ms" for name, cost in self.costs.items())
            lines.append(f"the cheapest algebra on a {self.device_kind}, by estimate: {estimates}")
        return (f"{self.plan}\n" if self.plan else "") + "\n      ".join([*lines, *self.refusals])


class Explanation(list[Step]):
    """The steps of a call, in their order. It prints as text."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no plan ran"


def _steps(bound: Bound) -> Iterator[Step]:
    plan, values = bound.plan, bound.values
    names: dict[Block, str] = {slot.block: f"x{place}" for place, slot in enumerate(plan.inputs)}
    inputs = ", ".join(f"{names[slot.block]} {list(evaluated(slot.shape, values))}" for slot in plan.inputs)
    program = plan.request.arguments[0] if plan.request.program in (LENIENT, STRICT) else plan.request.program
    title = f"plan {program.rpartition('.')[2].lstrip('_')}({inputs})"
    for stage in plan.forward:
        operation = stage.operation
        written = [names.setdefault(stage.writes[name], f"x{len(names)}") for name in operation.results]
        read = [names[slot.block] for slot in stage.reads.values() if slot is not None]
        texts = [repr(option) for option in stage.options if isinstance(option, str)]
        flow = f"{', '.join(written)} = {operation.name}({', '.join([*read, *texts])})"
        sizes = {name: evaluated(size, values) for name, size in stage.sizes.items()}
        if operation.shapes is not None:
            letters = zip("abcdefghijklmnopqrstuvwxyz", evaluated(stage.options[1], values), strict=False)
            sizes = dict(letters)
        backend, _, refusals = server_of(stage, values, bound.device, bound.wanted)
        costs = {name: cost / 1e6 for name, cost in sorted(stage.rivals.items(), key=lambda item: item[1])}
        yield Step(operation.name, sizes, backend, refusals, costs, plan.request.target, title, flow)
        title = ""


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call a function, layer or whole net, and report the stages of each plan that it ran.

    Returns:
        A list that prints as text. Each step has its `.operation`, its `.sizes`, the `.backend`, the `.refusals` of
        the other back ends, and in `.costs` the estimated milliseconds of each algebra that could give its result.

    Example:
        >>> import torch, qlayers as ql
        >>> rho = ql.functional.mix(torch.randn(4, 10, 256, dtype=torch.complex64))
        >>> step = explain(ql.Measurement(256, 20), rho)[-1]
        >>> step.operation, step.sizes["tokens"]
        ('measure_kets', 10)
    """
    outer, calls = listener.calls, list[Bound]()
    listener.calls = calls
    try:
        function(*args, **kwargs)
    finally:
        listener.calls = outer
    return Explanation([step for bound in calls for step in _steps(bound)])
