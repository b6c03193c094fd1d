"""Argument checks. Each error names the argument and the cure."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch, backends
from qlayers.backends import KernelFailure, native
from qlayers.runtime import dispatch
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import certain, has_memory, may_hold, plain, real_dtype, runs_eagerly, trace_of

_REAL = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NUMBERS = (torch.complex64, *_REAL, torch.complex128, torch.complex32)


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor; call .to_dense(), or pad it and pass a mask")
    return value


def numbers(name: str, value: object, shape: str, axes: int, real: bool = False) -> Tensor:
    """Check for a floating-point or complex tensor with at least `axes` axes."""
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        value = tensor(name, value)
    if value.dtype not in (_REAL if real else _NUMBERS):
        if value.is_complex():
            cure = ". To weigh them, pass weights= by name" if name == "amplitude" else ""
            raise TypeError(f"{name} must be real, got {value.dtype}; complex kets already hold their phases{cure}")
        raise TypeError(
            f"{name} must be floating point{'' if real else ' or complex'}, got {value.dtype}; "
            "call .float() on it, or look token ids up with a ComplexEmbedding"
        )
    if value.ndim < axes:
        raise ValueError(f"{name} must have the shape {shape}, got {list(value.shape)}; add the missing axis")
    return value


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} but {other_name} is on {other.device}; move them to one device with .to()"
        )


def compatible(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Check that two tensors share a device, and that both or neither are in double precision."""
    if value.device != other.device:
        same_device(name, value, other_name, other)
    if (value.dtype in DOUBLE) != (other.dtype in DOUBLE):
        raise TypeError(
            f"{name} is {value.dtype} but {other_name} is {other.dtype}; "
            "cast one with .to() so that both or neither are in double precision"
        )


def integer(name: str, value: Any) -> int:
    """Take NumPy's and torch's integers too, as torch's own layers do."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return value if isinstance(value, int) else operator.index(value)


def size(name: str, value: object) -> int:
    count = integer(name, value)
    if count < 0:
        raise ValueError(f"{name} must be at least zero, got {count}")
    return count


def parameter_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in _REAL:
        raise TypeError(f"dtype must be a real floating-point type, got {dtype}; parameters are stored as real pairs")
    return dtype


def forbid(violations: Tensor, message: str, error: Callable[[str], Exception] = ValueError) -> None:
    """Raise if any entry is true. On a GPU or in a traced graph this is an asynchronous assert, never a sync."""
    if not torch.compiler.is_compiling():
        if _torch.transforms_active():
            violations = torch.func.debug_unwrap(violations)  # vmap cannot branch on values
        if violations.is_cpu and type(violations) is Tensor and not _torch.dispatch_modes():
            if violations.any():
                raise error(message)
            return
    _torch.assert_async(~violations.any(), message)


def _in_one_launch(values: Tensor, check: Callable[[Any], None]) -> bool:
    """Run a check of an ordinary tensor on a GPU, given the Triton back end. False means that torch must make it."""
    key = "triton", "forbid", values.device
    if not values.is_cuda or dispatch.forced() not in (None, "triton") or key in dispatch.retired:
        return False
    triton = backends.load("triton")
    if triton.obstacle(values.device):
        return False
    try:
        check(triton)
    except KernelFailure as failure:  # with no warning: the operation that follows will give one, if it fails too
        dispatch.retired[key] = str(failure)
        return False
    return True


def _forbid_in_one_launch(values: Tensor, mask: Tensor | None, limit: int | None, message: str) -> bool:
    if not values.is_cuda or limit == 0 or not (mask is None or (has_memory(mask) and mask.shape == values.shape)):
        return False
    return _in_one_launch(
        values,
        lambda triton: triton.forbid_outside(plain(values), None if mask is None else plain(mask), limit, message),
    )


def offsets_in_one_launch(offsets: Tensor, tokens: int, message: str) -> bool:
    """Check on a GPU that offsets cut so many tokens into sets. False means that torch must make the check."""
    return runs_eagerly(offsets) and _in_one_launch(
        offsets, lambda triton: triton.range_check.forbid_bad_offsets(plain(offsets), tokens, message)
    )


def forbid_negative(values: Tensor, mask: Tensor | None, message: str) -> None:
    """`forbid` entries below zero that the mask lets through."""
    if runs_eagerly(values) and (
        native.surely_not_negative(values) or _forbid_in_one_launch(values, mask, None, message)
    ):
        return
    forbid(values < 0 if mask is None else (values < 0) & mask, message)


def forbid_outside(ids: Tensor, mask: Tensor | None, limit: int, message: str | None = None) -> None:
    eager = runs_eagerly(ids)
    if eager and native.surely_in_range(ids, limit):
        return
    if message is None:
        message = f"ids must be at least 0 and below num_embeddings, {limit}; make the table as large as the vocabulary"
    if not (eager and _forbid_in_one_launch(ids, mask, limit, message)):
        outside = (ids < 0) | (ids >= limit)
        forbid(outside if mask is None else outside & mask, message, IndexError)


def kets(name: str, value: object, shape: str, axes: int) -> Tensor:
    """`numbers` for a bare tensor that stands for a state. Square ones must not be density matrices."""
    value = numbers(name, value, shape, axes)
    sizes = value.shape
    if (
        len(sizes) > 1
        and certain(sizes[-1] == sizes[-2])
        and certain(sizes[-1] > 1)
        and not certain(value.numel() == 0)
    ):
        _forbid_density_matrices(name, value.detach())
    return value


def _forbid_density_matrices(name: str, matrices: Tensor) -> None:
    tolerance = max(1e-4, 4 * torch.finfo(matrices.dtype).eps)
    trace_tolerance = max(tolerance, 2**-7)  # as autocast leaves a trace
    message = (
        f"{name} is a bare tensor, which means kets, but it is square, Hermitian and of trace one; wrap "
        f"density matrices with DensityMatrix.from_dense({name}). To pass such kets, give 2 * {name} "
        f"or ProductState(({name},))"
    )
    arguments = trace_tolerance, tolerance, message
    if runs_eagerly(matrices) and _in_one_launch(
        matrices, lambda triton: triton.range_check.forbid_density_matrices(plain(matrices), *arguments)
    ):
        return
    mistaken = ((trace_of(matrices) - 1).abs() <= trace_tolerance).all()
    if may_hold(mistaken):
        forbid(mistaken & ((matrices - matrices.mH).abs() <= tolerance).all(), message)


def per_token(name: str, value: object, tokens: tuple[int, ...], owner: Tensor, expanded: bool = True) -> Tensor:
    """Check that weights or a mask have the shape [..., L] of the tokens or are plain [L].

    They come back with that shape, or unless `expanded` with axes of one where they repeat.
    """
    value = tensor(name, value)
    same_device(name, value, "the input", owner)
    shape = value.shape
    if len(shape) == len(tokens) and shape == tokens:
        return value
    if len(shape) not in (1, len(tokens)):
        cure = "squeeze the extra axis" if len(shape) > len(tokens) else "add axes of one where it should repeat"
        raise ValueError(
            f"{name} must have the shape {list(tokens)} of the tokens or be plain [{tokens[-1]}], "
            f"got {list(shape)}; {cure}"
        )
    if any(given != 1 and given != wanted for given, wanted in zip(shape, tokens[-len(shape) :], strict=True)):
        raise ValueError(
            f"{name} must have the shape {list(tokens)} of the tokens, got {list(shape)}; "
            "give one entry for each token (axes of one broadcast)"
        )
    return value.expand(tokens) if expanded else value[(None,) * (len(tokens) - len(shape))]


def widened(tokens: tuple[int, ...], value: object) -> tuple[int, ...]:
    """The tokens' shape, with its batch axes of one grown to those of their weights or mask. If none grows, itself."""
    if not isinstance(value, Tensor) or value.is_nested or value.ndim != len(tokens):
        return tokens
    if not any([size != given and size == 1 for size, given in zip(tokens[:-1], value.shape, strict=False)]):
        return tokens
    return (*[given if size == 1 else size for size, given in zip(tokens[:-1], value.shape, strict=False)], tokens[-1])


def mask(
    value: object, tokens: tuple[int, ...], owner: Tensor, name: str = "mask", expanded: bool = True
) -> Tensor | None:
    """Return the mask as a bool tensor [..., L]."""
    if value is None:
        return None
    value = per_token(name, value, tokens, owner, expanded)
    if value.dtype == torch.bool:
        return value
    if value.is_floating_point() or value.is_complex():
        raise TypeError(
            f"{name} must be bool or integer, nonzero where a token counts, got {value.dtype}; "
            f"pass {name}.bool() for a mask of ones and zeros, or {name} == 0 for an additive one"
        )
    return value != 0


def weights(
    value: object, tokens: tuple[int, ...], owner: Tensor, weighting: str, expanded: bool = True
) -> tuple[Tensor | None, str]:
    """Return the weights as a real tensor [..., L] in the owner's precision, or the rule that stands for them."""
    if value is None:
        return None, weighting
    if isinstance(value, str):
        if value != "norm":
            raise ValueError(f"weights must be a tensor, None or 'norm', got {value!r}")
        return None, "norm"
    value = per_token("weights", value, tokens, owner, expanded)
    dtype = real_dtype(owner)
    if value.dtype == dtype:
        return value, weighting
    if value.is_complex():
        raise TypeError(f"weights must be real, got {value.dtype}; put their phases into the kets")
    return value.to(dtype), weighting


def fits_an_axis(dim: int) -> int:
    if type(dim) is int and dim >= 2**63:
        raise ValueError(
            f"a state of about 2^{dim.bit_length() - 1} dimensions is too large for the axis of a tensor; "
            "use its .batch_shape and .dims, and measure it with vectors that are products too"
        )
    return dim
