"""Doing the work for an expanded axis once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.tensors import runs_eagerly


class _Collapse(torch.autograd.Function):
    """Like indexing, but each copy gets an equal share of the gradient, which then needs no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axes: list[int]) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.detach()[tuple([slice(1 if axis in axes else None) for axis in range(tensor.ndim)])]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient * (gradient.numel() / ctx.shape.numel())).expand(ctx.shape), None


def repeated_axes(tensors: Sequence[Tensor | None], batch_axes: int) -> list[int]:
    """The batch axes along which all are expanded. None if the gradient of each copy is wanted, or in a trace."""
    first = tensors[0]
    assert first is not None
    if (
        torch.compiler.is_compiling()
        or first.is_contiguous()
        or not runs_eagerly(first)
        or _torch.forward_mode_active()
    ):
        return []
    present = [x for x in tensors if x is not None]
    if any([x.requires_grad and (x.is_leaf or x.retains_grad) for x in present]):
        return []
    return [axis for axis in range(batch_axes) if first.shape[axis] > 1 and not any([x.stride(axis) for x in present])]


def collapsed(tensor: Any, axes: list[int]) -> Any:
    return _Collapse.apply(tensor, axes) if axes and tensor is not None and tensor.numel() else tensor


def read_once(reader: Callable[..., Tensor], tensors: Sequence[Any], own_axes: int) -> Tensor:
    """reader(*tensors), which gives `[..., F]`. The first tensor has so many axes after those of the batch."""
    axes = repeated_axes(tensors, tensors[0].ndim - own_axes)
    if not axes:
        return reader(*tensors)
    return reader(*[collapsed(x, axes) for x in tensors]).expand(*tensors[0].shape[:-own_axes], -1).contiguous()
