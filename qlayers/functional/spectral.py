"""Entropies and distances. Spectra are taken in float64, of the smallest matrix that has them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.comparing import overlap
from qlayers.functional.factoring import Factor, Source, has_few_kets, inner, sources, units, whole
from qlayers.functional.subsystems import checked_dims
from qlayers.ops.measure.clamp_probabilities import CLAMP_PROBABILITIES
from qlayers.ops.spectral.common import EPSILON, spectrum_of
from qlayers.ops.spectral.eigenvalues import EIGENVALUES
from qlayers.ops.spectral.eigh import in_double
from qlayers.ops.spectral.entanglement_entropy import ENTANGLEMENT_ENTROPY
from qlayers.ops.spectral.nuclear_norm import NUCLEAR_NORM
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.planning import spectral
from qlayers.planning.forms import common_blocks
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.programs import run, run_in_any_precision
from qlayers.runtime.record import DOUBLE, Operation
from qlayers.runtime.tensors import (
    carries_derivatives,
    contract,
    expand,
    hermitian_part,
    known,
    may_hold,
    real_dtype,
)
from qlayers.states import DensityMatrix, ProductState, Pure, State, pure
from qlayers.states.arguments import as_matrix_state
from qlayers.states.density_matrix import read

_LARGEST_WRITTEN_OUT = 64  # a product state up to this dimension is cheaper to multiply out than to keep in factors
FAR = 0.25  # a distance above this is accurate in single precision; a smaller one is taken again in double


def solved(operation: Operation, matrices: Tensor, *others: Any) -> Tensor:
    """Run a spectral operation. The solvers take no empty matrices, whose sums are zero."""
    return matrices.real.sum((-2, -1)) if matrices.numel() == 0 else run(operation, matrices, *others)


def _without_rounding_below_zero(found: Tensor) -> Tensor:
    """An eigenvalue just above one gives such a value."""
    if not may_hold(found < 0):
        return found
    below = found.detach().clamp_max(0)
    return found - torch.where(below >= -4 * rounding_of(found), below, 0)


def _renyi_of_matrices(matrices: Tensor, alpha: float) -> Tensor:
    """For α < 1, where a power would magnify the eigenvalues that are only the rounding of the entries."""
    values, vectors, floor = factoring.above_noise(spectrum_of(matrices), matrices)
    inside = values > floor
    total = (torch.where(inside, run(EIGENVALUES, matrices, values, vectors), 1) ** alpha * inside).sum(-1)
    return (torch.where(total == 0, 1, total).log() / (1 - alpha)).to(real_dtype(matrices))


def _entropy_of_terms(kets: Pure, weights: Tensor, rule: str, alpha: float) -> Tensor:
    """At trace one, from the Gram matrix of kets that may be products."""
    kets, total = units(kets), weights.double().sum(-1, True)
    shares = weights / torch.where(total <= 0, 1, total)
    if isinstance(kets, Tensor) and not (known(kets.shape[-2] > kets.shape[-1]) and may_hold(weights < 0)):
        factoring.forbid_negative(weights)
        return solved(ENTANGLEMENT_ENTROPY, kets, shares, rule, alpha)
    if known(weights.shape[-1] > pure.dim_of(kets)):
        return solved(SPECTRAL_SUM, factoring.outer_sum(kets, shares), rule, alpha)
    if factoring.may_return(kets, weights) is not None:  # a root would hide a zero weight's slope
        factoring.forbid_negative(weights)
        return solved(SPECTRAL_SUM, factoring.outer_sum(factoring.in_span(inner(kets, kets))[0], shares), rule, alpha)
    roots = factoring.roots(shares)
    return solved(SPECTRAL_SUM, roots.unsqueeze(-1) * inner(kets, kets) * roots.unsqueeze(-2), rule, alpha)


def _fits_as_whole_kets(rho: Source) -> bool:
    """Whether the planned readers suit the state. They multiply out a product, which is dear if it is large."""
    return rho.link.factor_dims is None or known(rho.dim <= _LARGEST_WRITTEN_OUT)


@entry
@on_cpu_for_mps
def entropy(rho: State, *, alpha: float = 1) -> Tensor:
    """The von Neumann entropy −tr ρ ln ρ, from 0 for a pure state to ln D for the maximally mixed one.

    ρ is not rescaled to trace one, and eigenvalues that are not positive are left out. For a mixture of L ≤ D kets,
    only a matrix of L × L is solved.

    Args:
        rho: a `DensityMatrix` `[..., D, D]` or a composite pure state. A bare tensor is refused.
        alpha: a number α > 0. Unless it is one, the result is the Rényi entropy ln(tr ρ^α) / (1 − α), or zero if ρ is.

    Returns:
        Real `[...]`, in nats.

    Example:
        >>> from qlayers.functional import mix
        >>> entropy(mix(torch.eye(2)))
        tensor(0.6931)
        >>> entropy(mix(torch.eye(2), torch.tensor([3.0, 1.0])), alpha=2)
        tensor(0.4700)
    """
    if isinstance(alpha, bool) or not isinstance(alpha, (int, float, numbers.Real)):
        raise TypeError(f"alpha must be a number, got {type(alpha).__name__}")
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be finite and above zero, got {alpha}")
    source, options = Source(as_matrix_state("rho", rho)), ("entropy" if alpha == 1 else "renyi", float(alpha))
    state, count = source.state, source.num_kets
    if known(source.dim == 0) or (count is not None and known(count == 0)):
        return state.trace() * 0
    if count is None:
        found = (
            _renyi_of_matrices(source.matrices(), alpha) if alpha < 1 else read(spectral.spectral_sum, state, *options)
        )
        return _without_rounding_below_zero(found)
    if source.is_positive and _fits_as_whole_kets(source):
        found = read(spectral.entropy_of_kets, state, *options)
        if source.is_true:
            return found
        trace = state.trace().double()
    else:
        kets, weights = source.terms()
        found, trace = _entropy_of_terms(kets, weights, *options), weights.double().sum(-1)
        found = found - found.detach().clamp_max(0)
    # Weights that sum to one but for rounding must not give a pure state an entropy of ±1e-7.
    trace = torch.where(trace <= 0, 1, trace)
    excess, rounding = (trace - 1).detach(), rounding_of(source.held)
    logarithm = (trace - torch.where((excess >= -rounding) & (excess <= 4 * rounding), excess, 0)).log()
    return (trace * (found - logarithm) if alpha == 1 else found + logarithm * (alpha / (1 - alpha))).to(
        source.real_dtype
    )


def two_dims(state: State, dims: Sequence[int] | None) -> tuple[int, int]:
    if dims is None and not isinstance(state, (Tensor, DensityMatrix)):
        dims = state.dims
    if not isinstance(dims, (tuple, list)) or len(dims) != 2:
        raise ValueError(f"dims must be the dimensions (D1, D2) of two subsystems, got {dims!r}")
    first, second = checked_dims(dims, pure.dim_of(state))
    return first, second


def zeros_if_separate(state: Pure, dims: tuple[int, int]) -> Tensor | None:
    """For a product whose factors do not straddle the cut: zeros that keep a NaN and a graph."""
    if not (isinstance(state, ProductState) and len(common_blocks(state.dims, dims)) == 2):
        return None
    first, *others = [(factor * 0).real.sum(-1) for factor in state.factors]
    return sum(others, first)


@entry
@on_cpu_for_mps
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
    return solved(ENTANGLEMENT_ENTROPY, kets.unflatten(-1, dims), None, "entropy", 1.0)


def _is_plain(rho: Source) -> bool:
    """Whether it is a positive sum of kets, none of whose learned weights is zero."""
    return rho.num_kets is not None and rho.is_positive and not rho.may_learn_a_zero_weight()


def _keeps_its_rank(rho: Source) -> bool:
    """Whether no derivative leads out of its support, where a distance has a kink."""
    return _is_plain(rho) or not any([x is not None and carries_derivatives(x) for x in rho.link.tensors])


def _meet_as_kets(narrow: Source, wide: Source) -> bool:
    """Whether the matrix of their kets' overlaps is about as small as any that has the fidelity."""
    ours, theirs = narrow.num_kets, wide.num_kets
    if ours is None or theirs is None:
        return False
    return known(theirs <= 16) or (has_few_kets(narrow) and known(theirs <= 4 * ours))


def _meet_in_one_plan(narrow: Source, wide: Source) -> bool:
    """Whether to take the fidelity from the overlaps of all the kets, by one planned reader.

    On a CPU that also pays for many kets on the wide side, as long as the narrow side has well under D.
    """
    if not all([_is_plain(x) and _fits_as_whole_kets(x) for x in (narrow, wide)]):
        return False
    ours, theirs = cast(int, narrow.num_kets), cast(int, wide.num_kets)
    is_thin = narrow.held.is_cpu and known(2 * ours <= narrow.dim) and known(theirs <= 16 * narrow.dim)
    return is_thin or _meet_as_kets(narrow, wide)


def _bounded(found: Tensor, rho: Source, sigma: Source) -> Tensor:
    """A value that is not negative, in the states' precision and without the rounding that lifts it above one."""
    options = "true" if rho.is_true and sigma.is_true else "any", False, 1.0
    return run_in_any_precision(
        CLAMP_PROBABILITIES, found.to(rho.real_dtype).unsqueeze(-1), None, None, *options
    ).squeeze(-1)


def _factors(narrow: Source, wide: Source, precise: bool) -> tuple[Factor, Factor]:
    """Factors of two states, of which the first has few kets, or of two smaller ones with the same fidelity."""
    ours, theirs = narrow.num_kets, wide.num_kets
    assert ours is not None
    if _meet_as_kets(narrow, wide):
        if precise:
            return factoring.of_kets_in_double(*narrow.terms()), factoring.of_kets_in_double(*wide.terms())
        return factoring.of_both_kets(narrow.terms(), wide.terms())
    first = factoring.of_kets(*narrow.terms())
    # With K the matrix of the few kets, ρ = K W K† meets σ as W meets K†σK.
    if theirs is None:
        second = factoring.of_matrices(wide.matrices(), whole(first.kets))
    else:
        kets, weights = wide.terms()
        second = factoring.of_matrices(factoring.outer_sum(inner(first.kets, units(kets)).mT, weights))
    basis = torch.eye(ours, dtype=pure.held(first.kets).dtype, device=narrow.held.device)
    return first._replace(kets=basis, returning=basis), second


def _returning_slope(side: Factor, other: Factor, overlaps: Tensor) -> Tensor | float:
    """Zero, with the slope of √F along what a side has no weight in yet: ½ tr((B†ρB)^(−1/2) B† dρ B) for σ = B B†."""
    if side.gain is None:
        return 0.0
    values, vectors, floor = spectrum_of(overlaps.mH @ overlaps)
    scales = torch.where(values > floor, values, torch.inf) ** -0.25
    reach = inner(side.returning, other.kets) * other.roots.unsqueeze(-2)
    return side.gain(reach.detach() @ vectors * scales.unsqueeze(-2)) / 2


def _narrow_first(a: Source, b: Source) -> tuple[Source, Source]:
    ours, theirs = a.num_kets, b.num_kets
    return (b, a) if theirs is not None and (ours is None or known(theirs < ours)) else (a, b)


def _root_from_squares(factor: Tensor, sigma: Tensor) -> Tensor:
    """tr √(A†σA) for ρ = A A†. Squares lose nothing if σ is far from singular."""
    image = contract("...ij,...jr->...ir", in_double(sigma), factor)
    return solved(SPECTRAL_SUM, factor.mH @ image, "power", 0.5)


def _root_of_fidelity(narrow: Source, wide: Source, precise: bool = False) -> Tensor:
    """With ρ = A A† and σ = B B†, √F is the sum of the singular values of A†B."""
    if has_few_kets(narrow):
        if _is_plain(narrow) and wide.num_kets is None and factoring.far_from_singular(theirs := wide.matrices()):
            kets, weights = narrow.terms()
            if not may_hold((weights > 0) & (weights < 1e-9 * weights.sum(-1, True))):  # squares would lose its slope
                factor = factoring.of_kets_in_double(kets, weights)
                return _root_from_squares(whole(factor.kets).mT * factor.roots.unsqueeze(-2), theirs)
        first, second = _factors(narrow, wide, precise)
    else:
        ours, theirs = factoring.matrices(narrow), factoring.matrices(wide)
        if factoring.far_from_singular(ours) and factoring.far_from_singular(theirs):
            return _root_from_squares(torch.linalg.cholesky(hermitian_part(in_double(ours))), theirs)
        first, second = factoring.of_matrices(ours), factoring.of_matrices(theirs)
    overlaps = inner(first.kets, second.kets) * (first.roots.unsqueeze(-1) * second.roots.unsqueeze(-2))
    root = solved(NUCLEAR_NORM, overlaps)
    return root + _returning_slope(first, second, overlaps) + _returning_slope(second, first, overlaps.mH)


@entry
@on_cpu_for_mps
def fidelity(a: State, b: State) -> Tensor:
    """The fidelity (tr √(√ρ σ √ρ))², from 0 for orthogonal states to 1 for equal ones. QuTiP's is its square root.

    If either state is pure, it equals `overlap`. Otherwise it solves a matrix with about as many rows as the smaller
    mixture has kets.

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
    narrow, wide = _narrow_first(*sources(a, b)[:2])
    if narrow.dim == 0 or (narrow.num_kets is not None and known(narrow.num_kets <= 1)):
        found = overlap(narrow.state, wide.state)  # with no root, the gradient is exact at zero too
        return found - found.detach().clamp_max(0)
    if _meet_in_one_plan(narrow, wide):
        return read(spectral.fidelity_of_kets, narrow.state, wide.state, True)
    return _bounded(_root_of_fidelity(narrow, wide).square(), narrow, wide)


def _trace_off_one(rho: Source) -> Tensor:
    """By how much rounding has moved a trace of one, and zero for any other trace."""
    terms = (rho.matrices().diagonal(0, -2, -1).real if rho.num_kets is None else rho.terms()[1]).detach()
    excess = terms.sum(-1, dtype=torch.float64) - 1
    return torch.where(excess.abs() <= 4 * rounding_of(terms), excess, 0)


def _bures_if_far(narrow: Source, wide: Source) -> Tensor | None:
    """The distances from the states' own precision, or None if one may be too small for that."""
    if not (narrow.is_read_in_full_precision() and _meet_in_one_plan(narrow, wide)):
        return None
    squared = torch.rsub(read(spectral.fidelity_of_kets, narrow.state, wide.state, False), 2, alpha=2)
    may_be_zero_states = squared == 2  # whose distance is zero, although they have no overlap
    return None if may_hold((squared < FAR**2) | may_be_zero_states) else squared.sqrt()


@entry
@on_cpu_for_mps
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
    rho, sigma, _ = sources(a, b)
    if rho.dim == 0:
        return overlap(rho.state, sigma.state)
    narrow, wide = _narrow_first(rho, sigma)
    if narrow.num_kets is not None and known(narrow.num_kets == 0):
        root = overlap(rho.state, sigma.state).double()
    elif (found := _bures_if_far(narrow, wide)) is not None:
        return found
    else:  # the last root would turn an error of 1e-7 in the fidelity or a trace into 3e-4
        root = _root_of_fidelity(narrow, wide, precise=True)
    squared = 2 - 2 * root + (_trace_off_one(narrow) + _trace_off_one(wide))
    coarse = wide.num_kets is None and wide.real_dtype == torch.float32
    equal = squared <= (2.0**-22 if coarse else 2.0**-43)
    if may_hold(root == 0):
        equal = equal | ((rho.magnitude() == 0) & (sigma.magnitude() == 0))
    found = torch.where(equal, 0, torch.where(equal, 1, squared).sqrt())
    return (found - (found.detach() - 2**0.5).clamp_min(0)).to(rho.real_dtype)


def _trace_distance(ours: Tensor, theirs: Tensor, may_return: bool) -> Tensor:
    difference, slope = in_double(ours) - theirs, None
    if may_return and difference.numel() > 0:
        difference, slope = factoring.outside_support(ours, theirs, difference)
    norm = solved(SPECTRAL_SUM, difference, "absolute", 1.0)
    return (norm if slope is None else norm + slope) / 2


def _distance_in_span(rho: Source, sigma: Source, batch: tuple[int, ...]) -> Tensor:
    (ours, added), (theirs, subtracted) = rho.in_double().terms(), sigma.in_double().terms()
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
    if rho.real_dtype in DOUBLE and isinstance(ours, Tensor) and isinstance(theirs, Tensor) and may_hold(dependent):
        # A Gram matrix cannot tell kets apart that differ by under 1e-7, which matters in double precision alone.
        both = torch.cat([expand(ours, batch, 2), expand(theirs, batch, 2)], -2).detach()
        found = found + (distance(torch.linalg.qr(both.mT, "r").R.mT, False) - found).detach()
    return found


@entry
@on_cpu_for_mps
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
    rho, sigma, batch = sources(a, b)
    ours, theirs = rho.num_kets, sigma.num_kets
    if ours is not None and theirs is not None and known(ours + theirs < rho.dim) and known(ours + theirs > 0):
        return _bounded(_distance_in_span(rho, sigma, batch), rho, sigma)
    is_quick = rho.held.is_cpu and rho.is_read_in_full_precision() and known(rho.dim > 0)
    if is_quick and _keeps_its_rank(rho) and _keeps_its_rank(sigma):
        found = read(spectral.trace_distance, rho.state, sigma.state)
        if not may_hold((found > 0) & (found < 1e-3)):  # the matrices' rounding would show in so small a distance
            return found
    first, second = factoring.matrices(rho), factoring.matrices(sigma)
    return _bounded(_trace_distance(first, second, factoring.may_gain_rank(first, second)), rho, sigma)
