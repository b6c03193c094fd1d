"""Keep the rows that a mask lets through. The others become zero, even if they held NaN, or −1 if they are picks."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.stages import emit


def select(values: Tensor, mask: Tensor) -> Tensor:
    if values.dtype == torch.bool:
        return values & mask.unsqueeze(-1)
    return torch.where(mask.unsqueeze(-1), values, -1 if values.dtype == torch.int64 else 0)


SELECT: Operation = register(
    Operation(
        "select",
        select,
        operands={
            "values": Operand("... features", (*operands.KETS, torch.bool, torch.int64)),
            "mask": operands.mask("...", optional=False),
        },
        results={"result": Buffer("... features", operands.like_first)},
        adjoint=lambda call: [emit(SELECT, call.result_gradient, call.mask), None],
        in_place=True,
        follows_precision=False,
        tiled_by=(),
    )
)
