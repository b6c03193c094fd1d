"""The operations as `torch.ops.qlayers.*`, for torch.compile, torch.export and whatever else traces."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qlayers import backends, passes, plan
from qlayers.backends import operations, reference
from qlayers.backends.operations import Buffers, Call, Operands, Weighting

_OPERANDS = "Tensor state, Tensor? second, Tensor? ids, Tensor? weights, Tensor? mask, Tensor? vectors"
_SETTINGS = "str weighting, ScalarType? autocast, str? backend"
_library = torch.library.Library("qlayers", "DEF")


def call(name: str, operands: Operands, weighting: Weighting, autocast: torch.dtype | None) -> Tensor:
    return getattr(torch.ops.qlayers, name)(*operands, weighting, autocast, backends.forced())[0]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _fake_forward(name: str, *arguments: Any) -> list[Tensor]:
    return _present(operations.allocate(name, Operands(*arguments[:6]), True)[0])


def _forward(name: str, *arguments: Any) -> list[Tensor]:
    operands, (weighting, autocast, wanted) = Operands(*arguments[:6]), arguments[6:]
    device = operands.state.device
    backend = backends.choose(device, False, wanted)
    if backend == "reference":  # a program exported elsewhere, or an install with no extension
        result, *unused = _fake_forward(name, *operands)
        return [result.copy_(reference.FORMULAS[name](operands, weighting)), *(buffer.zero_() for buffer in unused)]
    precision = backends.precision(device.type, autocast)
    return _present(passes.forward(backend, name, weighting, precision, operands, True)[1])


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments[:6], arguments[-1], strict=True) if need]


def _backward(name: str, *arguments: Any) -> list[Tensor]:
    operands, (weighting, autocast, wanted, saved, upstream, needed) = Operands(*arguments[:6]), arguments[6:]
    device = operands.state.device
    backend = backends.choose(device, False, wanted)
    if backend == "reference":
        fields = [field for field, need in zip(Operands._fields, needed, strict=True) if need]
        primals = {field: getattr(operands, field) for field in fields}
        _, pull = torch.func.vjp(lambda x: reference.FORMULAS[name](operands._replace(**x), weighting), primals)[:2]
        return [passes.plain(gradient).clone() for gradient in pull(upstream)[0].values()]
    call = Call(name, weighting, backends.precision(device.type, autocast), operations.sizes_of(name, operands))
    buffers = Buffers._make([None if buffer is None else passes.plain(buffer) for buffer in saved])
    return _present(passes.backward(backend, call, operands, buffers, upstream, needed))


def _setup_context(name: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    result, *kept = output
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[6:]
    saved = [None, *kept] if name == "applied" else [*kept, None, None][:2]
    ctx.save_for_backward(*inputs[:6], result if name == "superpose" else None, *saved)


def _differentiate(name: str, ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    *operands, result, norms, kept = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:6])
    if upstream[0] is None:
        return (None,) * 9
    if torch.is_grad_enabled():
        return *passes.reference_backward(name, ctx.settings[0], operands, upstream[0], needed), None, None, None
    operation = getattr(torch.ops.qlayers, f"{name}_backward")
    found = iter(operation(*operands, *ctx.settings, [result, norms, kept], upstream[0], needed))
    return *(next(found) if need else None for need in needed), None, None, None


def _resolve(family: str, *arguments: Any) -> list[Tensor]:
    return getattr(torch.ops.qlayers, plan.resolve(family, Operands(*arguments[:6])))(*arguments)[:1]


def _register() -> None:
    for name in operations.NAMES:
        _library.define(f"{name}({_OPERANDS}, {_SETTINGS}) -> Tensor[]")
        _library.impl(name, partial(_forward, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qlayers::{name}", partial(_fake_forward, name), lib=_library)
        torch.library.register_autograd(
            f"qlayers::{name}", partial(_differentiate, name), setup_context=partial(_setup_context, name), lib=_library
        )
        extras = "Tensor?[] saved, Tensor upstream, bool[] needed"
        _library.define(f"{name}_backward({_OPERANDS}, {_SETTINGS}, {extras}) -> Tensor[]")
        _library.impl(f"{name}_backward", partial(_backward, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qlayers::{name}_backward", _fake_backward, lib=_library)
    # A family chooses its algebra below the tracer, so that the choice puts no guard on a dynamic shape.
    for family in plan.FAMILIES:
        _library.define(f"{family}({_OPERANDS}, {_SETTINGS}) -> Tensor[]")
        _library.impl(family, partial(_resolve, family), "CompositeImplicitAutograd")


_register()
