"""The diagonal of ρσ for two mixtures, from the inner products of their kets."""

import torch
from torch import Tensor

from qlayers.ops.embedding.polar import polar
from qlayers.ops.formulas import weighted_rows
from qlayers.ops.overlap.mixture_overlap import OPTIONS, kept_of_both, two_mixtures, work
from qlayers.runtime.record import Buffer, Operation, register
from qlayers.runtime.tensors import contract


def diagonal(
    first: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    second: Tensor,
    other_weights: Tensor | None,
    other_mask: Tensor | None,
    weighting: str,
) -> Tensor:
    x, ours = weighted_rows(first, weights, mask, weighting)
    y, theirs = weighted_rows(second, other_weights, other_mask, weighting)
    products = contract("...rd,...sd->...rs", x.conj(), y) * (ours.unsqueeze(-1) * theirs.unsqueeze(-2))
    found = (x * contract("...rs,...sd->...rd", products, y.conj())).sum(-2)
    return found if found.is_complex() else polar(found, None, None)


MIXTURE_PRODUCT_DIAGONAL = register(
    Operation(
        "mixture_product_diagonal",
        diagonal,
        operands=two_mixtures("other_tokens"),
        options=OPTIONS,
        results={"result": Buffer("... dim", torch.complex64)},
        kept=kept_of_both("other_tokens"),
        work=work,
        follows_precision=False,
    )
)
