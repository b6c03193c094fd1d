"""Each operation in plain torch, in the cheapest algebra: any device, float64, derivatives of any order."""

from collections.abc import Callable

import torch
from torch import Tensor

from qlayers.backends.operations import Operands, Weighting


def squared_modulus(z: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        z = -z  # inductor may overwrite the saved parts, so they must not be views of the caller's tensor
    z = z.resolve_conj()  # vmap cannot take the imaginary part of a lazy conjugate
    return z.real.square() + z.imag.square() if z.is_complex() else z.square()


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


def coefficients(norms: Tensor, weights: Tensor | None, weighting: Weighting) -> Tensor:
    """The coefficient of each unit ket, [..., L]. Tokens of norm zero, which masked ones must have, get none."""
    padding = norms == 0
    if weighting == "norm":
        weights = norms.masked_fill(padding, torch.finfo(norms.dtype).min).softmax(-1)
    weights = torch.where(padding, 0, torch.ones_like(norms) if weights is None else weights)
    if weighting != "trace":
        return weights
    total = weights.sum(-1, True)
    return torch.where(total == 0, 0, weights / torch.where(total == 0, 1, total))


def weighted_kets(
    kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: Weighting
) -> tuple[Tensor, Tensor]:
    """Return unit kets [..., L, D] and their coefficients [..., L]."""
    directions, norms = direction_and_norm(under_mask(kets, mask))
    return directions, coefficients(norms, weights, weighting)


def polar(operands: Operands, weighting: Weighting) -> Tensor:
    ids, mask = operands.ids, operands.mask

    def read(source: Tensor) -> Tensor:
        if ids is not None:
            source = torch.nn.functional.embedding(ids if mask is None else ids * mask, source)
        return under_mask(source, mask).to(torch.promote_types(source.dtype, torch.float32))

    amplitude = read(operands.state)
    if operands.second is None:
        return torch.complex(amplitude, torch.zeros_like(amplitude))
    phase = read(operands.second)
    # torch.polar has the wrong gradient at amplitudes of zero and below.
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())


def superpose(operands: Operands, weighting: Weighting) -> Tensor:
    kets = operands.state if operands.state.is_complex() else polar(operands, weighting)
    kets, weights = weighted_kets(kets, operands.weights, operands.mask, weighting)
    return unit((weights.unsqueeze(-1) * kets).sum(-2))


def density(operands: Operands, weighting: Weighting) -> Tensor:
    kets, weights = weighted_kets(operands.state, operands.weights, operands.mask, weighting)
    return (weights.unsqueeze(-1) * kets).mT @ kets.conj()


def _unit_vectors(operands: Operands) -> Tensor:
    assert operands.vectors is not None
    return unit(operands.vectors)


def factored(operands: Operands, weighting: Weighting) -> Tensor:
    kets, weights = weighted_kets(operands.state, operands.weights, operands.mask, weighting)
    return (weights.unsqueeze(-1) * squared_modulus(kets @ _unit_vectors(operands).mH)).sum(-2)


def packed(operands: Operands, weighting: Weighting) -> Tensor:
    result = dense(Operands(density(operands, weighting), vectors=operands.vectors), weighting)
    # Rounding can leave a probability of zero just below it, where a logarithm would give NaN.
    return result if weighting == "given" else result - result.detach().clamp_max(0)


def pair(operands: Operands, weighting: Weighting) -> Tensor:
    assert operands.second is not None
    joint = (unit(operands.state).unsqueeze(-1) * unit(operands.second).unsqueeze(-2)).flatten(-2)
    return squared_modulus(joint @ _unit_vectors(operands).mH)


def dense(operands: Operands, weighting: Weighting) -> Tensor:
    rho, vectors = operands.state, _unit_vectors(operands)
    if rho.shape[-1] > rho.shape[:-2].numel():  # the projectors would be larger than the images of the vectors
        return applied(operands, weighting)
    projectors = vectors.conj().unsqueeze(-1) * vectors.unsqueeze(-2)
    return (rho.flatten(-2) @ projectors.flatten(-2).mT).real.clone()


def applied(operands: Operands, weighting: Weighting) -> Tensor:
    columns = _unit_vectors(operands).mT
    return ((operands.state @ columns) * columns.conj()).real.sum(-2)


FORMULAS: dict[str, Callable[[Operands, Weighting], Tensor]] = {
    formula.__name__: formula for formula in (polar, superpose, density, factored, packed, pair, dense, applied)
}
