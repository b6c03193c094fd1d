"""Measure the Hermitian part of a few matrices by applying each to the vectors."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import unit
from qlayers.ops.operands import padded
from qlayers.runtime.record import Buffer, Operation, Work, register


def applied(matrices: Tensor, vectors: Tensor) -> Tensor:
    columns = unit(vectors).mT
    return ((matrices @ columns) * columns.conj()).real.sum(-2)


def work(batch: int, dim: int, operators: int) -> Work:
    return Work(
        batch * operators * dim * padded(dim), batch * dim * (dim + operators), operators * dim, batch * operators
    )


MEASURE_MATRIX_MATVEC = register(
    Operation(
        "measure_matrix_matvec",
        applied,
        operands={"matrices": operands.MATRICES, "vectors": operands.VECTORS},
        results=operands.PROBABILITIES,
        kept={"images": Buffer("... operators dim", torch.complex64)},
        work=work,
    )
)
