"""Join the rows of two tensors, end to end."""

from typing import Any

import torch

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.tensor.shift import SHIFT
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.stages import emit


def _adjoint(call: Call) -> list[Any]:
    parts = (0, call.features), (call.features, call.columns)
    return [emit(SHIFT, call.result_gradient, start, length, False) for start, length in parts]


CONCAT = register(
    Operation(
        "concat",
        lambda first, second: torch.cat([first, second], -1),
        operands={
            "first": Operand("... features", operands.KETS),
            "second": Operand("... columns", operands.KETS, like="first"),
        },
        results={"result": Buffer("... features+columns", operands.like_first)},
        adjoint=_adjoint,
        follows_precision=False,
        tiled_by=(),
    )
)
