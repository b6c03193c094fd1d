"""The logarithm or the square root of numbers that are not negative. At zero the gradient of either is zero."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.ops.tensor.reciprocal import RECIPROCAL
from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import Slot, emit


def elementwise(values: Tensor, function: str) -> Tensor:
    zero = values == 0
    safe = torch.where(zero, 1, values)
    return torch.where(zero, -torch.inf, safe.log()) if function == "log" else torch.where(zero, 0, safe.sqrt())


def _adjoint(call: Call) -> list[Slot]:
    divisor, scale = (call.values, 1.0) if call.function == "log" else (call.result, 0.5)
    slopes = emit(RECIPROCAL, divisor, None, 0.0)[0]
    return [emit(EINSUM, call.result_gradient, slopes, "a,a->a", slopes.shape, scale, name_of(slopes.dtype))]


ELEMENTWISE = register(
    Operation(
        "elementwise",
        elementwise,
        operands={"values": Operand("entries", (torch.float32,), draw=operands.positive)},
        options={"function": ("log", "sqrt")},
        results={"result": Buffer("entries", torch.float32, for_backward=True)},
        adjoint=_adjoint,
        follows_precision=False,
    )
)
