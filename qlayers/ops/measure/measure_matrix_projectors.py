"""Measure the Hermitian part of matrices by dot products with the projectors v_g v_g†."""

from torch import Tensor

from qlayers.ops.formulas import unit
from qlayers.ops.measure.measure_matrix_matvec import MEASURE_MATRIX_MATVEC
from qlayers.ops.operands import padded
from qlayers.runtime.record import Operation, Work, register


def dense(matrices: Tensor, vectors: Tensor) -> Tensor:
    vectors = unit(vectors)
    projectors = vectors.conj().unsqueeze(-1) * vectors.unsqueeze(-2)
    return (matrices.flatten(-2) @ projectors.flatten(-2).mT).real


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
        cheaper_formula=MEASURE_MATRIX_MATVEC.formula,
    )
)
