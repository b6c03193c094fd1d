"""`embedding` with phases that advance with a token's position, at a frequency from a third table."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.embedding import rows_of
from qlayers.ops.embedding.lift import lift
from qlayers.ops.embedding.polar import polar
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, register


def waves(
    amplitude: Tensor,
    phase: Tensor,
    frequency: Tensor,
    ids: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    shortest: float,
) -> Tensor:
    amplitude, phase, frequency = rows_of((amplitude, phase, frequency), ids, mask)
    # In single precision the product would err by 1e-4 at a position in the thousands.
    wide = torch.float32 if ids.device.type == "mps" else torch.float64
    positions = positions if mask is None else torch.where(mask, positions, 0)
    advance = frequency.to(wide) * positions.to(wide).unsqueeze(-1)
    advance = advance - math.tau * (advance.detach() / math.tau).round()
    angle = (advance + phase).to(torch.promote_types(amplitude.dtype, torch.float32))
    return polar(lift(amplitude, shortest), angle, mask)


def _positions(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(-5000, 5000, tuple(shape), generator=generator)


WAVES = register(
    Operation(
        "waves",
        waves,
        operands={
            **operands.TABLES,
            "frequency": operands.TABLES["phase"],
            "ids": operands.ids("..."),
            "positions": Operand("...", (torch.int64,), draw=_positions),
            "mask": operands.mask("..."),
        },
        options={"shortest": (3.0,)},
        results={"result": Buffer("... dim", torch.complex64)},
        follows_precision=False,
    )
)
