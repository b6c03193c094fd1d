"""The matrix ρ = Σ_l c_l ψ_l ψ_l† of a mixture."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.polar import polar
from qlayers.ops.formulas import weighted_rows
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation
from qlayers.runtime.tensors import contract


def density(kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str) -> Tensor:
    kets, weights = weighted_rows(kets, weights, mask, weighting)
    matrices = contract("...li,...lj->...ij", weights.unsqueeze(-1) * kets, kets.conj())
    return matrices if kets.is_complex() else polar(matrices, None, None)


DENSITY = register(
    Operation(
        "density",
        density,
        operands=operands.MIXTURE,
        options=operands.MIXTURE_OPTIONS,
        results={"result": Buffer("... dim dim", torch.complex64)},
        kept={"norms": operands.NORMS},
    )
)
