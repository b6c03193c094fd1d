"""The operations as `torch.ops.qlayers.*`, for torch.compile, torch.export and whatever else traces.

A tracer records `qlayers::NAME`, which returns the result alone. Below the tracer that picks the algebra, so that the
choice puts no guard on a dynamic shape, and calls `qlayers::NAME_forward`, whose derivative is `NAME_backward`. An
exported program thus holds nothing of the buffers, and decides on each run whether to keep any for a backward pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qlayers import backends, passes, plan
from qlayers.backends import operations, reference
from qlayers.backends.operations import DOUBLE, Buffers, Call, Operands, Weighting

_ARGUMENTS = (
    "Tensor state, Tensor? second, Tensor? ids, Tensor? weights, Tensor? mask, Tensor? vectors, "
    "str weighting, ScalarType? autocast, str? backend"
)
_AMPLITUDES = (torch.float32, torch.bfloat16, torch.float16)
_library = torch.library.Library("qlayers", "DEF")


def call(name: str, operands: Operands, weighting: Weighting, autocast: torch.dtype | None) -> Tensor:
    return getattr(torch.ops.qlayers, name)(*operands, weighting, autocast, backends.forced())


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _resolve(name: str, *arguments: Any) -> Tensor:
    operands, (weighting, autocast, wanted) = Operands(*arguments[:6]), arguments[6:]
    name = plan.resolve(name, operands)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return reference.FORMULAS[name](operands, weighting)
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _present(operands))
    autocast = autocast or backends.autocast_dtype(operands.state.device.type)
    return getattr(torch.ops.qlayers, f"{name}_forward")(*operands, weighting, autocast, wanted, train)[0]


def _check(name: str, operands: Operands, weighting: Weighting) -> None:
    """A traced program has left the checks of `functional` behind, and the kernels trust dtypes and shapes."""
    state, second, ids, _, _, vectors = operands
    shape, dtype = state.shape, state.dtype
    tokens = shape[:-1] if ids is None else ids.shape
    may_be_real = name in ("polar", "superpose")
    must_be_real = name == "polar" or (may_be_real and (second is not None or ids is not None))
    if not (may_be_real and dtype in _AMPLITUDES):
        dtype = torch.float32 if must_be_real else torch.complex64
    if name in ("dense", "applied"):
        shape = torch.Size((*shape[:-2], shape[-1], shape[-1]))
    elif ids is not None:
        shape = torch.Size((shape[0], shape[-1]))
    second_dim = second.shape[-1] if name == "pair" and second is not None else 1
    wanted = (
        (dtype, shape),
        (dtype, (*shape[:-1], second_dim) if name == "pair" else shape),
        (torch.int64, tokens),
        (torch.float32, tokens),
        (torch.bool, tokens),
        (torch.complex64, (0 if vectors is None else vectors.shape[0], shape[-1] * second_dim)),
    )
    for field, tensor, (dtype, sizes) in zip(Operands._fields, operands, wanted, strict=True):
        if tensor is not None and (tensor.dtype != dtype or tensor.shape != sizes or tensor.device != state.device):
            raise ValueError(
                f"qlayers::{name} needs {field} as {dtype} {list(sizes)} on {state.device}, got {tensor.dtype} "
                f"{list(tensor.shape)} on {tensor.device}; give a traced program inputs like those it was traced with"
            )
    if (vectors is None) != (name in ("polar", "superpose", "density")) or (name == "pair" and second is None):
        raise ValueError(f"qlayers::{name} was given the operands of another operation")
    if name == "superpose" and weighting == "trace":
        raise ValueError("qlayers::superpose takes the weighting 'given' or 'norm'; only a mixture has a trace")


@contextmanager
def _lazy_bits_honoured() -> Iterator[None]:
    """Below a dispatch mode, such as the compiler's first run, torch would ignore the `.conj()` of a formula."""
    switch, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with switch(keys.Conjugate, False), switch(keys.Negative, False):
        yield


def _fake_forward(name: str, *arguments: Any) -> list[Tensor]:
    return _present(operations.allocate(name, Operands(*arguments[:6]), arguments[-1])[0])


def _forward(name: str, *arguments: Any) -> list[Tensor]:
    operands, (weighting, autocast, wanted, train) = Operands(*arguments[:6]), arguments[6:]
    device = operands.state.device
    backend = backends.choose(device, operands.state.dtype in DOUBLE, wanted)
    _check(name, operands, weighting)
    if backend == "reference":  # a program exported elsewhere, or an install with no extension
        result, *unused = _fake_forward(name, *arguments)
        with _lazy_bits_honoured():
            return [result.copy_(reference.FORMULAS[name](operands, weighting)), *(x.zero_() for x in unused)]
    precision = backends.precision(device.type, autocast)
    return _present(passes.forward(backend, name, weighting, precision, operands, train)[1])


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(arguments[:6], arguments[-1], strict=True) if need]


def _backward(name: str, *arguments: Any) -> list[Tensor]:
    operands, (weighting, autocast, wanted, saved, upstream, needed) = Operands(*arguments[:6]), arguments[6:]
    device = operands.state.device
    backend = backends.choose(device, False, wanted)
    if backend == "reference":
        with torch.inference_mode(False), _lazy_bits_honoured(), torch.no_grad():  # the first brings autograd back
            pairs = zip(operands, needed, strict=True)
            leaves = [x if x is None else x.detach().requires_grad_(need) for x, need in pairs]
            found = _present(passes.reference_backward(name, weighting, leaves, upstream, needed))
            return [out.copy_(x) for out, x in zip(_fake_backward(*arguments), found, strict=True)]
    call = Call(name, weighting, backends.precision(device.type, autocast), operations.sizes_of(name, operands))
    buffers = Buffers._make([None if buffer is None else passes.plain(buffer) for buffer in saved])
    return _present(passes.backward(backend, call, operands, buffers, upstream, needed))


def _setup_context(name: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    result, *kept = output
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    *ctx.settings, ctx.train = inputs[6:]
    ctx.save_for_backward(*inputs[:6], result if name == "superpose" else None, *kept)


def _differentiate(name: str, ctx: Any, gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved, upstream, settings = ctx.saved_tensors, gradients[0], (None,) * 4
    operands, result, kept, needed = saved[:6], saved[6], saved[7:], list(ctx.needs_input_grad[:6])
    if upstream is None:
        return (None,) * 6 + settings
    if torch.is_grad_enabled() or not torch._C._has_storage(upstream) or forward_ad._current_level >= 0:
        return *passes.reference_backward(name, ctx.settings[0], operands, upstream, needed), *settings
    if not ctx.train:  # a program that was lowered for inference and is trained after all
        kept = getattr(torch.ops.qlayers, f"{name}_forward")(*operands, *ctx.settings, True)[1:]
    buffers = [result, None, *kept] if name == "applied" else [result, *kept, None, None][:3]
    found = iter(getattr(torch.ops.qlayers, f"{name}_backward")(*operands, *ctx.settings, buffers, upstream, needed))
    return *(next(found) if need else None for need in needed), *settings


def _register() -> None:
    for name in (*operations.NAMES, *plan.FAMILIES):
        _library.define(f"{name}({_ARGUMENTS}) -> Tensor")
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _library.impl(name, partial(_resolve, name), key)
    for name in operations.NAMES:
        forward, backward = f"{name}_forward", f"{name}_backward"
        _library.define(f"{forward}({_ARGUMENTS}, bool train) -> Tensor[]")
        _library.define(f"{backward}({_ARGUMENTS}, Tensor?[] saved, Tensor upstream, bool[] needed) -> Tensor[]")
        _library.impl(forward, partial(_forward, name), "CompositeExplicitAutograd")
        _library.impl(backward, partial(_backward, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qlayers::{forward}", partial(_fake_forward, name), lib=_library)
        torch.library.register_fake(f"qlayers::{backward}", _fake_backward, lib=_library)
        keep, differentiate = partial(_setup_context, name), partial(_differentiate, name)
        torch.library.register_autograd(f"qlayers::{forward}", differentiate, setup_context=keep, lib=_library)


_register()
