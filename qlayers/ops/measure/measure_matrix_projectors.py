"""Measure the Hermitian part of matrices by dot products with the projectors v_g v_g†."""

import math

from torch import Tensor

from qlayers.ops.formulas import confined, unit
from qlayers.ops.measure.measure_matrix_matvec import MEASURE_MATRIX_MATVEC, applied
from qlayers.ops.operands import padded
from qlayers.runtime.library import register
from qlayers.runtime.record import Algebras, Operation, Work
from qlayers.runtime.tensors import known, trace_of


def dense(matrices: Tensor, vectors: Tensor) -> Tensor:
    if known(matrices.shape[-1] > math.prod(matrices.shape[:-2])):  # stored projectors would be larger than the images
        return applied(matrices, vectors)
    vectors = unit(vectors)
    projectors = vectors.conj().unsqueeze(-1) * vectors.unsqueeze(-2)
    return confined((matrices.flatten(-2) @ projectors.flatten(-2).mT).real, trace_of(matrices).unsqueeze(-1))


def work(batch: int, dim: int, operators: int) -> Work:
    """Packed matrices times packed projectors, which must be made however small the batch is."""
    projectors = dim * dim * padded(operators)
    return Work(batch * projectors, batch * (dim * dim + operators), projectors, batch)


MEASURE_MATRIX_PROJECTORS = register(
    Operation(
        "measure_matrix_projectors",
        dense,
        operands=MEASURE_MATRIX_MATVEC.operands,
        results=MEASURE_MATRIX_MATVEC.results,
        work=work,
    )
)
MEASURE_MATRIX = register(Algebras("measure_matrix", (MEASURE_MATRIX_PROJECTORS, MEASURE_MATRIX_MATVEC)))
