"""The operations as `torch.ops.qlayers.*`, for torch.compile, torch.export and whatever else traces.

A tracer records `qlayers::NAME`, which returns the results alone. Below the tracer that picks the algebra, so that the
choice puts no guard on a dynamic shape, and calls `qlayers::NAME_forward`, whose derivative is `NAME_backward`. An
exported program thus holds nothing of the buffers, and decides on each run whether to keep any for a backward pass.
All three take the operation's arguments, then the autocast dtype and the back end that was forced.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds
from qlayers.backends import KernelFailure
from qlayers.runtime import jobs, passes, plan
from qlayers.runtime.dispatch import Server
from qlayers.runtime.passes import Job, Tensors
from qlayers.runtime.precision import autocast_dtype, precision
from qlayers.runtime.record import Algebras, Operation, first_of
from qlayers.runtime.tensors import ORDINARY, has_memory

Target = TypeVar("Target", Operation, Algebras)
OPERATIONS: dict[str, Operation] = {}
ALGEBRAS: dict[str, Algebras] = {}
_TYPES = {str: "str", float: "float", bool: "bool", int: "int"}
_library = torch.library.Library("qlayers", "DEF")
# Where a formula has served a forward pass, the buffers that a kernel's backward pass would read may be unfilled.
_served_by_formula: set[tuple[Operation, torch.device, str | None]] = set()


def needs_formula_backward(upstream: Sequence[Tensor]) -> bool:
    """Whether the backward pass is itself being differentiated or batched."""
    batched = any([type(x) in ORDINARY and not has_memory(x) for x in upstream])
    return batched or torch.is_grad_enabled() or _torch.forward_mode_active()


def _split(operation: Operation, arguments: Sequence[Any]) -> tuple[Tensors, tuple[Any, ...], Sequence[Any]]:
    """The operands, the options and the rest."""
    count, end = len(operation.operands), len(operation.operands) + len(operation.options)
    return arguments[:count], tuple(arguments[count:end]), arguments[end:]


def _resolve(target: Operation | Algebras, model: Operation, *arguments: Any) -> Any:
    traced = torch.compiler.is_compiling()
    install_workarounds()
    tensors, options, (autocast, wanted) = _split(model, arguments)
    operation = plan.cheapest(target, tensors)
    if _torch.transforms_active() or _torch.forward_mode_active() or (traced and _torch.exporting_to_onnx()):
        return operation.formula(*tensors, *options)
    train = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    autocast = autocast or autocast_dtype(first_of(tensors).device.type)
    found = getattr(torch.ops.qlayers, f"{operation.name}_forward")(*tensors, *options, autocast, wanted, train)
    return found[0] if len(operation.results) == 1 else tuple(found[: len(operation.results)])


def _prepare(operation: Operation, arguments: Sequence[Any], train: bool) -> Job:
    tensors, options, (autocast, wanted, *_) = _split(operation, arguments)
    return jobs.prepare(operation, tensors, options, wanted, precision(first_of(tensors).device.type, autocast), train)


def _fake_forward(operation: Operation, *arguments: Any) -> list[Tensor]:
    buffers = operation.buffers(arguments[: len(operation.operands)], arguments[-1])
    return [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in buffers.values()]


def _forward(operation: Operation, *arguments: Any) -> list[Tensor]:
    tensors, job = arguments[: len(operation.operands)], _prepare(operation, arguments, arguments[-1])
    if job.server.backend != "reference":
        try:
            values = passes.forward(job, tensors)
        except KernelFailure as failure:
            jobs.retire(job, failure)
            return _forward(operation, *arguments)
        return [values[name] for name in job.buffers]
    # A program that was exported elsewhere, an install with no extension, or a kernel that was retired.
    operation.check(tensors, job.options)
    with _torch.lazy_bits_honoured():
        if operation.forward is not None:
            values = passes.forward(job._replace(server=Server("reference", passes.in_torch(operation))), tensors)
            return [values[name] for name in job.buffers]
        if all(operation.sizes(tensors)[1].values()):  # an empty input says nothing of later ones
            _served_by_formula.add((operation, job.device, job.wanted))
        buffers = [buffer.zero_() for buffer in _fake_forward(operation, *arguments)]
        for buffer, result in zip(buffers, passes.as_tuple(operation.formula(*tensors, *job.options)), strict=False):
            buffer.copy_(result)
    return buffers


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments, arguments[-1], strict=False) if need]


def _backward(operation: Operation, *arguments: Any) -> list[Tensor]:
    tensors, job = arguments[: len(operation.operands)], _prepare(operation, arguments, True)
    saved, upstream, needed = arguments[-3:]
    if job.server.kernel is not None and (operation, job.device, job.wanted) not in _served_by_formula:
        try:
            return [x.contiguous() for x in passes.backward(job, tensors, saved, upstream, needed) if x is not None]
        except KernelFailure as failure:
            jobs.retire(job, failure)
    with torch.inference_mode(False), _torch.lazy_bits_honoured(), torch.no_grad():  # the first brings autograd back
        leaves = [x if x is None else x.detach().requires_grad_(need) for x, need in zip(tensors, needed, strict=True)]
        found = [x for x in passes.formula_backward(operation, leaves, job.options, upstream, needed) if x is not None]
        return [out.copy_(x) for out, x in zip(_fake_backward(*arguments), found, strict=True)]


def _setup_context(operation: Operation, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.options, (*ctx.settings, ctx.train) = _split(operation, inputs)
    ctx.mark_non_differentiable(*output[len(operation.results) :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(_saved(operation, output) if ctx.train else ()))


def _saved(operation: Operation, output: Sequence[Tensor]) -> list[Tensor]:
    buffers = dict(zip((*operation.results, *operation.kept), output, strict=True))
    return [buffers[name] for name in operation.saved]


def _differentiate(operation: Operation, ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    count, held, rest = len(operation.operands), ctx.saved_tensors, (None,) * (len(ctx.options) + 3)
    tensors, saved, needed = held[:count], list(held[count:]), list(ctx.needs_input_grad[:count])
    results = zip(gradients[: len(operation.results)], operation.buffers(tensors, False).values(), strict=False)
    upstream = [tensors[0].new_zeros(shape, dtype=dtype) if x is None else x for x, (shape, dtype) in results]
    if needs_formula_backward(upstream):
        return *passes.formula_backward(operation, tensors, ctx.options, upstream, needed), *rest
    arguments = *tensors, *ctx.options, *ctx.settings
    if not ctx.train:  # a program that was lowered for inference and is trained after all
        saved = _saved(operation, getattr(torch.ops.qlayers, f"{operation.name}_forward")(*arguments, True))
    if operation.backward is not None:
        return *passes.backward_in_torch(operation, tensors, saved, upstream), *rest
    found = iter(getattr(torch.ops.qlayers, f"{operation.name}_backward")(*arguments, saved, upstream, needed))
    return *(next(found) if need else None for need in needed), *rest


def _model_of(target: Operation | Algebras) -> Operation:
    return target if isinstance(target, Operation) else target.operations[0]


def register(target: Target) -> Target:
    """Give an operation, or a choice of algebras, its place in `torch.ops.qlayers`."""
    model: Any = _model_of(target)
    name = target.name
    operands: list[str] = [f"Tensor{'?' if x.optional else ''} {key}" for key, x in model.operands.items()]
    options: list[str] = [f"{_TYPES[type(values[0])]} {key}" for key, values in model.options.items()]
    arguments = ", ".join([*operands, *options, "ScalarType? autocast", "str? backend"])
    _library.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * len(model.results))})")
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(name, partial(_resolve, target, model), key)
    if isinstance(target, Algebras):
        ALGEBRAS[name] = target
        return target
    OPERATIONS[name], forward, backward = target, f"{name}_forward", f"{name}_backward"
    _library.define(f"{forward}({arguments}, bool train) -> Tensor[]")
    _library.impl(forward, partial(_forward, target), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qlayers::{forward}", partial(_fake_forward, target), lib=_library)
    keep, differentiate = partial(_setup_context, target), partial(_differentiate, target)
    torch.library.register_autograd(f"qlayers::{forward}", differentiate, setup_context=keep, lib=_library)
    if target.backward is None:
        _library.define(f"{backward}({arguments}, Tensor[] saved, Tensor[] upstream, bool[] needed) -> Tensor[]")
        _library.impl(backward, partial(_backward, target), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qlayers::{backward}", _fake_backward, lib=_library)
    return target
