"""What needs a state's whole spectrum, and not only a sum over it. Spectra are taken in float64."""

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.comparing import overlap
from qlayers.functional.distances import FAR
from qlayers.functional.entropies import entropy
from qlayers.functional.factoring import Source, solved, sources, units
from qlayers.ops.spectral.common import EPSILON, Spectrum, spectrum_of
from qlayers.ops.spectral.eigenvalues import EIGENVALUES
from qlayers.ops.spectral.eigh import in_double
from qlayers.ops.spectral.matrix_log import MATRIX_LOG
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.planning.chain.bases import Dense
from qlayers.planning.chain.link import POSITIVE
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.programs import run
from qlayers.runtime.tensors import contract, known, may_hold, parts, squared_modulus, trace_of
from qlayers.states import DensityMatrix, State
from qlayers.states.arguments import as_matrix_state


def _smallest_matrix(rho: Source) -> Tensor:
    """One with the state's eigenvalues, less some zeros."""
    if rho.num_kets is None or not known(rho.num_kets < rho.dim):
        return factoring.matrices(rho)
    kets, weights = rho.terms()
    gram = factoring.unit_gram(kets)
    if (
        may_hold(weights < 0) or factoring.may_return(kets, weights) is not None
    ):  # these have no root, or no slope in it
        return factoring.outer_sum(factoring.in_span(gram)[0], weights)
    roots = factoring.roots(weights.double())
    return gram * (roots.unsqueeze(-1) * roots.unsqueeze(-2))


def _rounding_scale(matrices: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """For each eigenvalue v†ρv: the size of its own terms, and of the rounding that a state's entries carry."""
    terms = (matrices.detach().diagonal(0, -2, -1).real.abs().unsqueeze(-1) * squared_modulus(vectors)).sum(-2)
    return terms + values.abs().sum(-1, True).clamp_max(1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Re tr(A†B)."""
    entries = [parts(x).flatten(-3) if x.is_complex() else x.flatten(-2) for x in (first, second)]
    return contract("...k,...k->...", *entries)


@entry
@on_cpu_for_mps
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
    source = Source(as_matrix_state("rho", rho))
    matrices, dtype = _smallest_matrix(source), source.real_dtype
    if known(matrices.shape[-1] == 0):
        values, vectors = matrices.real.sum(-1), matrices
    else:
        values, vectors, _ = spectrum_of(matrices)
        values = run(EIGENVALUES, matrices, values, vectors)
    plain, rounding = values.detach(), rounding_of(source.held)
    excess = plain.clamp(0, 1) - plain
    rounded = (excess <= rounding * _rounding_scale(matrices, plain, vectors)) & (excess >= -4 * rounding)
    values = (values + torch.where(rounded, excess, 0)).to(dtype)
    if not known(values.shape[-1] == source.dim):
        zeros = (values.detach() * 0).sum(-1, True).abs()  # which keep a NaN
        values = torch.cat([zeros.expand(*values.shape[:-1], source.dim - values.shape[-1]), values], -1)
    return values.sort(stable=True).values


def _matrices_of_both(rho: Source, sigma: Source, batch: tuple[int, ...]) -> tuple[Tensor | None, Tensor]:
    """In the space that their kets span, if that is smaller. Otherwise those of ρ are left to be made when needed."""
    ours, theirs = rho.num_kets, sigma.num_kets
    if ours is None or theirs is None or not (known(ours + theirs < rho.dim) and known(ours + theirs > 0)):
        return None, factoring.matrices(sigma)
    (first, weights), (second, other_weights) = rho.terms(), sigma.terms()
    kets = factoring.in_common_span(units(first), units(second), batch)[0]
    return factoring.outer_sum(kets[..., :ours, :], weights), factoring.outer_sum(kets[..., ours:, :], other_weights)


def _leaves_support(rho: Tensor, spectrum: Spectrum, outside: Tensor, precision: torch.dtype) -> Tensor:
    """Whether ρ has more weight outside σ's support than rounding gives: that of σ, of ρ's kets, or of its entries."""
    values, vectors, floor = spectrum
    projector = (vectors * outside.unsqueeze(-2)) @ vectors.mH
    weight = _dot(in_double(rho), projector)
    total = values.clamp_min(0).sum(-1)
    share = 4 * (floor * outside).sum(-1) / torch.where(total == 0, 1, total)
    share = share + (16 * torch.finfo(precision).eps) ** 2 + 4 * rho.shape[-1] * EPSILON
    entries = contract("...ij,...ij->...", rho.abs().double(), projector.abs()) * (2 * torch.finfo(rho.dtype).eps)
    return weight > share * trace_of(rho).abs() + entries


def _if_far(rho: Source, logarithms: Tensor, relative: bool) -> Tensor | None:
    """The result through the readers, in ρ's own precision, or None if one may be too small for that."""
    if not (rho.is_positive and rho.is_read_in_full_precision()):
        return None
    surprisals = -logarithms.to(rho.state.dtype if logarithms.is_complex() else rho.real_dtype)
    # Marking them positive lets `overlap` use a plain clamp. A negative `cross` becomes zero, which is refused below.
    cross = overlap(rho.state, DensityMatrix(Dense(surprisals, "any", POSITIVE)))
    found = cross - entropy(rho.state) if relative else cross
    # Rounding grows with the trace, and with the terms that cancel in the result.
    least = (cross / 16).maximum(FAR * rho.state.trace()) if not rho.is_true else (cross / 16).clamp_min(FAR)
    return None if may_hold((found < least) | (cross == 0)) else found


def _cross_entropy(a: State, b: State, relative: bool) -> Tensor:
    """−tr ρ ln σ, less the entropy of ρ if it is `relative`."""
    rho, sigma, batch = sources(a, b)
    dtype, rounding = rho.real_dtype, rounding_of(rho.held)
    ours, theirs = _matrices_of_both(rho, sigma, batch)
    if known(rho.dim == 0):
        return overlap(rho.state, sigma.state)
    spectrum = spectrum_of(theirs)
    singular = may_hold(
        spectrum.values <= 4 * torch.finfo(theirs.dtype).eps * spectrum.values.sum(-1, True) + spectrum.floor
    )
    spectrum = factoring.above_noise(spectrum, theirs) if singular else spectrum
    outside = spectrum.values <= spectrum.floor
    logarithms = run(MATRIX_LOG, theirs, torch.where(outside, 0, spectrum.values), spectrum.vectors)
    if ours is None:
        if not singular and (found := _if_far(rho, logarithms, relative)) is not None:
            return found
        ours = factoring.matrices(rho)
    wide = in_double(ours)
    found = -_dot(wide, logarithms)
    if relative:  # Klein's inequality: it is not negative unless σ has the larger trace
        has_smaller = rho.num_kets is not None and known(0 < rho.num_kets < ours.shape[-1])
        own = solved(SPECTRAL_SUM, _smallest_matrix(rho) if has_smaller else wide, "entropy", 1.0)
        found, ceiling = found - own, trace_of(ours.detach())
    else:
        ceiling = trace_of(ours.detach()).sign() * rho.is_positive
    bounded = trace_of(theirs.detach()) <= ceiling * (1 + 8 * rounding)
    found = found - torch.where(bounded, found.detach().clamp_max(0), 0)
    if singular:
        found = torch.where(_leaves_support(ours.detach(), spectrum, outside, dtype), torch.inf, found)
    return found.to(dtype)


@entry
@on_cpu_for_mps
def relative_entropy(a: State, b: State) -> Tensor:
    """The relative entropy tr ρ(ln ρ − ln σ): zero for equal states, and +∞ where ρ has weight outside σ's support.

    The support is the space that σ's kets span, and weight outside it is ignored if it is only rounding. An infinite
    result sends no gradient. To keep it finite, mix at least 1e-5 of the maximally mixed state into σ.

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
    return _cross_entropy(a, b, relative=True)


@entry
@on_cpu_for_mps
def cross_entropy(a: State, b: State) -> Tensor:
    """The cross entropy −tr ρ ln σ, which is +∞ where ρ has weight outside σ's support, as for `relative_entropy`.

    Args:
        a: ρ, any kind of state. A bare tensor means kets.
        b: σ, of the same dimension; the batch axes broadcast.

    Returns:
        Real `[...]`, in nats.

    Example:
        >>> from qlayers.functional import mix
        >>> cross_entropy(torch.eye(2), mix(torch.eye(2), torch.tensor([3.0, 1.0])))
        tensor([0.2877, 1.3863])
    """
    return _cross_entropy(a, b, relative=False)
