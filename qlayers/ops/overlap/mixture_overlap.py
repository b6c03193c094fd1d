"""tr(ρσ) of a mixture with each of several others, from the inner products of their kets."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import weighted_rows
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation
from qlayers.runtime.tensors import contract, squared_modulus

OPTIONS = {"weighting": ("trace", "length", "given")}


def two_mixtures(others: str) -> dict[str, Operand]:
    """Both are real or both are complex. `others` are the axes of the second one's tokens."""
    return {
        "first": operands.MIXTURE["kets"],
        "weights": operands.WEIGHTS,
        "mask": operands.mask("... tokens"),
        "second": Operand(f"... {others} dim", operands.KETS, like="first"),
        "other_weights": operands.WEIGHTS._replace(axes=f"... {others}"),
        "other_mask": operands.mask(f"... {others}"),
    }


def kept_of_both(others: str) -> dict[str, Buffer]:
    ours, theirs = operands.NORMS, Buffer(f"... {others}", torch.float32)
    products = Buffer(f"... 2 tokens {others}", torch.float32)
    return {"norms": ours, "other_norms": theirs, "shares": ours, "other_shares": theirs, "products": products}


def overlaps(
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
    transitions = squared_modulus(contract("...psd,...rd->...psr", y, x.conj()))
    return ((transitions * ours[..., None, None, :]).sum(-1) * theirs).sum(-1)


MIXTURE_OVERLAP = register(
    Operation(
        "mixture_overlap",
        overlaps,
        operands=two_mixtures("positions other_tokens"),
        options=OPTIONS,
        results={"result": Buffer("... positions", torch.float32)},
        kept=kept_of_both("positions other_tokens"),
        follows_precision=False,
    )
)
