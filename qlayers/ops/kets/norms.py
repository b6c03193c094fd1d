"""The length of each ket: zero for padding and under a false mask."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import under_mask, well_scaled
from qlayers.runtime.record import Buffer, Operand, Operation, register


def norms(kets: Tensor, mask: Tensor | None) -> Tensor:
    return well_scaled(under_mask(kets, mask))[2]


NORMS = register(
    Operation(
        "norms",
        norms,
        operands={"kets": Operand("... dim", operands.KETS), "mask": operands.mask("...")},
        results={"result": Buffer("...", torch.float32, for_backward=True)},
        follows_precision=False,
    )
)
