"""The forward and backward pass of a job: lay the tensors out, allocate, and call its kernel or its formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.backends import Call, Kernel
from qlayers.runtime.dispatch import Server
from qlayers.runtime.precision import ROUNDING, Precision
from qlayers.runtime.record import Operation

Tensors = Sequence[Tensor | None]


class Job(NamedTuple):
    """All of a call but its tensors. The backward pass gets the same, since it may run on another thread."""

    operation: Operation
    options: tuple[Any, ...]
    server: Server
    wanted: str | None  # the back end that `use_backend` forced
    device: torch.device
    settings: dict[str, Any]  # what a `Call` starts from
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]]


def make_job(
    operation: Operation,
    tensors: Tensors,
    options: tuple[Any, ...],
    server: Server,
    precision: Precision,
    train: bool,
    wanted: str | None = None,
) -> Job:
    settings = {
        **dict.fromkeys(operation.kept),
        **operation.sizes(tensors)[1],
        **dict(zip(operation.options, options, strict=True)),
        "precision": precision,
        "rounding": ROUNDING[precision],
    }
    if operation.derive is not None:
        settings |= operation.derive(settings)
    assert tensors[0] is not None
    return Job(operation, options, server, wanted, tensors[0].device, settings, operation.buffers(tensors, train))


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as they lie in a C array. `contiguous` alone keeps the lazy conjugate and sign."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or _torch.is_zero_tensor(tensor)):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.to_dense())


def _place(values: dict[str, Any], name: str, matrices: Tensor) -> Tensor:
    """Put strided matrices into a call, with their steps and whether they are conjugated as `NAME_layout`."""
    if 1 not in matrices.stride()[1:] or matrices.is_neg() or _torch.is_zero_tensor(matrices):
        matrices = plain(matrices)
    values[name], values[name + "_layout"] = matrices, (*matrices.stride(), matrices.is_conj())
    return matrices


def _empty_in_layout_of(matrices: Tensor) -> Tensor:
    return matrices.new_empty(matrices.shape) if matrices.stride(2) == 1 else matrices.new_empty(matrices.mT.shape).mT


def forward(job: Job, tensors: Tensors) -> dict[str, Any]:
    """Return everything of the call by name, with the buffers filled."""
    call, device, kernel = Call(**job.settings), job.device, job.server.kernel
    assert kernel is not None
    values, strided = vars(call), job.operation.strided
    for name, tensor in zip(job.operation.operands, tensors, strict=True):
        if tensor is not None and name in strided:
            _place(values, name, tensor)
        else:
            values[name] = None if tensor is None else plain(tensor)
    for name, (shape, dtype) in job.buffers.items():
        values[name] = torch.empty(shape, dtype=dtype, device=device)
    kernel.forward(call)
    return values


def backward(job: Job, tensors: Tensors, saved: Tensors, upstream: Tensors, needed: Sequence[bool]) -> Tensors:
    operation, kernel = job.operation, job.server.kernel
    if operation.backward is not None:
        return backward_in_torch(operation, tensors, saved, upstream)
    assert kernel is not None and kernel.backward is not None
    call = Call(**job.settings)
    values, gradients = vars(call), []
    for name, tensor, need in zip(operation.operands, tensors, needed, strict=True):
        if tensor is not None and name in operation.strided:
            tensor = _place(values, name, tensor)
            values[name + "_gradient"] = None
            gradient = _place(values, name + "_gradient", _empty_in_layout_of(tensor)) if need else None
        else:
            values[name] = tensor = None if tensor is None else plain(tensor)
            values[name + "_gradient"] = gradient = torch.empty_like(tensor) if need and tensor is not None else None
        gradients.append(gradient)
    for name, tensor in zip(operation.saved, saved, strict=True):
        values[name] = None if tensor is None else tensor.contiguous()  # a hook may hand it back in another layout
    for name, tensor in zip(operation.results, upstream, strict=True):
        values[name + "_gradient"] = None if tensor is None else plain(tensor)
    kernel.backward(call)
    return gradients


def in_torch(operation: Operation) -> Kernel | None:
    """The record's own forward pass, in the place of a kernel."""
    return None if operation.forward is None else Kernel(operation.forward, None)


def backward_in_torch(operation: Operation, tensors: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
    assert operation.backward is not None
    names = *operation.operands, *operation.saved, *[f"{name}_gradient" for name in operation.results]
    return operation.backward(Call(**dict(zip(names, (*tensors, *saved, *upstream), strict=True))))


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def formula_backward(
    operation: Operation, tensors: Tensors, options: Sequence[Any], upstream: Sequence[Tensor], needed: Sequence[bool]
) -> Tensors:
    """The gradients by torch's own autograd, which can be differentiated again and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may fill two places, and each needs its own share of the gradient.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        results = as_tuple(operation.formula(*aliases, *options))
    wanted = [tensor for tensor, need in zip(aliases, needed, strict=True) if need and tensor is not None]
    found = iter(torch.autograd.grad(results, wanted, upstream, create_graph=differentiable, materialize_grads=True))
    return [next(found) if need else None for need in needed]
