"""Measure a mixture ket by ket: p_g = Σ_l c_l |⟨v_g|ψ_l⟩|²."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined_if_true, squared_overlaps, unit, weighted_rows
from qlayers.ops.operands import padded
from qlayers.runtime.record import Buffer, Operation, Work, register
from qlayers.runtime.tensors import is_readable


def factored(kets: Tensor, weights: Tensor | None, mask: Tensor | None, vectors: Tensor, weighting: str) -> Tensor:
    kets, weights = weighted_rows(kets, weights, mask, weighting)
    if mask is not None and is_readable(kets) and is_readable(mask) and not mask.all():  # skip the padding
        counted = mask.expand(weights.shape).flatten().nonzero().squeeze(1)
        rows, shares = [x.index_select(0, counted) for x in (kets.flatten(0, -2), weights.reshape(-1, 1))]
        terms = shares * squared_overlaps(rows, unit(vectors))
        sums = terms.new_zeros(kets.shape[:-2].numel(), len(vectors)).index_add(0, counted // kets.shape[-2], terms)
        return confined_if_true(sums.view(*kets.shape[:-2], len(vectors)), weighting)
    return confined_if_true((weights.unsqueeze(-1) * squared_overlaps(kets, unit(vectors))).sum(-2), weighting)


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
