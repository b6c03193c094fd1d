"""Measure a mixture by forming its matrix, packed as the one real matrix Re ρ + Im ρ."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined, weighted_rows
from qlayers.ops.kets import gram
from qlayers.ops.kets.density import density
from qlayers.ops.measure import measure_matrix_projectors
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.runtime.library import register
from qlayers.runtime.record import Algebras, Buffer, Operation, Work
from qlayers.runtime.tensors import contract


def packed(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    if vectors.is_complex():
        matrices = density(kets, weights, mask, weighting)
    else:
        kets, weights = weighted_rows(kets, weights, mask, weighting)
        matrices = contract("...li,...lj->...ij", weights.unsqueeze(-1) * kets, kets)
    result = measure_matrix_projectors.dense(matrices, vectors)
    return confined(result) if weighting in ("trace", "norm") else result


def work(batch: int, tokens: int, dim: int, operators: int, real: bool = False) -> Work:
    """Form each matrix, then measure it as a dense one. Of a real matrix only one triangle is measured."""
    forming, measuring = gram.work(batch, tokens, dim, real), measure_matrix_projectors.work(batch, dim, operators)
    share = 0.5 if real else 1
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
    )
)
MEASURE_MIXTURE = register(Algebras("measure_mixture", (MEASURE_KETS, MEASURE_KETS_VIA_MATRIX)))
