"""Lengthen the short rows of a learned matrix, and pass the gradient straight through.

Weight decay shrinks a row that the loss does not need, and the gradient of a normalised row grows as 1 / length.
"""

import torch
from torch import Tensor

from qlayers.runtime.record import Buffer, Operand, Operation, register

SHORTEST = 1e-3


def lift(rows: Tensor, shortest: float) -> Tensor:
    """Each row that is not zero and is shorter than `shortest`, at that length."""
    if shortest == 0 or rows.shape[-1] == 0:
        return rows
    plain = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    peak = plain.abs().amax(-1, True)
    scaled = plain / torch.where(peak == 0, 1, peak)  # a division, since a subnormal peak has no reciprocal
    length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)
    short = (peak > 0) & (length * peak < shortest)
    return rows + torch.where(short, scaled * (shortest / length) - plain, 0)


LIFT = register(
    Operation(
        "lift",
        lift,
        operands={"rows": Operand("... dim", (torch.float32,))},
        options={"shortest": (3.0,)},
        results={"result": Buffer("... dim", torch.float32)},
        backward=lambda call: [call.result_gradient],
        follows_precision=False,
    )
)
