"""The matrix ρ = Σ_l c_l ψ_l ψ_l† of a mixture."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import weighted_rows
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation


def density(kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str) -> Tensor:
    kets, weights = weighted_rows(kets, weights, mask, weighting)
    return (weights.unsqueeze(-1) * kets).mT @ kets.conj()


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
