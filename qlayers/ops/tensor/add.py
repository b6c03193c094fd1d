"""The sum of two flat tensors."""

import torch

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, register

ADD = register(
    Operation(
        "add",
        torch.add,
        operands={
            "first": Operand("entries", operands.KETS),
            "second": Operand("entries", operands.KETS, like="first"),
        },
        results={"result": Buffer("entries", operands.like_first)},
        adjoint=lambda call: [call.result_gradient, call.result_gradient],
        in_place=True,
        follows_precision=False,
    )
)
