"""Which of so many rows are picked at least once. A negative pick takes none."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operation, register


def picked_rows(picks: Tensor, rows: int) -> Tensor:
    marks = torch.zeros(rows + 1, dtype=torch.bool, device=picks.device)
    return marks.scatter(0, (picks + 1).clamp(0, rows), torch.ones_like(picks, dtype=torch.bool))[1:].clone()


PICKED_ROWS = register(
    Operation(
        "picked_rows",
        picked_rows,
        operands={"picks": operands.picks("tokens")},
        options={"rows": (30,)},
        results={"result": Buffer("rows", torch.bool)},
        follows_precision=False,
        invariant=lambda result: result.float(),
    )
)
