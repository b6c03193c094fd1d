"""Plain torch that several formulas share."""

from typing import Literal

import torch
from torch import Tensor

from qlayers.runtime.precision import rounding_of
from qlayers.runtime.tensors import squared_modulus

# How the weight w of a ket x becomes the coefficient of unit(x): as it is, scaled so that they sum to one, replaced by
# the softmax of the norms, or times ‖x‖², which makes the term w x x†.
Weighting = Literal["given", "trace", "norm", "length"]


def direction_and_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split kets [..., D] into unit(x) and the norm [...]. Both have a zero gradient at a zero ket."""
    if x.shape[-1] == 0:
        return x, squared_modulus(x).sum(-1)
    x = x.resolve_conj()
    parts = x.detach()
    peak = (torch.maximum(parts.real.abs(), parts.imag.abs()) if x.is_complex() else parts.abs()).amax(-1, True)
    zero = peak < torch.finfo(peak.dtype).tiny
    scaled = x * torch.where(zero, 0, peak.reciprocal())  # squares of the raw entries may overflow or vanish
    length = torch.where(zero, 1, squared_modulus(scaled).sum(-1, True)).sqrt()
    return scaled * length.reciprocal(), torch.where(zero, 0, length * peak).squeeze(-1)


def unit(x: Tensor) -> Tensor:
    return direction_and_norm(x)[0]


def under_mask(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the tokens [..., L, D] that the mask leaves out. A product would let NaN through."""
    return tokens if mask is None else torch.where(mask.unsqueeze(-1), tokens, 0)


def maximum(values: Tensor, mask: Tensor) -> Tensor:
    """Of values [..., L, F] over the tokens that count, and zero if none does. Tokens that tie share the gradient."""
    if values.shape[-2] == 0:
        return values.sum(-2)
    return torch.where(mask.any(-1, True), torch.where(mask.unsqueeze(-1), values, -torch.inf).amax(-2), 0)


def coefficients(norms: Tensor, weights: Tensor | None, weighting: str) -> Tensor:
    """The coefficient of each unit ket, [..., L]. Tokens of norm zero, which masked ones must have, get none."""
    padding = norms == 0
    if weighting == "norm":
        weights = norms.masked_fill(padding, torch.finfo(norms.dtype).min).softmax(-1)
    weights = torch.where(padding, 0, torch.ones_like(norms) if weights is None else weights)
    return at_sum_one(weights) if weighting == "trace" else weights


def at_sum_one(weights: Tensor) -> Tensor:
    total = weights.sum(-1, True)
    return weights / torch.where(total == 0, torch.inf, total)


def weighted_rows(kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str) -> tuple[Tensor, Tensor]:
    """Rows [..., L, D] and their coefficients [..., L]. The rows are unit kets, unless their lengths count."""
    kets = under_mask(kets, mask)
    if weighting == "length":  # a polynomial, so that every derivative is right at a zero row too
        ones = torch.ones(kets.shape[:-1], dtype=kets.real.dtype, device=kets.device)
        return kets, coefficients(ones if mask is None else ones * mask, weights, "given")
    directions, norms = direction_and_norm(kets)
    return directions, coefficients(norms, weights, weighting)


def confined(values: Tensor, trace: Tensor | None = None) -> Tensor:
    """Move what rounding has left just outside [0, 1] onto that range, and pass the gradient through.

    `trace` is the size of the state that was read; None stands for a state that is known to be a true one.
    """
    plain = values.detach()
    excess = plain.clamp(0, 1) - plain
    if trace is not None:
        rounding = rounding_of(values)
        excess = torch.where((excess <= rounding * trace.detach().clamp_min(0)) & (excess >= -4 * rounding), excess, 0)
    return values + excess
