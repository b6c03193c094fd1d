"""Operands and buffers that several records share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.runtime.record import Buffer, Operand, Sizes

AMPLITUDES = (torch.float32, torch.bfloat16, torch.float16)
COMPLEX = (torch.complex64,)
KETS = (torch.complex64, torch.float32)


def positive(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.rand(shape, dtype=dtype, generator=generator) + 0.1


def _mostly_true(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    # With fewer than three tokens, the gradient of their weights often nearly cancels.
    return (torch.rand(shape, generator=generator) < 0.7) | (torch.arange(shape[-1]) < 3)


def _rows(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(sizes["rows"], tuple(shape), generator=generator)


def ids(axes: str) -> Operand:
    return Operand(axes, (torch.int64,), draw=_rows)


def _picks(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(-1, sizes.get("rows", 9), tuple(shape), generator=generator)


def picks(axes: str) -> Operand:
    """Row numbers, of which a negative one stands for no row."""
    return Operand(axes, (torch.int64,), draw=_picks)


def mask(axes: str, optional: bool = True) -> Operand:
    return Operand(axes, (torch.bool,), optional, draw=_mostly_true)


WEIGHTS = Operand("... tokens", (torch.float32,), optional=True, draw=positive, unless="norm")
TABLES = {"amplitude": Operand("rows dim", AMPLITUDES), "phase": Operand("rows dim", AMPLITUDES, like="amplitude")}
MIXTURE = {"kets": Operand("... tokens dim", KETS), "weights": WEIGHTS, "mask": mask("... tokens")}
MIXTURE_OPTIONS = {"weighting": ("trace", "norm", "length", "given")}
MATRICES = Operand("... dim dim", COMPLEX)
VECTORS = Operand("operators dim", COMPLEX)
VECTORS_FOR_KETS = Operand("operators dim", KETS, narrowed={torch.complex64: COMPLEX})  # real only if the kets are

NORMS = Buffer("... tokens", torch.float32)
PROBABILITIES = {"result": Buffer("... operators", torch.float32)}


def like_first(dtype: torch.dtype) -> torch.dtype:
    return dtype


def double_of(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def padded(size: int) -> int:
    return (size + 15) // 16 * 16  # a product computes whole vectors and tiles
