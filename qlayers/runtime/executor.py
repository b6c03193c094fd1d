"""Running a plan eagerly, forward and backward, under one node of autograd."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.backends import KernelFailure
from qlayers.runtime import dispatch, plans, self_check
from qlayers.runtime.interpreters import Compiled, Outline, Stepwise, passes_of, server_of, walk
from qlayers.runtime.plans import PROGRAMS, TENSOR, TREE, Plan, Program, Request, Tree
from qlayers.runtime.precision import Precision, precision_in_force
from qlayers.runtime.record import DOUBLE, OPERATIONS
from qlayers.runtime.replay import replayed
from qlayers.runtime.sizes import value_of
from qlayers.runtime.stages import Slot, Stage, emit
from qlayers.runtime.tensors import ORDINARY, has_memory, plain

Results = tuple[Tensor, ...]
_CPU = torch.device("cpu")  # one object compares more quickly than the new one that each `.device` makes
LIKE_THE_TRACE = "give a traced program inputs like those it was traced with"
LENIENT, STRICT = "operation", "operation in float32"  # the programs of a single stage


def _operation(name: str, *arguments: Any) -> Slot | tuple[Slot, ...]:
    return emit(OPERATIONS[name], *arguments)


PROGRAMS.update({LENIENT: Program(_operation, False), STRICT: Program(_operation, True)})


class _Listener(threading.local):
    calls: list[Bound] | None = None


listener = _Listener()  # `explain` collects the calls of its thread here


class Bound:
    """A plan, ready to run at given sizes on a given device."""

    def __init__(
        self,
        plan: Plan,
        sizes: Sequence[int],
        device: torch.device,
        exactness: Precision,
        wanted: str | None,
        packs: bool = True,
    ) -> None:
        self.plan, self.device, self.wanted = plan, device, wanted
        self.values = values = plan.symbols.values(sizes)
        for first, second, operand in plan.assumptions:
            if value_of(first, values) != value_of(second, values):
                raise ValueError(f"the sizes of {operand} do not fit its other operands; {LIKE_THE_TRACE}")
        self.provisional = False
        # Which kernels serve is settled for the plan's own sizes. Only a traced graph can pass those.
        within = all(map(int.__le__, sizes, plan.symbols.estimates))
        key = device, exactness, wanted, packs
        if within and key not in plan.compiled:
            plan.compiled[key] = self._compiled(exactness, packs)
        if within and (compiled := plan.compiled[key]) is not None:
            self.forward, self.backward = compiled.at(values)
            self.in_one_node = True
            return
        if exactness not in plan.compiled:
            plan.compiled[exactness] = [Outline(plan, half, exactness) for half in passes_of(plan, plan.saved)]
        halves = [Stepwise(outline, values, device, wanted) for outline in plan.compiled[exactness]]
        self.forward, self.backward = map(replayed, halves)
        self.provisional = any([half.provisional for half in halves])
        self.fused = {step.stage for step in halves[0].steps if step.server.kernel is not None}
        # Inside the node, a formula without an adjoint would have to run again in the backward pass.
        reruns = any([step.stage.backward and step.server.kernel is None for step in halves[1].steps])
        self.in_one_node = bool(self.fused) and not reruns

    def _compiled(self, exactness: Precision, packs: bool) -> Compiled | None:
        if self.device.type != "cpu" or "cpu" in self_check.CHECKED_DEVICES:
            return None
        for stage in (*self.plan.forward, *self.plan.backward):
            server = server_of(stage, self.plan.symbols.estimates, self.device, self.wanted)
            if server.backend != "native" or (stage.backward and stage.operation.backward is not None):
                return None
        return Compiled(self.plan, exactness, packs)

    def run_stage(self, stage: Stage, *arguments: Any) -> Any:
        """For a plan that runs in plain torch but for a few stages, each of which is a node of its own."""
        operation = stage.operation
        if stage not in self.fused:
            return operation.formula(*arguments)
        return run_eagerly(LENIENT, *flattened((operation.name, *arguments)), None, self.wanted)


def is_double(dtypes: Sequence[torch.dtype]) -> bool:
    numbers = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return bool(numbers) and all([dtype in DOUBLE for dtype in numbers])


def request_for(
    program: str, arguments: tuple[Any, ...], places: tuple[Any, ...], inputs: Sequence[Any], wanted: str | None
) -> Request:
    """Each of the inputs is a dtype and a device."""
    device, double = inputs[0][1], is_double([dtype for dtype, _ in inputs])
    if any([other != device for _, other in inputs]):
        raise ValueError(f"the tensors of a call must be on one device, got {sorted({str(x) for _, x in inputs})}")
    if double and wanted not in (None, "reference") and PROGRAMS[program].strict:
        raise dispatch.refusal(wanted or "", "it computes in float32 and the input is float64")
    return Request(program, arguments, places, dispatch.target_of(device, double, wanted))


@functools.lru_cache(4096)
class _Bindings(dict[Precision, Bound]):
    """The plan of a call, and its `Bound` for each precision. An input is (shape, dtype, device, needs_grad)."""

    def __init__(
        self,
        program: str,
        arguments: tuple[Any, ...],
        places: tuple[int | None, ...],
        inputs: tuple[tuple[torch.Size, torch.dtype, torch.device, bool], ...],
        wanted: str | None,
    ) -> None:
        request = request_for(program, arguments, places, [each[1:3] for each in inputs], wanted)
        self.plan = plans.plan_for(request, [(shape, dtype, needs_grad) for shape, dtype, _, needs_grad in inputs])
        self.sizes, self.device, self.wanted = [size for each in inputs for size in each[0]], inputs[0][2], wanted
        self.device_type = self.device.type

    def __missing__(self, precision: Precision) -> Bound:
        bound = Bound(self.plan, self.sizes, self.device, precision, self.wanted)
        return bound if bound.provisional else self.setdefault(precision, bound)


caches: list[Any] = [_Bindings]  # all that must be forgotten when a kernel is retired


def forget() -> None:
    plans.forget_plans()
    for cache in caches:
        cache.cache_clear()


def backward_by_formulas(
    plan: Plan, values: Sequence[Any], tensors: Sequence[Tensor], upstream: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients by torch's own autograd, which can be differentiated again and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may have been computed from another, and each needs only its own share of the gradient.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        pairs = zip(walk(plan, values, aliases), upstream, strict=True)
        outputs, gradients = zip(*[(x, dx) for x, dx in pairs if x.requires_grad and dx is not None], strict=True)
    wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=differentiable, materialize_grads=True))
    return [next(found) if need else None for need in needed]


def needs_formulas(upstream: Sequence[Tensor]) -> bool:
    """Whether the backward pass is itself being differentiated or batched."""
    if torch.is_grad_enabled() or _torch.forward_mode_active():
        return True
    return any([type(x) in ORDINARY and not has_memory(x) for x in upstream])


class PlanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, *tensors: Tensor) -> Results:
        plan, found = bound.plan, bound.forward(tensors)
        ctx.bound, count = bound, len(plan.outputs)
        ctx.save_for_backward(*tensors, *map(found.__getitem__, plan.outputs_read), *found[count:])
        if count > 1:
            ctx.mark_non_differentiable(
                *[x for x, slot in zip(found, plan.outputs, strict=False) if not slot.needs_grad]
            )
        return tuple(found[:count])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        bound, held = ctx.bound, ctx.saved_tensors
        if not needs_formulas(upstream) and ORDINARY.issuperset(map(type, upstream)):
            try:
                # A hook on saved tensors may hand them back in another layout.
                found = iter(bound.backward((*map(Tensor.contiguous, held), *map(plain, upstream))))
                return None, *[None if slot is None else next(found) for slot in bound.plan.gradients]
            except KernelFailure:
                forget()
        needed = ctx.needs_input_grad[1:]
        return None, *backward_by_formulas(bound.plan, bound.values, held[: len(needed)], upstream, needed)


def flattened(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor | None]]:
    """The arguments with a mark in the place of each tensor and tree, and their tensors."""
    static: list[Any] = []
    operands: list[Tensor | None] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            static.append(TENSOR)
            operands.append(argument)
        elif isinstance(argument, Tree):
            static.append((TREE, argument.signature))
            operands += argument.tensors
        else:
            static.append(argument)
    return tuple(static), operands


def bound_for(
    program: str, arguments: tuple[Any, ...], operands: Sequence[Any], autocast: Any, wanted: str | None
) -> tuple[Bound | None, list[Tensor]]:
    """The plan and its inputs, which are the distinct operands, made contiguous. There is none for odd tensors."""
    seen: dict[int, int] = {}
    places: list[int | None] = []
    tensors: list[Tensor] = []
    inputs, grad = [], torch.is_grad_enabled()
    for tensor in operands:
        if tensor is None:
            places.append(None)
            continue
        place = seen.setdefault(id(tensor), len(tensors))
        places.append(place)
        if place == len(tensors):
            if type(tensor) not in ORDINARY:
                return None, []
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or _torch.is_zero_tensor(tensor):
                tensor = plain(tensor)
            inputs.append(
                (tensor.shape, tensor.dtype, _CPU if tensor.is_cpu else tensor.device, grad and tensor.requires_grad)
            )
            tensors.append(tensor)
    bindings = _Bindings(program, arguments, tuple(places), tuple(inputs), wanted)
    follows = bindings.plan.follows_precision
    return bindings[precision_in_force(bindings.device_type, autocast) if follows else "float32"], tensors


def run_eagerly(
    program: str, arguments: tuple[Any, ...], operands: Sequence[Any], autocast: Any, wanted: str | None
) -> Sequence[Tensor] | None:
    """The outputs, or None if an operand is of a subclass that only torch's dispatcher can handle."""
    try:
        bound, tensors = bound_for(program, arguments, operands, autocast, wanted)
        if bound is None:
            return None
        if listener.calls is not None:
            return _run_and_tell(bound, program, arguments, operands, autocast, wanted)
        if not bound.in_one_node:
            return walk(bound.plan, bound.values, tensors, bound.run_stage)
        return _torch.apply(PlanFunction, bound, tensors) if bound.plan.trains else bound.forward(tensors)
    except KernelFailure:  # the kernel has been retired
        forget()
    return run_eagerly(program, arguments, operands, autocast, wanted)


def _run_and_tell(bound: Bound, *call: Any) -> Sequence[Tensor] | None:
    calls, listener.calls = listener.calls, None  # the operations that a formula runs are no stages of this plan
    assert calls is not None
    try:
        calls.append(bound)
        return run_eagerly(*call)
    finally:
        listener.calls = calls
