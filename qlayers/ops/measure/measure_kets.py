"""Measure a mixture ket by ket: p_g = Σ_l c_l |⟨v_g|ψ_l⟩|²."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.polar import polar
from qlayers.ops.formulas import confined_if_true, unit, weighted_rows
from qlayers.ops.operands import padded
from qlayers.runtime.record import Buffer, Operation, Work, register
from qlayers.runtime.tensors import squared_modulus


def factored(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    kets, weights = weighted_rows(kets, weights, mask, weighting)
    kets = kets if kets.is_complex() or not vectors.is_complex() else polar(kets, None, None)
    return confined_if_true((weights.unsqueeze(-1) * squared_modulus(kets @ unit(vectors).mH)).sum(-2), weighting)


def work(batch: int, tokens: int, dim: int, operators: int, real: bool = False, real_kets: bool = False) -> Work:
    """Three products, and the amplitudes between them. A complex product takes three real ones, and a mixed one two."""
    kets, floats, share = batch * tokens, 0.5 if real else 1, 1 / 3 if real else 2 / 3 if real_kets else 1
    products = dim * padded(operators) + 2 * operators * padded(dim)
    return Work(share * kets * products, kets * (operators + dim) * floats, operators * dim * floats, kets)


MEASURE_KETS = register(
    Operation(
        "measure_kets",
        factored,
        operands={**operands.MIXTURE, "vectors": operands.VECTORS_FOR_KETS},
        options=operands.MIXTURE_OPTIONS,
        results=operands.PROBABILITIES,
        kept={
            "norms": operands.NORMS,
            "coefficients": operands.NORMS._replace(for_backward=True),
            "amplitudes": Buffer("... tokens operators", torch.complex64, for_backward=True),  # real ones fill half
        },
        work=work,
    )
)
