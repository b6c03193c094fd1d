"""Return the rows of a learned matrix, and scale the gradient of each short row by its length / `shortest`.

Weight decay shrinks a row that the loss does not need, and the gradient of a normalised row grows as 1 / length. After
scaling, it is no larger than that of a row of length `shortest`. It stays linear in the upstream gradient, as loss
scaling needs. A row of zeros keeps its whole gradient, so that it can still learn where lengths count.
"""

import torch
from torch import Tensor

from qlayers.runtime.record import Buffer, Operand, Operation, register

SHORTEST = 1e-3
# A row that is shorter still is lengthened to this, or its gradient could overflow before it is scaled. The kernels
# have the same constant.
LENGTH_FLOOR = 1e-20


def damp_short_rows(rows: Tensor, shortest: float) -> Tensor:
    """A `shortest` of zero changes neither values nor gradients."""
    if shortest == 0 or rows.shape[-1] == 0:
        return rows
    plain = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    peak = plain.abs().amax(-1, True)
    scaled = plain / torch.where(peak == 0, 1, peak)  # a division, since a subnormal peak has no reciprocal
    scaled_length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)
    length = scaled_length * peak
    short = (peak > 0) & (length < shortest)
    values = torch.where(length < LENGTH_FLOOR, scaled * (LENGTH_FLOOR / scaled_length), plain)
    damping = torch.where(short, length.clamp_min(LENGTH_FLOOR) / shortest, 1)
    return torch.where(short, values + (rows - plain) * damping, rows)


DAMP_SHORT_ROWS = register(
    Operation(
        "damp_short_rows",
        damp_short_rows,
        operands={"rows": Operand("... dim", (torch.float32,))},
        options={"shortest": (3.0,)},
        results={"result": Buffer("... dim", torch.float32)},
        follows_precision=False,
    )
)
