"""1 / x, and `at_zero` where x vanishes: below the smallest normal number, or at most its floor.

The second result is x with the entries that vanish set to zero. Its gradient passes through them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.tensor.add import ADD
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, name_of, register
from qlayers.runtime.stages import emit


def reciprocal(values: Tensor, floors: Tensor | None, at_zero: float) -> tuple[Tensor, Tensor]:
    plain = values.detach()
    zero = plain.abs() < torch.finfo(values.dtype).tiny
    zero = zero if floors is None else zero | (plain.abs() <= floors)
    # Torch's own gradient squares the reciprocal, which overflows for values below 1e-19.
    inverse = 1 / torch.where(zero, torch.inf, plain)
    return torch.where(zero, at_zero, inverse / (values * inverse + zero)), values - torch.where(zero, plain, 0)


def _adjoint(call: Call) -> list[Any]:
    """It holds for an `at_zero` of zero. Any other serves only to scale by factors that carry no gradient."""
    options = "a,a->a", (call.entries,), 1.0, name_of(call.values.dtype)
    once = emit(EINSUM, call.result_gradient, call.result, *options)
    return [emit(ADD, emit(EINSUM, once, call.result, *options[:2], -1.0, options[3]), call.remaining_gradient), None]


def _small(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.full(tuple(shape), 0.3, dtype=dtype)


RECIPROCAL = register(
    Operation(
        "reciprocal",
        reciprocal,
        operands={
            "values": Operand("entries", (torch.float32,)),
            "floors": Operand("entries", (torch.float32,), optional=True, draw=_small),
        },
        options={"at_zero": (0.0,)},
        results={
            "result": Buffer("entries", torch.float32, for_backward=True),
            "remaining": Buffer("entries", torch.float32),
        },
        adjoint=_adjoint,
        follows_precision=False,
    )
)
