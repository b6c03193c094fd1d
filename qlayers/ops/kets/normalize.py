"""Kets at length one, and their norms. Both are zero for a ket that is zero or masked."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import direction_and_norm, under_mask
from qlayers.runtime.record import Buffer, Operand, Operation, register


def normalize(kets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return direction_and_norm(under_mask(kets, mask))


NORMALIZE = register(
    Operation(
        "normalize",
        normalize,
        operands={"kets": Operand("... dim", operands.KETS), "mask": operands.mask("...")},
        results={
            "result": Buffer("... dim", operands.like_first),
            "norms": Buffer("...", torch.float32, for_backward=True),
        },
        follows_precision=False,
    )
)
