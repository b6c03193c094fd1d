"""The length of each ket: zero for padding and under a false mask."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import direction_and_norm, under_mask
from qlayers.runtime.record import Buffer, Operand, Operation, register


def norms(kets: Tensor, mask: Tensor | None) -> Tensor:
    return direction_and_norm(under_mask(kets, mask))[1]


NORMS = register(
    Operation(
        "norms",
        norms,
        operands={"kets": Operand("... dim", operands.KETS), "mask": operands.mask("...")},
        results={"result": Buffer("...", torch.float32, for_backward=True)},
        follows_precision=False,
    )
)
