"""Measure a mixture by forming its matrix, packed as the one real matrix Re ρ + Im ρ."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined_if_true
from qlayers.ops.kets import mixture_matrix
from qlayers.ops.measure import measure_matrix_projectors
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.runtime.record import Buffer, Operation, Work, name_of, register


def packed(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    matrices = mixture_matrix.mixture_matrix(kets, weights, mask, weighting, name_of(vectors.dtype))
    return confined_if_true(measure_matrix_projectors.dense(matrices, vectors), weighting)


def work(batch: int, tokens: int, dim: int, operators: int, real: bool = False) -> Work:
    """Form each matrix, then measure it as a dense one. Of a real matrix only one triangle is measured."""
    forming = mixture_matrix.work(batch, tokens, dim, real)
    measuring, share = measure_matrix_projectors.work(batch, dim, operators), 0.5 if real else 1
    multiply_adds = forming.multiply_adds + share * measuring.multiply_adds
    return Work(multiply_adds, forming.entries + batch * operators, share * measuring.shared_entries, forming.rows)


MEASURE_KETS_VIA_MATRIX = register(
    Operation(
        "measure_kets_via_matrix",
        packed,
        operands=MEASURE_KETS.operands,
        options=MEASURE_KETS.options,
        results=MEASURE_KETS.results,
        kept={"norms": operands.NORMS, "matrices": Buffer("... dim dim", torch.float32)},
        work=work,
        cheaper_formula=MEASURE_KETS.formula,
    )
)
