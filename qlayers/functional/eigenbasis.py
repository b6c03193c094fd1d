"""What needs a state's whole spectrum, and not only a sum over it. Spectra are taken in float64."""

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.factoring import units
from qlayers.functional.spectral import ENTROPY, spectral_sum
from qlayers.ops.spectral.common import EPSILON, Spectrum, spectrum_of
from qlayers.ops.spectral.eigenvalues import EIGENVALUES
from qlayers.ops.spectral.matrix_log import MATRIX_LOG
from qlayers.runtime.autograd import run
from qlayers.runtime.entry import entry
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.tensors import contract, known, may_hold, parts, trace_of
from qlayers.states import DensityMatrix, State
from qlayers.states.density import as_density, as_matrix_state, check_pair


def _smallest_matrix(rho: DensityMatrix) -> Tensor:
    """One with the state's eigenvalues, less some zeros."""
    if rho.num_kets is None or not known(rho.num_kets < rho._dim):
        return factoring.matrices(rho)
    kets, weights = rho._terms()
    gram = factoring.unit_gram(kets)
    if (
        may_hold(weights < 0) or factoring.may_return(kets, weights) is not None
    ):  # these have no root, or no slope in it
        return factoring.outer_sum(factoring.in_span(gram)[0], weights)
    roots = factoring.roots(weights.double())
    return gram * (roots.unsqueeze(-1) * roots.unsqueeze(-2))


@entry
def eigenvalues(rho: State) -> Tensor:
    """The eigenvalues of ρ. A mixture of fewer than D kets is read from their Gram matrix.

    Eigenvalues that are equal share their gradients evenly, so any symmetric function of them has its true gradient.

    Args:
        rho: a `DensityMatrix` `[..., D, D]` or a composite pure state. A bare tensor is refused.

    Returns:
        Real `[..., D]`, ascending.

    Example:
        >>> from qlayers.functional import mix
        >>> eigenvalues(mix(torch.eye(3)[:2], torch.tensor([3.0, 1.0])))
        tensor([0.0000, 0.2500, 0.7500])
    """
    rho = as_matrix_state("rho", rho)
    matrices, dtype = _smallest_matrix(rho), rho._held.real.dtype
    if known(matrices.shape[-1] == 0):
        values = matrices.real.sum(-1)
    else:
        values = run(EIGENVALUES, matrices, *spectrum_of(matrices)[:2])
    plain, rounding = values.detach(), rounding_of(rho._held)
    excess = plain.clamp(0, 1) - plain
    rounded = (excess <= rounding * plain.abs().sum(-1, True)) & (excess >= -4 * rounding)
    values = (values + torch.where(rounded, excess, 0)).to(dtype)
    if not known(values.shape[-1] == rho._dim):
        zeros = (values.detach() * 0).sum(-1, True).abs()  # which keep a NaN
        values = torch.cat([zeros.expand(*values.shape[:-1], rho._dim - values.shape[-1]), values], -1)
    return values.sort(stable=True).values


def _matrices_of_both(rho: DensityMatrix, sigma: DensityMatrix, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """In the space that their kets span, if that is smaller."""
    ours, theirs = rho.num_kets, sigma.num_kets
    if ours is None or theirs is None or not (known(ours + theirs < rho._dim) and known(ours + theirs > 0)):
        return factoring.matrices(rho), factoring.matrices(sigma)
    (first, weights), (second, other_weights) = rho._terms(), sigma._terms()
    kets = factoring.in_common_span(units(first), units(second), batch)[0]
    return factoring.outer_sum(kets[..., :ours, :], weights), factoring.outer_sum(kets[..., ours:, :], other_weights)


def _leaves_support(rho: Tensor, spectrum: Spectrum, outside: Tensor, precision: torch.dtype) -> Tensor:
    """Whether ρ has more weight outside σ's support than rounding gives: that of σ, of ρ's kets, or of its entries."""
    values, vectors, floor = spectrum
    projector = (vectors * outside.unsqueeze(-2)) @ vectors.mH
    weight = contract("...k,...k->...", parts(rho.to(torch.complex128)).flatten(-3), parts(projector).flatten(-3))
    total = values.clamp_min(0).sum(-1)
    share = 4 * (floor * outside).sum(-1) / torch.where(total == 0, 1, total)
    share = share + (16 * torch.finfo(precision).eps) ** 2 + 4 * rho.shape[-1] * EPSILON
    entries = contract("...ij,...ij->...", rho.abs().double(), projector.abs()) * (2 * torch.finfo(rho.dtype).eps)
    return weight > share * trace_of(rho).abs() + entries


@entry
def relative_entropy(a: State, b: State) -> Tensor:
    """The relative entropy tr ρ(ln ρ − ln σ): zero for equal states, and +∞ where ρ has weight outside σ's support.

    Weight that rounding could have put there does not count. An infinite entry sends no gradient; to keep it finite,
    give the maximally mixed state a share of 1e-5 or more in σ.

    Args:
        a: ρ, any kind of state. A bare tensor means kets.
        b: σ, of the same dimension; the batch axes broadcast.

    Returns:
        Real `[...]`, in nats.

    Example:
        >>> from qlayers.functional import mix
        >>> ket, even = torch.tensor([1.0, 0.0]), mix(torch.eye(2))
        >>> relative_entropy(ket, even), relative_entropy(even, ket)
        (tensor(0.6931), tensor(inf))
    """
    rho, sigma = as_density("a", a), as_density("b", b)
    batch, dtype, rounding = check_pair("a", rho, "b", sigma), rho._held.real.dtype, rounding_of(rho._held)
    ours, theirs = _matrices_of_both(rho, sigma, batch)
    if known(ours.shape[-1] == 0):
        return (ours + theirs).real.sum((-2, -1)).to(dtype)
    spectrum = spectrum_of(theirs)
    singular = may_hold(
        spectrum.values <= 4 * torch.finfo(theirs.dtype).eps * spectrum.values.sum(-1, True) + spectrum.floor
    )
    spectrum = factoring.above_noise(spectrum, theirs) if singular else spectrum
    outside, wide = spectrum.values <= spectrum.floor, ours.to(torch.complex128)
    logarithm = run(MATRIX_LOG, theirs, torch.where(outside, 0, spectrum.values), spectrum.vectors)
    crossed = contract("...k,...k->...", parts(wide).flatten(-3), parts(logarithm).flatten(-3))
    found = -spectral_sum(ENTROPY, wide) - crossed
    # Klein's inequality: it is not negative unless σ has the larger trace.
    bounded = trace_of(theirs.detach()) <= trace_of(ours.detach()) * (1 + 8 * rounding)
    found = found - torch.where(bounded, found.detach().clamp_max(0), 0)
    if singular:
        found = torch.where(_leaves_support(ours.detach(), spectrum, outside, dtype), torch.inf, found)
    return found.to(dtype)
