"""Measure a mixture by forming its matrix, packed as the one real matrix Re ρ + Im ρ."""

import torch
from torch import Tensor

from qlayers.ops import dense, gram, operands
from qlayers.ops.density import density
from qlayers.ops.factored import FACTORED
from qlayers.ops.formulas import confined
from qlayers.runtime.library import register
from qlayers.runtime.record import Algebras, Buffer, Operation, Work


def packed(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    result = dense.dense(density(kets, weights, mask, weighting), vectors)
    return result if weighting == "length" else confined(result)


def work(batch: int, tokens: int, dim: int, operators: int) -> Work:
    """Form each matrix, then measure it as a dense one."""
    forming, measuring = gram.work(batch, tokens, dim), dense.work(batch, dim, operators)
    multiply_adds, entries = forming.multiply_adds + measuring.multiply_adds, forming.entries + batch * operators
    return Work(multiply_adds, entries, measuring.shared_entries, forming.rows)


PACKED = register(
    Operation(
        "packed",
        packed,
        operands=FACTORED.operands,
        options=FACTORED.options,
        results=FACTORED.results,
        kept={"norms": operands.NORMS, "matrices": Buffer("... dim dim", torch.float32)},
        work=work,
    )
)
MEASURE_MIXTURE = register(Algebras("measure_mixture", (FACTORED, PACKED)))
