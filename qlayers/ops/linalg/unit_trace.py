"""Matrices over their traces, and zero where those vanish."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation, Sizes, normal
from qlayers.runtime.tensors import divide, times, trace_of


def inverse_of(traces: Tensor) -> Tensor:
    """1 / trace, and zero at zero. The gradient of the plain quotient would overflow for a trace below 1e-19."""
    inverse = divide(traces.new_ones(()), traces.detach().abs())
    return inverse / (traces * inverse + (inverse == 0))


def unit_trace(matrices: Tensor) -> Tensor:
    return times(matrices, inverse_of(trace_of(matrices))[..., None, None])


def _of_large_trace(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return normal(shape, dtype, sizes, generator) + 4 * torch.eye(shape[-1])


UNIT_TRACE = register(
    Operation(
        "unit_trace",
        unit_trace,
        operands={"matrices": operands.MATRICES._replace(draw=_of_large_trace)},
        results={"result": Buffer("... dim dim", torch.complex64)},
        follows_precision=False,
    )
)
