"""Kets from the rows of a table of amplitudes and one of phases. Rows of amplitudes are lifted to `shortest`."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.lift import lift
from qlayers.ops.polar import polar
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation


def embedding(amplitude: Tensor, phase: Tensor, ids: Tensor, mask: Tensor | None, shortest: float) -> Tensor:
    amplitude, phase = [torch.embedding(table, ids if mask is None else ids * mask) for table in (amplitude, phase)]
    return polar(lift(amplitude, shortest), phase, mask)


EMBEDDING = register(
    Operation(
        "embedding",
        embedding,
        operands={**operands.TABLES, "ids": operands.ids("..."), "mask": operands.mask("...")},
        options={"shortest": (0.0, 3.0)},
        results={"result": Buffer("... dim", torch.complex64)},
        follows_precision=False,
    )
)
