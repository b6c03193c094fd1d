"""The logarithm of probabilities. At zero it is −∞, with a gradient of zero."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.ops.tensor.reciprocal import RECIPROCAL
from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import Slot, emit


def log(values: Tensor) -> Tensor:
    zero = values == 0
    return torch.where(zero, -torch.inf, torch.where(zero, 1, values).log())


def _adjoint(call: Call) -> list[Slot]:
    slopes = emit(RECIPROCAL, call.values, None, 0.0)[0]
    return [emit(EINSUM, call.result_gradient, slopes, "a,a->a", slopes.shape, 1.0, name_of(slopes.dtype))]


LOG = register(
    Operation(
        "log",
        log,
        operands={"values": Operand("entries", (torch.float32,), draw=operands.positive)},
        results={"result": Buffer("entries", torch.float32)},
        adjoint=_adjoint,
        follows_precision=False,
    )
)
