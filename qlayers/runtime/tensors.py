"""Plain torch that holds up under every way of running: traced, batched, autocast or on a device that must not wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.sizes import Size

ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_FEW = 4096  # entries, below which more calls cost more than they save
# Older torch cannot read a gradient as complex if an axis of one has an odd stride, which a view on the way mends.
_REFUSES_ODD_STRIDES = torch.__version__ < "2.13"


def certain(condition: Any) -> bool:
    """Whether a condition on sizes holds for all that a trace allows. It adds no guard."""
    if condition is True or condition is False:
        return condition
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def known(condition: Any) -> bool:
    """Read a condition on sizes that only picks the cheaper algebra. It must not narrow an export's dynamic shapes."""
    if torch.compiler.is_exporting():
        return certain(condition)
    return True if condition else False  # noqa: SIM210  (torch.compile keeps bool() of a size symbolic)


def has_memory(tensor: Tensor) -> bool:
    """Whether a kernel can be handed the tensor's address. The tensors of vmap have none."""
    try:
        return type(tensor) in ORDINARY and tensor.data_ptr() is not None
    except RuntimeError:
        return False


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as they lie in a C array. `contiguous` alone keeps the lazy conjugate and sign."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or _torch.is_zero_tensor(tensor)):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.to_dense())


def runs_eagerly(tensor: Tensor) -> bool:
    """Whether no tracer or transform is watching, so that code may branch on the tensor or hand it to a kernel."""
    return not _torch.is_watched() and has_memory(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether code may branch on the tensor's values: that waits for no device and fixes no trace."""
    return tensor.is_cpu and runs_eagerly(tensor)


def may_hold(condition: Tensor) -> bool:
    """Whether any entry may be true."""
    return not is_readable(condition) or bool(condition.any())


def carries_derivatives(tensor: Tensor) -> bool:
    return tensor.requires_grad or torch.jit.is_tracing() or _torch.transforms_active() or _torch.forward_mode_active()


def broadcast(what: str, *batches: Sequence[int]) -> tuple[int, ...]:
    """The shape to which batch shapes broadcast."""
    if len(batches) == 2 and len(batches[0]) == len(batches[1]) and batches[0] == batches[1]:
        return tuple(batches[0])
    axes = max([len(batch) for batch in batches])
    result = [1] * axes
    for batch in batches:
        for axis, size in enumerate(batch, axes - len(batch)):
            if certain(result[axis] == 1):
                result[axis] = size
            # Equality is asked first, so that no traced size is fixed at one. Callers check a plan's sizes.
            elif certain(size == 1) or type(size) is Size or type(result[axis]) is Size or size == result[axis]:
                continue
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                shapes = " and ".join(str(list(batch)) for batch in batches)
                raise ValueError(f"the batch axes of {what} must broadcast, got {shapes}; add axes of one")
    return tuple(result)


def real_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of real results, which is never below single precision."""
    return torch.float64 if tensor.dtype in DOUBLE else torch.float32


def number(value: Any, like: Tensor) -> Tensor:
    """A real number as a tensor, in the precision and on the device of another."""
    if torch.compiler.is_compiling():  # where `full` would fix the number in the graph
        return torch.ones((), dtype=real_dtype(like), device=like.device) * value
    return torch.full((), float(value), dtype=real_dtype(like), device=like.device)


def expand(tensor: Tensor, batch: Sequence[int], own_axes: int) -> Tensor:
    return tensor.expand((*batch, *tensor.shape[tensor.ndim - own_axes :]))


def contract(equation: str, first: Tensor, second: Tensor) -> Tensor:
    """`einsum` in the operands' own precision. Unlike `matmul`, it makes no copies of an operand that broadcasts."""
    if autocast_dtype(first.device.type) is None:
        return torch.einsum(equation, first, second)
    with torch.autocast(first.device.type, enabled=False):
        return torch.einsum(equation, first, second)


def parts(z: Tensor) -> Tensor:
    """The real and imaginary parts on a last axis. Its backward pass is a view, unlike that of `.real` and `.imag`."""
    if certain(z.numel() == 0):  # an empty gradient may have any strides, which torch refuses to view as complex
        return torch.stack([z.real, z.imag], -1)
    pairs = torch.view_as_real(z.resolve_conj())
    return pairs.view_as(pairs) if _REFUSES_ODD_STRIDES else pairs


def as_reals(z: Tensor) -> Tensor:
    """Complex rows `[..., D]` as `[..., 2D]`, and real rows as they are."""
    return parts(z).flatten(-2) if z.is_complex() else z


def times(z: Tensor, factor: Tensor) -> Tensor:
    """Rows `[..., D]` times a real factor `[..., 1]`. On a CPU, that is several times quicker on the real parts."""
    if certain(z.numel() < _FEW) or not (z.is_cpu and z.is_complex()):
        return z * factor
    return _from_parts((as_reals(z) * factor).unflatten(-1, (z.shape[-1], 2)))


def _from_parts(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(
        pairs if pairs.stride(-1) == 1 and not torch.compiler.is_compiling() else pairs.contiguous()
    )


def squared_modulus(z: Tensor) -> Tensor:
    if not z.is_complex():
        return z * z
    real, imaginary = parts(z).unbind(-1)
    return real * real + imaginary * imaginary


def squared_norm(kets: Tensor) -> Tensor:
    entries = as_reals(kets)
    return (entries * entries).sum(-1)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by a real number that is not negative; zero, with a zero gradient, where that vanishes."""
    zero = denominator < torch.finfo(denominator.dtype).tiny
    return numerator / torch.where(zero, torch.inf, denominator)


def kron(first: Tensor, second: Tensor) -> Tensor:
    return (first.unsqueeze(-1) * second.unsqueeze(-2)).flatten(-2)


def trace_of(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1).real.sum(-1)


def hermitian_part(matrices: Tensor) -> Tensor:
    half = matrices / 2  # the sum itself may overflow
    return half + half.mH
