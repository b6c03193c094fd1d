"""Entropies and distances. Spectra are taken in float64, of the smallest matrix that has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.factoring import Factor, has_few_kets, inner, units
from qlayers.functional.observables import overlap, product_of_sizes
from qlayers.functional.subsystems import checked_dims
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.ops.spectral import entanglement_entropy as entanglement_entropy_op
from qlayers.ops.spectral import nuclear_norm
from qlayers.ops.spectral.common import EPSILON, spectrum_of
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.runtime.autograd import run
from qlayers.runtime.entry import entry
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.record import Operation
from qlayers.runtime.tensors import expand, hermitian_part, known, may_hold, times
from qlayers.states import DensityMatrix, ProductState, Pure, State, pure
from qlayers.states.density import as_density, as_matrix_state, check_pair

# An operation, and the arguments that follow its matrices.
Spectral = tuple[Operation, tuple[Any, ...]]
ENTROPY: Spectral = SPECTRAL_SUM, ("entropy", 1.0)
TRACE_NORM: Spectral = SPECTRAL_SUM, ("absolute", 1.0)
ROOT_TRACE: Spectral = SPECTRAL_SUM, ("power", 0.5)
ENTANGLEMENT_ENTROPY: Spectral = entanglement_entropy_op.ENTANGLEMENT_ENTROPY, (None, "entropy", 1.0)
NUCLEAR_NORM: Spectral = nuclear_norm.NUCLEAR_NORM, ()


def spectral_sum(kind: Spectral, matrices: Tensor) -> Tensor:
    return matrices.real.sum((-2, -1)) if matrices.numel() == 0 else run(kind[0], matrices, *kind[1])


def _entropy_of_labels(kets: Pure, weights: Tensor) -> Tensor:
    """That of their mixture at trace one: the entanglement between the kets and their labels."""
    return spectral_sum(ENTANGLEMENT_ENTROPY, times(pure.unit_kets(kets), factoring.roots(weights).unsqueeze(-1)))


@entry
def entropy(rho: State) -> Tensor:
    """The von Neumann entropy −tr ρ ln ρ, from 0 for a pure state to ln D for the maximally mixed one.

    A mixture of at most D kets is read from their Gram matrix. ρ is not rescaled to trace one, and an eigenvalue
    that is not positive adds nothing.

    Args:
        rho: a `DensityMatrix` `[..., D, D]` or a composite pure state. A bare tensor is refused.

    Returns:
        Real `[...]`, in nats.

    Example:
        >>> from qlayers.functional import mix
        >>> entropy(mix(torch.eye(2)))
        tensor(0.6931)
    """
    rho = as_matrix_state("rho", rho)
    if rho.num_kets is None:
        found = spectral_sum(ENTROPY, rho._matrices())
        below = found.detach().clamp_max(0)  # an eigenvalue just above one gives this
        return found - torch.where(below >= -4 * rounding_of(found), below, 0)
    kets, weights = rho._terms()
    positive = rho._is_true or not may_hold(weights < 0)
    plain = isinstance(kets, Tensor) and positive and factoring.may_return(kets, weights) is None
    if plain and rho._is_true:
        found = _entropy_of_labels(kets, weights)
        return (found - found.detach().clamp_max(0)).to(weights.dtype)
    trace = weights.double().sum(-1)
    divisor = torch.where(trace <= 0, 1, trace)
    shares = weights / divisor.unsqueeze(-1)
    if not (plain or has_few_kets(rho)):
        normalised = spectral_sum(ENTROPY, factoring.outer_sum(units(kets), shares))
    elif not plain and factoring.may_return(kets, weights) is not None:  # a root would hide a zero weight's slope
        factoring.forbid_negative(weights)
        kets = units(kets)
        normalised = spectral_sum(ENTROPY, factoring.outer_sum(factoring.in_span(inner(kets, kets))[0], shares))
    elif isinstance(kets, ProductState):
        roots, kets = factoring.roots(shares), units(kets)
        normalised = spectral_sum(ENTROPY, roots.unsqueeze(-1) * inner(kets, kets) * roots.unsqueeze(-2))
    else:
        normalised = _entropy_of_labels(kets, weights)
    # Weights that sum to one but for rounding must not give a pure state an entropy of ±1e-7.
    excess, rounding = (divisor - 1).detach(), rounding_of(weights)
    logarithm = (divisor - torch.where((excess >= -rounding) & (excess <= 4 * rounding), excess, 0)).log()
    return (divisor * (normalised - normalised.detach().clamp_max(0) - logarithm)).to(weights.dtype)


def two_dims(state: State, dims: Sequence[int] | None) -> tuple[int, int]:
    if dims is None and not isinstance(state, (Tensor, DensityMatrix)):
        dims = state.dims
    if not isinstance(dims, (tuple, list)) or len(dims) != 2:
        raise ValueError(f"dims must be the dimensions (D1, D2) of two subsystems, got {dims!r}")
    first, second = checked_dims(dims, state.shape[-1])
    return first, second


def zeros_if_separate(state: Pure, dims: tuple[int, int]) -> Tensor | None:
    """For a product whose factors do not straddle the cut: zeros that keep a NaN and a graph."""
    if not (isinstance(state, ProductState) and len(pure.common_blocks(state.dims, dims)) == 2):
        return None
    first, *others = [(factor * 0).real.sum(-1) for factor in state.factors]
    return sum(others, first)


@entry
def entanglement_entropy(state: Pure, dims: Sequence[int] | None = None) -> Tensor:
    """The entropy of either half of a pure state: −Σ σ² ln σ² over the singular values σ of unit(ψ) as `[D1, D2]`.

    It runs from 0 for a product state to ln min(D1, D2). For a mixed state use `entropy(partial_trace(...))`.

    Args:
        state: kets `[..., D1 * D2]`, first subsystem slowest, an `EntangledState` or a `ProductState`.
        dims: (D1, D2); by default those of a state that has two factors.

    Returns:
        Real `[...]`, in nats; zero for a zero ket.

    Example:
        >>> entanglement_entropy(torch.tensor([[1.0, 0, 0, 1], [1, 1, 0, 0]]), (2, 2))
        tensor([0.6931, 0.0000])
    """
    state = pure.as_pure("state", state)
    dims = two_dims(state, dims)
    if (zeros := zeros_if_separate(state, dims)) is not None:
        return zeros
    kets = state if isinstance(state, Tensor) else pure.unit_kets(state)
    return spectral_sum(ENTANGLEMENT_ENTROPY, kets.unflatten(-1, dims))


def _factors(narrow: DensityMatrix, wide: DensityMatrix, in_double: bool) -> tuple[Factor, Factor]:
    """Factors of two states, of which the first has few kets, or of two smaller ones with the same fidelity."""
    ours, theirs = narrow.num_kets, wide.num_kets
    assert ours is not None
    if theirs is not None and (known(theirs <= 4 * ours) or known(theirs <= 16)):
        if in_double:
            return factoring.of_kets_in_double(*narrow._terms()), factoring.of_kets_in_double(*wide._terms())
        return factoring.of_both_kets(narrow._terms(), wide._terms())
    first = factoring.of_kets(*narrow._terms())
    # With K the matrix of the few kets, ρ = K W K† meets σ as W meets K†σK.
    if theirs is None:
        second = factoring.of_matrices(wide._matrices(), pure.written_out(first.kets))
    else:
        kets, weights = wide._terms()
        second = factoring.of_matrices(factoring.outer_sum(inner(first.kets, units(kets)).mT, weights))
    basis = torch.eye(ours, dtype=torch.complex128, device=narrow.device)
    return first._replace(kets=basis, returning=basis), second


def _returning_slope(side: Factor, other: Factor, overlaps: Tensor) -> Tensor | float:
    """Zero, with the slope of √F along what a side has no weight in yet: ½ tr((B†ρB)^(−1/2) B† dρ B) for σ = B B†."""
    if side.gain is None:
        return 0.0
    values, vectors, floor = spectrum_of(overlaps.mH @ overlaps)
    scales = torch.where(values > floor, values, torch.inf) ** -0.25
    reach = inner(side.returning, other.kets) * other.roots.unsqueeze(-2)
    return side.gain(reach.detach() @ vectors * scales.unsqueeze(-2)) / 2


def _narrow_first(a: DensityMatrix, b: DensityMatrix) -> tuple[DensityMatrix, DensityMatrix]:
    ours, theirs = a.num_kets, b.num_kets
    return (b, a) if theirs is not None and (ours is None or known(theirs < ours)) else (a, b)


def _root_of_fidelity(narrow: DensityMatrix, wide: DensityMatrix, in_double: bool = False) -> Tensor:
    """With ρ = A A† and σ = B B†, √F is the sum of the singular values of A†B."""
    if has_few_kets(narrow):
        first, second = _factors(narrow, wide, in_double)
    else:
        ours, theirs = factoring.matrices(narrow), factoring.matrices(wide)
        if factoring.far_from_singular(ours) and factoring.far_from_singular(theirs):  # so squares lose nothing
            factor = torch.linalg.cholesky(hermitian_part(ours.to(torch.complex128)))
            return spectral_sum(ROOT_TRACE, factor.mH @ theirs.to(torch.complex128) @ factor)
        first, second = factoring.of_matrices(ours), factoring.of_matrices(theirs)
    overlaps = inner(first.kets, second.kets) * (first.roots.unsqueeze(-1) * second.roots.unsqueeze(-2))
    root = spectral_sum(NUCLEAR_NORM, overlaps)
    return root + _returning_slope(first, second, overlaps) + _returning_slope(second, first, overlaps.mH)


@entry
def fidelity(a: State, b: State) -> Tensor:
    """The fidelity (tr √(√ρ σ √ρ))², from 0 for orthogonal states to 1 for equal ones. QuTiP's is its square root.

    If either state is pure it equals `overlap`. The matrix that is solved is about as large as the smaller mixture.

    Args:
        a: ρ, any kind of state. A bare tensor means kets.
        b: σ, of the same dimension; the batch axes broadcast.

    Returns:
        Real `[...]`.

    Example:
        >>> from qlayers.functional import mix
        >>> fidelity(mix(torch.eye(2), torch.tensor([0.9, 0.1])), mix(torch.eye(2)))
        tensor(0.8000)
    """
    narrow, wide = as_density("a", a), as_density("b", b)
    check_pair("a", narrow, "b", wide)
    narrow, wide = _narrow_first(narrow, wide)
    if narrow.shape[-1] == 0 or (narrow.num_kets is not None and known(narrow.num_kets <= 1)):
        found = overlap(narrow, wide)  # with no root, the gradient is exact at zero too
        return found - found.detach().clamp_max(0)
    found = _root_of_fidelity(narrow, wide).square().to(narrow._held.real.dtype)
    return confine(found.unsqueeze(-1), lambda: product_of_sizes(narrow._size(), wide._size())).squeeze(-1)


def _trace_off_one(rho: DensityMatrix) -> Tensor:
    """By how much rounding has moved a trace of one, and zero for any other trace."""
    held = rho.detach()
    terms = held._matrices().diagonal(0, -2, -1).real if rho.num_kets is None else held._terms()[1]
    excess = terms.sum(-1, dtype=torch.float64) - 1
    return torch.where(excess.abs() <= 4 * rounding_of(terms), excess, 0)


@entry
def bures_distance(a: State, b: State) -> Tensor:
    """The Bures distance √(2 − 2√F) of states of trace one, from 0 for equal states to √2 for orthogonal ones.

    A distance that rounding could have made is zero, with a zero gradient: below about 3e-7, or 5e-4 if a state is held
    as matrices in single precision.

    Args:
        a: ρ, any kind of state. A bare tensor means kets.
        b: σ, of the same dimension; the batch axes broadcast.

    Returns:
        Real `[...]`; zero where both states are zero.

    Example:
        >>> bures_distance(torch.tensor([1.0, 0.0]), torch.tensor([[0.6, 0.8], [0.0, 1.0], [2.0, 0.0]]))
        tensor([0.8944, 1.4142, 0.0000])
    """
    rho, sigma = as_density("a", a), as_density("b", b)
    check_pair("a", rho, "b", sigma)
    if rho._dim == 0:
        return overlap(rho, sigma)
    narrow, wide = _narrow_first(rho._unpooled(), sigma._unpooled())
    if narrow.num_kets is not None and known(narrow.num_kets == 0):
        root = overlap(rho, sigma).double()
    else:  # the last root would turn an error of 1e-7 in the fidelity or a trace into 3e-4
        root = _root_of_fidelity(narrow, wide, in_double=True)
    squared = 2 - 2 * root + (_trace_off_one(narrow) + _trace_off_one(wide))
    coarse = wide.num_kets is None and wide.dtype == torch.complex64
    equal = squared <= (2.0**-22 if coarse else 2.0**-43)
    if may_hold(root == 0):
        equal = equal | ((rho._magnitude() == 0) & (sigma._magnitude() == 0))
    found = torch.where(equal, 0, torch.where(equal, 1, squared).sqrt())
    return (found - (found.detach() - 2**0.5).clamp_min(0)).to(rho._held.real.dtype)


def _trace_distance(ours: Tensor, theirs: Tensor, may_return: bool) -> Tensor:
    difference, slope = ours.to(torch.complex128) - theirs, None
    if may_return and difference.numel() > 0:
        difference, slope = factoring.outside_support(ours, theirs, difference)
    norm = spectral_sum(TRACE_NORM, difference)
    return (norm if slope is None else norm + slope) / 2


def _distance_in_span(rho: DensityMatrix, sigma: DensityMatrix, batch: tuple[int, ...]) -> Tensor:
    (ours, added), (theirs, subtracted) = rho.to(torch.float64)._terms(), sigma.to(torch.float64)._terms()
    may_return = factoring.may_return(ours, added) is not None or factoring.may_return(theirs, subtracted) is not None
    ours, theirs, count = units(ours), units(theirs), added.shape[-1]
    kets, dependent = factoring.in_common_span(ours, theirs, batch)

    def distance(kets: Tensor, may_return: bool) -> Tensor:
        first, second = (
            factoring.outer_sum(kets[..., :count, :], added),
            factoring.outer_sum(kets[..., count:, :], subtracted),
        )
        found = _trace_distance(first, second, may_return)
        # Between equal states only rounding is left, whose signs would steer the gradient.
        noise = 16 * kets.shape[-2] * EPSILON * (added.abs().sum(-1) + subtracted.abs().sum(-1))
        return torch.where(found <= noise.detach(), 0, found)

    found = distance(kets, may_return)
    if (
        rho.dtype == torch.complex128
        and isinstance(ours, Tensor)
        and isinstance(theirs, Tensor)
        and may_hold(dependent)
    ):
        # A Gram matrix cannot tell kets apart that differ by under 1e-7, which matters in double precision alone.
        both = torch.cat([expand(ours, batch, 2), expand(theirs, batch, 2)], -2).detach()
        found = found + (distance(torch.linalg.qr(both.mT, "r").R.mT, False) - found).detach()
    return found


@entry
def trace_distance(a: State, b: State) -> Tensor:
    """The trace distance ½‖ρ − σ‖₁, from 0 for equal states to 1 for orthogonal ones.

    Mixtures with fewer than D kets between them are compared in the space that those span.

    Args:
        a: ρ, any kind of state. A bare tensor means kets.
        b: σ, of the same dimension; the batch axes broadcast.

    Returns:
        Real `[...]`.

    Example:
        >>> trace_distance(torch.tensor([1.0, 0.0]), torch.tensor([0.8, 0.6]))
        tensor(0.6000)
    """
    rho, sigma = as_density("a", a), as_density("b", b)
    batch = check_pair("a", rho, "b", sigma)
    ours, theirs = rho.num_kets, sigma.num_kets
    if ours is not None and theirs is not None and known(ours + theirs < rho.shape[-1]) and known(ours + theirs > 0):
        found = _distance_in_span(rho, sigma, batch)
    else:
        first, second = factoring.matrices(rho), factoring.matrices(sigma)
        found = _trace_distance(first, second, factoring.may_gain_rank(first, second))
    found = found.to(rho._held.real.dtype).unsqueeze(-1)
    return confine(found, lambda: None if rho._is_true and sigma._is_true else found.new_zeros(())).squeeze(-1)
