"""Route each operation to the cheapest wrapper that is right for the way torch is running."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qlayers import backends, library, passes, plan
from qlayers.backends import reference
from qlayers.backends.operations import DOUBLE, Buffers, Operands, Precision, Weighting

_ORDINARY = (Tensor, torch.nn.Parameter)


class FusedOperation(torch.autograd.Function):
    """One eager call. It keeps its back end and precision, because the backward pass may run on another thread."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[str, str, Weighting, Precision], *operands: Tensor | None) -> Tensor:
        ctx.backend = settings[0]
        ctx.call, (result, norms, kept) = passes.forward(*settings, operands, True)
        ctx.save_for_backward(*operands, result if ctx.call.name == "superpose" else None, norms, kept)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *operands, result, norms, kept = ctx.saved_tensors
        call, needed = ctx.call, ctx.needs_input_grad[1:]
        ordinary = type(upstream) in _ORDINARY and torch._C._has_storage(upstream)  # vmap's tensors have none
        if not ordinary or torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return None, *passes.reference_backward(call.name, call.weighting, operands, upstream, needed)
        buffers = Buffers(  # a hook for saved tensors may hand them back in another layout
            result.contiguous() if call.name == "superpose" else result,
            norms if norms is None else norms.contiguous(),
            kept if kept is None else kept.contiguous(),
        )
        return None, *passes.backward(ctx.backend, call, operands, buffers, upstream, needed)


def run(name: str, operands: Operands, weighting: Weighting = "given") -> Tensor:
    """Run an operation on checked operands. `name` may also be a family that `plan` resolves."""
    device, double = operands.state.device, operands.state.dtype in DOUBLE
    traced = torch.compiler.is_compiling()
    if traced:
        backend = backends.forced() or ("reference" if double or device.type not in ("cpu", "cuda") else "auto")
    else:
        backend = backends.choose(device, double, backends.forced())
    # torch.func and forward-mode autograd need the formula itself.
    if backend == "reference" or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return reference.FORMULAS[plan.resolve(name, operands)](operands, weighting)
    train = False
    for tensor in operands:
        if tensor is not None:
            train = train or tensor.requires_grad
            traced = traced or type(tensor) not in _ORDINARY
    device_type = device.type
    autocast = backends.autocast_dtype(device_type)
    if traced or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return library.call(name, operands, weighting, autocast)
    settings = backend, plan.resolve(name, operands), weighting, backends.precision(device_type, autocast)
    if train and torch.is_grad_enabled():
        return FusedOperation.apply(settings, *operands)
    return passes.forward(*settings, operands, False)[1].result
