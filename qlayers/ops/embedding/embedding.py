"""Kets from the rows of tables: amplitude[id] · exp(i (phase[id] + frequency[id] · position)).

The frequencies and positions are optional, and come together. A token that is masked, or whose id is `padding`, gives
the zero ket; a `padding` of −1 stands for none. The amplitudes pass through `damp_short_rows`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.damp_short_rows import damp_short_rows
from qlayers.ops.embedding.polar import polar
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, register
from qlayers.runtime.tensors import certain

NO_PADDING = -1


def without_padding(ids: Tensor, mask: Tensor | None, padding: int) -> Tensor | None:
    """The mask of the tokens that count."""
    if padding == NO_PADDING:
        return mask
    return ids != padding if mask is None else mask & (ids != padding)


def _rows_of(table: Tensor, ids: Tensor) -> Tensor:
    # The gradient of a row that repeats must not be summed in half precision.
    table = table.float() if table.requires_grad and table.dtype.itemsize < 4 else table
    # On a GPU, the backward pass of torch.embedding reads out of bounds where there is nothing to read.
    return table[ids] if certain(table.shape[1] == 0) or certain(ids.numel() == 0) else torch.embedding(table, ids)


@on_cpu_for_mps
def _advanced(phase: Tensor, frequency: Tensor, positions: Tensor) -> Tensor:
    # In single precision the product would err by 1e-4 at a position in the thousands.
    advance = frequency.double() * positions.double().unsqueeze(-1)
    advance = advance - math.tau * (advance.detach() / math.tau).round()
    return (advance + phase).to(torch.promote_types(phase.dtype, torch.float32))


def embedding(
    amplitude: Tensor,
    phase: Tensor,
    frequency: Tensor | None,
    ids: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    padding: int,
    shortest: float,
) -> Tensor:
    mask = without_padding(ids, mask, padding)
    ids = ids if mask is None else ids * mask
    angle = _rows_of(phase, ids)
    if frequency is not None and positions is not None:
        positions = positions if mask is None else torch.where(mask, positions, 0)
        angle = _advanced(angle, _rows_of(frequency, ids), positions)
    return polar(damp_short_rows(_rows_of(amplitude, ids), shortest), angle, mask)


def _positions(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(-5000, 5000, tuple(shape), generator=generator)


EMBEDDING = register(
    Operation(
        "embedding",
        embedding,
        operands={
            **operands.TABLES,
            "frequency": operands.TABLES["phase"]._replace(optional=True),
            "ids": operands.ids("..."),
            "positions": Operand("...", (torch.int64,), optional=True, draw=_positions),
            "mask": operands.mask("..."),
        },
        options={"padding": (NO_PADDING, 2), "shortest": (0.0, 3.0)},
        results={"result": Buffer("... dim", torch.complex64)},
        follows_precision=False,
    )
)
