"""A state keeps the value and the grad mode of its making, though it is computed only when it is read.

It shares a tensor whose changes torch counts, and raises if that count has moved. It copies any other.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers.runtime.tensors import runs_eagerly

# Each tensor that a state shares, with the count of its changes in place at the state's making.
Shared = list[tuple[Tensor, int]]


def tracks_gradients() -> bool:
    return torch.is_grad_enabled() or torch.jit.is_tracing()  # which traces again under no_grad, and compares


def keep(tensor: Any, shared: Shared | None) -> Any:
    """Make a tensor, or None, fit to be held by a state that outlives the call. With no list to note it in, copy it.

    Torch counts no changes in inference mode or in a compiled graph, and fused optimisers and FSDP hide theirs.
    """
    if tensor is None:
        return None
    unseen = shared is None or is_dynamo_compiling() or _torch.may_change_unseen(tensor)
    if tensor.requires_grad and not tracks_gradients():
        tensor = tensor.detach()
    if unseen:
        return tensor.clone(memory_format=torch.contiguous_format)
    shared.append((tensor, _torch.version_again(tensor)))  # type: ignore[union-attr]
    return tensor


def versions_of(tensors: Any) -> Shared:
    """For the tensors among any values."""
    found = [(x, _torch.version(x)) for x in tensors if isinstance(x, Tensor)]
    return [(tensor, version) for tensor, version in found if version is not None]


def collapsed(tensor: Tensor, own_axes: int) -> Tensor:
    """The tensor with each expanded batch axis at size one, unless the gradient of each copy is wanted."""
    if not runs_eagerly(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    strides = tensor.stride()[: tensor.ndim - own_axes]
    return tensor[tuple([slice(None if stride else 1) for stride in strides])] if 0 in strides else tensor
