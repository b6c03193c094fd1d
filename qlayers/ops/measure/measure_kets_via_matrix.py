"""Measure a mixture by forming its matrix, packed as the one real matrix Re ρ + Im ρ."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined_if_true
from qlayers.ops.kets import mixture_matrix
from qlayers.ops.measure import measure_matrix_projectors
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.runtime.record import Buffer, Operation, Work, register


def packed(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    result = measure_matrix_projectors.dense(
        mixture_matrix.mixture_matrix(kets, weights, mask, weighting, "complex"), vectors
    )
    return confined_if_true(result, weighting)


def work(batch: int, tokens: int, dim: int, operators: int) -> Work:
    """Form each matrix, then measure it as a dense one."""
    forming, measuring = mixture_matrix.work(batch, tokens, dim), measure_matrix_projectors.work(batch, dim, operators)
    multiply_adds, entries = forming.multiply_adds + measuring.multiply_adds, forming.entries + batch * operators
    return Work(multiply_adds, entries, measuring.shared_entries, forming.rows)


MEASURE_KETS_VIA_MATRIX = register(
    Operation(
        "measure_kets_via_matrix",
        packed,
        operands=MEASURE_KETS.operands,
        options=MEASURE_KETS.options,
        results=MEASURE_KETS.results,
        kept={"norms": operands.NORMS, "matrices": Buffer("... dim dim", torch.float32)},
        work=work,
    )
)
