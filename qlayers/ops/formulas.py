"""Plain torch that several formulas share."""

import torch
from torch import Tensor

from qlayers.runtime.tensors import as_reals, certain, is_readable, may_hold, squared_modulus, squared_norm, times


def well_scaled(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rescale kets `[..., D]` so that no square of theirs overflows or vanishes.

    Returns the new rows, their squared lengths, and the norms of x. A zero ket gets an infinite squared length, so
    that dividing by it gives zero with a zero gradient.
    """
    if x.shape[-1] == 0:
        return x, torch.ones_like(squared_norm(x)), squared_norm(x)
    x, scale = x.resolve_conj(), None
    squares = squared_norm(x) if is_readable(x) else None
    if squares is not None and not may_hold(unusual := squares != squares.clamp(1e-6, 1e6)):
        return x, squares, squares.sqrt()
    if squares is None or x.detach()[unusual].any():  # rows of zeros, which are common, need no scaling
        peak = as_reals(x.detach()).abs().amax(-1)
        scale = torch.where(peak < torch.finfo(peak.dtype).tiny, torch.inf, peak)
        x = times(x, scale.reciprocal().unsqueeze(-1))
        squares = squared_norm(x)
    zero = squares == 0
    norms = torch.where(zero, 1, squares).sqrt()
    norms = torch.where(zero, 0, norms if scale is None else norms * torch.where(zero, 0, scale))
    return x, torch.where(zero, torch.inf, squares), norms


def direction_and_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split kets `[..., D]` into unit(x) and the norm `[...]`. Both have a zero gradient at a zero ket."""
    rows, squares, norms = well_scaled(x)
    return times(rows, squares.rsqrt().unsqueeze(-1)), norms


def unit(x: Tensor) -> Tensor:
    return direction_and_norm(x)[0]


def squared_overlaps(kets: Tensor, vectors: Tensor) -> Tensor:
    """|⟨v|x⟩|², `[..., G]`, of kets `[..., D]` and vectors `[G, D]`."""
    if not vectors.is_complex() or (kets.is_complex() and not certain(kets.numel() >= kets.shape[-1] ** 2)):
        return squared_modulus(kets @ vectors.mH)
    # For many kets a real product pays for its larger matrix, since its results are quicker to square.
    rows = (as_reals(vectors), as_reals(vectors * 1j)) if kets.is_complex() else (vectors.real, vectors.imag)
    real, imaginary = (as_reals(kets) @ torch.cat(rows).mT).unflatten(-1, (2, vectors.shape[0])).unbind(-2)
    return real * real + imaginary * imaginary


def under_mask(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the tokens [..., L, D] that the mask leaves out. A product would let NaN through."""
    return tokens if mask is None else torch.where(mask.unsqueeze(-1), tokens, 0)


def any_counts(mask: Tensor) -> Tensor:
    """`[..., 1]`. On a CPU the maximum of bytes is many times quicker than `any`."""
    quick = is_readable(mask) and mask.shape[-1] > 0
    return mask.view(torch.uint8).amax(-1, True).view(torch.bool) if quick else mask.any(-1, True)


def maximum(values: Tensor, mask: Tensor) -> Tensor:
    """Of values [..., L, F] over the tokens that count, and zero if none does. Tokens that tie share the gradient."""
    if values.shape[-2] == 0:
        return values.sum(-2)
    found, empty = torch.where(mask.unsqueeze(-1), values, -torch.inf).amax(-2), ~any_counts(mask)
    return torch.where(empty, 0, found) if may_hold(empty) else found


def coefficients(norms: Tensor, weights: Tensor | None, weighting: str) -> Tensor:
    """The coefficient of each unit ket, `[..., L]`. Tokens of norm zero, which masked ones must have, get none.

    The weighting says what becomes of the weight w of a ket x. "given" takes it as it is, "trace" scales the weights
    to a sum of one, "norm" replaces them by the softmax of the norms, and "length" takes w ‖x‖², for the term w x x†.
    """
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
    """Rows x `[..., L, D]` and numbers c `[..., L]` for which the mixture is Σ c x x†."""
    kets = under_mask(kets, mask)
    if weighting == "length":  # a polynomial, so that every derivative is right at a zero row too
        ones = torch.ones(kets.shape[:-1], dtype=kets.real.dtype, device=kets.device)
        return kets, coefficients(ones if mask is None else ones * mask, weights, "given")
    rows, squares, norms = well_scaled(kets)
    return rows, coefficients(norms, weights, weighting) / squares


def confined(values: Tensor) -> Tensor:
    """Move probabilities of true states that rounding has left outside [0, 1] onto it. The gradient passes through."""
    plain = values.detach()
    return values + (plain.clamp(0, 1) - plain)


def confined_if_true(values: Tensor, weighting: str) -> Tensor:
    return confined(values) if weighting in ("trace", "norm") else values
