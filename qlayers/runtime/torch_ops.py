"""Plans as operators of `torch.ops.qlayers`, for torch.compile, torch.export and whatever else traces.

A tracer records `qlayers::run`, which names a program. Below the tracer the program is planned, so planning puts no
guard on a dynamic shape. The plan then runs as formulas, or as `plan_forward`, whose derivative is `plan_backward`.
Those two name the sizes from which it was planned, so they run the same stages at every size.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds
from qlayers.backends import KernelFailure, jacobi
from qlayers.runtime import executor, plans
from qlayers.runtime.executor import Bound
from qlayers.runtime.interpreters import evaluated, passes_of, server_of, walk
from qlayers.runtime.plans import Plan, Request
from qlayers.runtime.precision import Precision, autocast_dtype, precision_in_force
from qlayers.runtime.record import name_of
from qlayers.runtime.sizes import estimate, value_of
from qlayers.runtime.tensors import plain

_library = torch.library.Library("qlayers", "DEF")
_parse = functools.lru_cache(1024)(ast.literal_eval)


def _as_constants(value: Any) -> Any:
    """torch.compile may have made a symbol of any number."""
    if isinstance(value, tuple):
        return tuple([_as_constants(item) for item in value])
    if value is None or isinstance(value, str):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return value.item() if isinstance(value, Tensor) else guard_scalar(value)  # jit.trace gives sizes as tensors


def _wants_formulas(wanted: str | None) -> bool:
    return (
        wanted == "reference"
        or _torch.transforms_active()
        or _torch.forward_mode_active()
        or _torch.exporting_to_onnx()
    )


def trace(program: str, arguments: tuple[Any, ...], operands: Sequence[Any], wanted: str | None) -> Sequence[Tensor]:
    """Run a program in a way that tracers and transforms can follow."""
    if _torch.exporting_to_onnx() and torch.jit.is_tracing():
        raise RuntimeError("qlayers cannot be exported through TorchScript; call torch.onnx.export with dynamo=True")
    install_workarounds()
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        arguments = _as_constants(arguments)
    tensors = [x for x in operands if x is not None]
    description = repr((program, arguments, tuple([x if x is None else name_of(x.dtype) for x in operands])))
    autocast = autocast_dtype(tensors[0].device.type)
    if not torch.compiler.is_dynamo_compiling() and _wants_formulas(wanted):
        return _run(description, tensors, autocast, wanted)
    return torch.ops.qlayers.run(description, tensors, autocast, wanted)


def _example(size: Any) -> int:
    """A size from which to plan. A dynamic one must not look like an axis that broadcasts."""
    return max(_torch.example_of(size), 2) if isinstance(size, torch.SymInt) else _torch.example_of(size)


def _run(description: str, given: Sequence[Tensor], autocast: torch.dtype | None, wanted: str | None) -> list[Tensor]:
    (program, arguments, dtypes), remaining = _parse(description), iter(given)
    operands = [dtype and next(remaining) for dtype in dtypes]
    for tensor, dtype in zip(given, filter(None, dtypes), strict=True):
        if name_of(tensor.dtype) != dtype:
            raise ValueError(f"qlayers needs a tensor of {dtype}, got {tensor.dtype}; {executor.LIKE_THE_TRACE}")
    install_workarounds()  # an exported program may be handed to another exporter
    if not _torch.is_watched():  # an exported program that is simply called
        found = executor.run_eagerly(program, arguments, operands, autocast, wanted)
        if found is not None:
            return list(found)
    tensors = list({id(x): x for x in given}.values())
    places = tuple([None if x is None else [id(y) for y in tensors].index(id(x)) for x in operands])
    device, formulas = tensors[0].device, _wants_formulas(wanted)
    request = executor.request_for(
        program, arguments, places, [(x.dtype, x.device) for x in tensors], "reference" if formulas else wanted
    )
    formulas = formulas or (request.target.endswith("without kernels") and not _solves(request))
    # A tracer may hide that a tensor needs a gradient, so formulas are planned as if each did.
    needs_grad = [formulas or (torch.is_grad_enabled() and x.requires_grad) for x in tensors]
    layouts = [(tuple(map(_example, x.shape)), x.dtype, need) for x, need in zip(tensors, needs_grad, strict=True)]
    plan = plans.plan_for(request, layouts)
    values = plan.symbols.values([size for x in tensors for size in x.shape])
    for size in plan.symbols.fixed:
        if value_of(size, values) != estimate(size):  # the comparison guards a traced size
            raise ValueError(f"the plan holds for a size of {estimate(size)}; {executor.LIKE_THE_TRACE}")
    if formulas:
        return list(walk(plan, values, tensors))
    exactness = precision_in_force(device.type, autocast)
    pin = repr((tuple(request), [(shape, name_of(dtype), need) for shape, dtype, need in layouts], exactness, wanted))
    forward = (
        torch.ops.qlayers.plan_forward_outside_graphs
        if _waits(plan, tensors, wanted)
        else torch.ops.qlayers.plan_forward
    )
    return forward(pin, tensors)[: len(plan.outputs)]


def _solves(request: Request) -> bool:
    """Whether it is one stage of a solver, whose kernels take double precision."""
    return request.program == executor.LENIENT and request.arguments[0] in jacobi.OPERATIONS


def _waits(plan: Plan, tensors: Sequence[Tensor], wanted: str | None) -> bool:
    """Whether torch's eigensolver may serve a stage. It waits for the device, so no CUDA graph can hold it."""
    values = plan.symbols.values([size for x in tensors for size in x.shape])
    for stage in plan.forward:
        if stage.operation.name in jacobi.OPERATIONS:
            sizes, device = {name: value_of(size, values) for name, size in stage.sizes.items()}, tensors[0].device
            if not jacobi.surely_fits(stage.operation.name, sizes):
                return True
            if server_of(stage, plan.symbols.estimates, device, wanted).backend == "reference":
                return True
            if not jacobi.starts(device, stage.dtype.is_complex):
                return True
    return False


class Pinned(NamedTuple):
    plan: Plan
    exactness: Precision
    wanted: str | None

    def values(self, tensors: Sequence[Tensor]) -> list[Any]:
        return self.plan.symbols.values([size for x in tensors[: len(self.plan.inputs)] for size in x.shape])


@functools.lru_cache(1024)
def _pinned(pin: str) -> Pinned:
    request, layouts, exactness, wanted = _parse(pin)
    layouts = [(shape, getattr(torch, dtype), need) for shape, dtype, need in layouts]
    return Pinned(plans.plan_for(Request(*request), layouts), exactness, wanted)


@functools.lru_cache(1024)
def _bind(pin: str, inputs: tuple[tuple[torch.Size, torch.dtype, torch.device], ...]) -> Bound:
    plan, exactness, wanted = _pinned(pin)
    for slot, (shape, dtype, device) in zip(plan.inputs, inputs, strict=True):
        same = len(shape) == slot.ndim and all(
            [type(a) is not int or a == b for a, b in zip(slot.shape, shape, strict=True)]
        )
        if not same or dtype != slot.dtype or device != inputs[0][2]:
            raise ValueError(
                f"qlayers needs {slot.dtype} {list(slot.shape)} on {inputs[0][2]}, "
                f"got {dtype} {list(shape)} on {device}; {executor.LIKE_THE_TRACE}"
            )
    return Bound(plan, [size for shape, _, _ in inputs for size in shape], inputs[0][2], exactness, wanted, False)


executor.caches += [_pinned, _bind]


def _run_pass(backward: bool, pin: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    inputs = tuple([(x.shape, x.dtype, x.device) for x in tensors[: len(_pinned(pin).plan.inputs)]])
    try:
        bound = _bind(pin, inputs)
        if bound.provisional:
            _bind.cache_clear()
        with _torch.lazy_bits_honoured():
            return (bound.backward if backward else bound.forward)([plain(x) for x in tensors])
    except KernelFailure:  # the kernel has been retired
        executor.forget()
    return _run_pass(backward, pin, tensors)


def _fake_pass(backward: bool, pin: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    pinned = _pinned(pin)
    slots, values = passes_of(pinned.plan, pinned.plan.saved)[backward].returned, pinned.values(tensors)
    return [tensors[0].new_empty(evaluated(slot.shape, values), dtype=slot.dtype) for slot in slots]


def _setup_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    (ctx.pin, tensors), plan = inputs, _pinned(inputs[0]).plan
    saved = output[len(plan.outputs) :]
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *[output[place] for place in plan.outputs_read], *saved)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[None, list[Tensor | None]]:
    pinned, held, needed = _pinned(ctx.pin), ctx.saved_tensors, ctx.needs_input_grad[1]
    plan, values = pinned.plan, pinned.values(held)
    upstream = [
        held[0].new_zeros(evaluated(slot.shape, values), dtype=slot.dtype) if gradient is None else gradient
        for slot, gradient in zip(plan.outputs, gradients, strict=False)
    ]
    if any([need and not slot.needs_grad for need, slot in zip(needed, plan.inputs, strict=True)]):
        # A program that was lowered for inference is trained after all.
        request, layouts = (
            plan.request,
            [(shape, x.dtype, True) for (shape, _, _), x in zip(_parse(ctx.pin)[1], held, strict=False)],
        )
        plan = plans.plan_for(request, layouts)
    elif not executor.needs_formulas(upstream):
        found = iter(torch.ops.qlayers.plan_backward(ctx.pin, [*held, *upstream]) if plan.trains else ())
        return None, [None if slot is None else next(found) for slot in plan.gradients]
    values = plan.symbols.values([size for x in held[: len(needed)] for size in x.shape])
    return None, executor.backward_by_formulas(plan, values, held[: len(needed)], upstream, needed)


def _define() -> None:
    _library.define("run(str program, Tensor[] tensors, ScalarType? autocast, str? backend) -> Tensor[]")
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl("run", _run, key)
    passes = {"plan_forward": (), "plan_forward_outside_graphs": (torch.Tag.cudagraph_unsafe,), "plan_backward": ()}
    for name, tags in passes.items():
        backward = name == "plan_backward"
        _library.define(f"{name}(str plan, Tensor[] tensors) -> Tensor[]", tags=tags)
        _library.impl(name, functools.partial(_run_pass, backward), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qlayers::{name}", functools.partial(_fake_pass, backward), lib=_library)
        if not backward:
            torch.library.register_autograd(
                f"qlayers::{name}", _differentiate, setup_context=_setup_context, lib=_library
            )


_define()
