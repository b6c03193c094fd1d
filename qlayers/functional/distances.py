"""The fidelity and the distances of two states, from the smallest matrix that has them."""

from typing import cast

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.comparing import overlap
from qlayers.functional.factoring import (
    Factor,
    Source,
    fits_as_whole_kets,
    has_few_kets,
    inner,
    solved,
    sources,
    units,
    whole,
)
from qlayers.ops.measure.clamp_probabilities import CLAMP_PROBABILITIES
from qlayers.ops.spectral.common import EPSILON, spectrum_of
from qlayers.ops.spectral.eigh import in_double
from qlayers.ops.spectral.nuclear_norm import NUCLEAR_NORM
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.planning import spectral
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import (
    carries_derivatives,
    contract,
    expand,
    hermitian_part,
    known,
    may_hold,
)
from qlayers.states import State, pure
from qlayers.states.density_matrix import read

FAR = 0.25  # a distance above this is accurate in single precision; a smaller one is taken again in double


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
    if not all([_is_plain(x) and fits_as_whole_kets(x) for x in (narrow, wide)]):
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
