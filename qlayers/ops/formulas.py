"""Plain torch that several formulas share."""

from typing import Literal

import torch
from torch import Tensor

from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import may_hold, runs_eagerly, squared_modulus, squared_norm, times

# How the weight w of a ket x becomes the coefficient of unit(x): as it is, scaled so that they sum to one, replaced by
# the softmax of the norms, or times ‖x‖², which makes the term w x x†.
Weighting = Literal["given", "trace", "norm", "length"]


def direction_and_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split kets [..., D] into unit(x) and the norm [...]. Both have a zero gradient at a zero ket."""
    if x.shape[-1] == 0:
        return x, squared_modulus(x).sum(-1)
    x = x.resolve_conj()
    if (
        x.dtype in DOUBLE and x.is_cpu and runs_eagerly(x)
    ):  # the kernels have no double precision, so this is worth a look
        squares = squared_norm(x)
        if ((squares > 1e-200) & (squares < 1e200)).all():
            return times(x, squares.rsqrt().unsqueeze(-1)), squares.sqrt()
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


def any_counts(mask: Tensor) -> Tensor:
    """`[..., 1]`. On a CPU the maximum of bytes is many times quicker than `any`."""
    quick = mask.is_cpu and runs_eagerly(mask) and mask.shape[-1] > 0
    return mask.view(torch.uint8).amax(-1, True).view(torch.bool) if quick else mask.any(-1, True)


def maximum(values: Tensor, mask: Tensor) -> Tensor:
    """Of values [..., L, F] over the tokens that count, and zero if none does. Tokens that tie share the gradient."""
    if values.shape[-2] == 0:
        return values.sum(-2)
    found, empty = torch.where(mask.unsqueeze(-1), values, -torch.inf).amax(-2), ~any_counts(mask)
    return torch.where(empty, 0, found) if may_hold(empty) else found


def coefficients(norms: Tensor, weights: Tensor | None, weighting: str) -> Tensor:
    """The coefficient of each unit ket, [..., L]. Tokens of norm zero, which masked ones must have, get none."""
    padding = norms == 0
    if weighting == "norm":
        weights = norms.masked_fill(padding, torch.finfo(norms.dtype).min).softmax(-1)
    weights = torch.where(padding, 0, torch.ones_like(norms) if weights is None else weights)
    if weighting == "length":
        return weights * norms * norms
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


def confined(values: Tensor) -> Tensor:
    """Move probabilities of true states that rounding has left outside [0, 1] onto it. The gradient passes through."""
    plain = values.detach()
    return values + (plain.clamp(0, 1) - plain)


def confined_if_true(values: Tensor, weighting: str) -> Tensor:
    return confined(values) if weighting in ("trace", "norm") else values
