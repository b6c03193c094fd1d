"""A differentiable float32 matrix product through oneDNN, which on some CPUs is twice as fast as `torch.mm`."""

import torch
from torch import Tensor

AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# oneDNN takes a batch one matrix at a time, which pays only from about this many multiply-adds each.
_WORTH_A_CALL = 2**24


def _linear(left, right):
    """The operator that Inductor itself uses for frozen weights. It takes ordinary tensors."""
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@torch.library.custom_op("qlayers_benchmarks::onednn_matmul", mutates_args=())
def _product(left: Tensor, right: Tensor) -> Tensor:
    if right.ndim == 2:
        return _linear(left, right)
    if left[0].numel() * right.shape[-1] < _WORTH_A_CALL:
        return left @ right
    result = _allocate(left, right)
    for index in range(len(left)):
        result[index] = _linear(left[index], right[index])
    return result


def _allocate(left, right):
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _product_like(like, left, right):
    """left @ right, laid out as `like` is, so that the gradient needs no transposing afterwards."""
    return _product(left, right) if like.stride(-1) == 1 else _product(right.mT, left.mT).mT


def _backward(ctx, upstream):
    left, right = ctx.saved_tensors
    return _product_like(left, upstream, right.mT), _product_like(right, left.mT, upstream)


_product.register_fake(_allocate)
_product.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def matmul(left, right):
    """[..., M, K] @ [K, N], or [B, M, K] @ [B, K, N]."""
    if right.ndim == 2:
        return _product(left.flatten(0, -2), right).unflatten(0, left.shape[:-1])
    return _product(left, right)
