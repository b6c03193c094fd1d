"""Kets from the rows of a table of amplitudes and one of phases. Rows of amplitudes are lifted to `shortest`."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.lift import lift
from qlayers.ops.embedding.polar import polar
from qlayers.runtime.record import Buffer, Operation, register
from qlayers.runtime.tensors import certain


def rows_of(tables: tuple[Tensor, ...], ids: Tensor, mask: Tensor | None) -> list[Tensor]:
    ids = ids if mask is None else ids * mask
    # The gradient of a row that repeats must not be summed in half precision.
    tables = tuple([x.float() if x.requires_grad and x.dtype.itemsize < 4 else x for x in tables])
    # On a GPU, the backward pass of torch.embedding reads out of bounds where there is nothing to read.
    empty = certain(tables[0].shape[1] == 0) or certain(ids.numel() == 0)
    return [table[ids] if empty else torch.embedding(table, ids) for table in tables]


def embedding(amplitude: Tensor, phase: Tensor, ids: Tensor, mask: Tensor | None, shortest: float) -> Tensor:
    amplitude, phase = rows_of((amplitude, phase), ids, mask)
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
