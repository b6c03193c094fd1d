"""The matrix ρ = Σ_l c_l ψ_l ψ_l† of a mixture. With a real `dtype` it is packed, as Re ρ + Im ρ."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import weighted_rows
from qlayers.ops.operands import padded
from qlayers.runtime.record import Buffer, Operation, Work, register
from qlayers.runtime.tensors import contract, parts, times


def mixture_matrix(kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str, dtype: str) -> Tensor:
    kets, weights = weighted_rows(kets, weights, mask, weighting)
    matrices = contract("...li,...lj->...ij", times(kets, weights.unsqueeze(-1)), kets.conj())
    if dtype.startswith("complex"):
        return matrices if kets.is_complex() else torch.complex(matrices, torch.zeros_like(matrices))
    return torch.add(*parts(matrices).unbind(-1)) if kets.is_complex() else matrices


def work(batch: int, tokens: int, dim: int, real: bool = False) -> Work:
    kets, share = batch * tokens, 0.5 if real else 1
    return Work(share**1.5 * 4 * kets * dim * padded(dim) / 3, batch * dim * dim + 1.5 * share * kets * dim, 0, kets)


MIXTURE_MATRIX = register(
    Operation(
        "mixture_matrix",
        mixture_matrix,
        operands=operands.MIXTURE,
        options={**operands.MIXTURE_OPTIONS, "dtype": ("complex64", "float32")},
        results={"result": Buffer("... dim dim", "dtype")},
        kept={"norms": operands.NORMS},
        work=work,
    )
)
