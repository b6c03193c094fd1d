"""Σ_j softmax_j(scale · score_ij + bias_j) value_j, a tile of scores at a time, so that none is stored.

The score is the "overlap" |⟨q|k⟩|² of unit kets, or the real "dot" product of the rows as they are, which for packed
matrices is tr ρσ. A bias of −∞ is a false mask. Under `causal`, query i sees the keys up to i.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import under_mask, unit
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, normal, register
from qlayers.runtime.tensors import contract, may_hold, squared_modulus


def counting(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return mask
    return bias != -torch.inf if mask is None else mask & (bias != -torch.inf)


def weights_of(scores: Tensor, scale: Tensor, bias: Tensor | None, mask: Tensor | None, causal: bool) -> Tensor:
    """The softmax of scores `[..., L, S]`, against which bias and mask broadcast. It is zero where no key counts."""
    logits, mask = scores * scale[..., None, None], counting(mask, bias)
    if bias is not None:
        logits = logits + bias
    if causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        mask = earlier if mask is None else mask & earlier
    if mask is None:
        return logits.softmax(-1)
    empty = ~mask.any(-1, True)
    weights = torch.where(mask, logits, torch.where(empty, logits.new_zeros(()), -torch.inf)).softmax(-1)
    return torch.where(empty, 0, weights) if may_hold(empty) else weights


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    score: str,
    causal: bool,
) -> Tensor:
    mask = counting(mask, bias)
    key, value = under_mask(key, mask), under_mask(value, mask)
    if score == "overlap":
        query, key = unit(query), unit(key)
    products = contract("...id,...jd->...ij", query, key.conj())
    scores = squared_modulus(products) if score == "overlap" else products.real
    bias, mask = [None if x is None else x.unsqueeze(-2) for x in (bias, mask)]
    return contract("...ij,...je->...ie", weights_of(scores, scale, bias, mask, causal), value)


def _short(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    # Dot products of long rows saturate the softmax, and leave gradients that are mostly rounding.
    return normal(shape, dtype, sizes, generator) / max(shape[-1], 1) ** 0.5


ATTENTION = register(
    Operation(
        "attention",
        attention,
        operands={
            "query": Operand("... positions dim", operands.KETS, draw=_short),
            "key": Operand("... tokens dim", operands.KETS, like="query"),
            "value": Operand("... tokens second_dim", (torch.float32,)),
            "scale": Operand("...", (torch.float32,), draw=operands.positive),
            "bias": Operand("... tokens", (torch.float32,), optional=True),
            "mask": operands.mask("... tokens"),
        },
        options={"score": ("overlap", "dot"), "causal": (False, True)},
        results={"result": Buffer("... positions second_dim", torch.float32, for_backward=True)},
        kept={
            "query_norms": Buffer("... positions", torch.float32),
            "key_norms": Buffer("... tokens", torch.float32),
            # The largest logit and the reciprocal of the sum. As one logarithm, a bias of -1e9 would swallow the sum.
            "peaks": Buffer("... positions", torch.float32),
            "shares": Buffer("... positions", torch.float32),
        },
    )
)
