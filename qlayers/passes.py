"""The forward and backward pass of one operation: lay the tensors out, allocate, and call a back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers import backends
from qlayers.backends import reference
from qlayers.backends.operations import Buffers, Call, Operands, Precision, Weighting, allocate


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as they lie in a C array. `contiguous` alone keeps the lazy conjugate and sign."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.to_dense())


def _plain_operands(operands: Sequence[Tensor | None]) -> Operands:
    return Operands._make([None if tensor is None else plain(tensor) for tensor in operands])


def forward(
    backend: str, name: str, weighting: Weighting, precision: Precision, operands: Sequence[Tensor | None], train: bool
) -> tuple[Call, Buffers]:
    laid_out = _plain_operands(operands)
    buffers, sizes = allocate(name, laid_out, train)
    call = Call(name, weighting, precision, sizes)
    backends.load(backend).forward(call, laid_out, buffers)
    return call, buffers


def backward(
    backend: str,
    call: Call,
    operands: Sequence[Tensor | None],
    buffers: Buffers,
    upstream: Tensor,
    needed: Sequence[bool],
) -> Operands:
    laid_out = _plain_operands(operands)
    gradients = Operands._make(
        [torch.empty_like(x) if need and x is not None else None for x, need in zip(laid_out, needed, strict=True)]
    )
    backends.load(backend).backward(call, laid_out, buffers, plain(upstream), gradients)
    return gradients


def reference_backward(
    name: str, weighting: Weighting, operands: Sequence[Tensor | None], upstream: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients by torch's own autograd, which can be differentiated again and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may fill two places, and each needs its own share of the gradient.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        result = reference.FORMULAS[name](Operands._make(aliases), weighting)
    wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need and tensor is not None]
    found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=differentiable, allow_unused=True))
    return [next(found) if need else None for need in needed]
