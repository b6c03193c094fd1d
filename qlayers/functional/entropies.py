"""Entropies. Spectra are taken in float64, of the smallest matrix that has them."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.factoring import (
    Source,
    fits_as_whole_kets,
    inner,
    solved,
    units,
)
from qlayers.functional.subsystems import checked_dims
from qlayers.ops.spectral.common import spectrum_of
from qlayers.ops.spectral.eigenvalues import EIGENVALUES
from qlayers.ops.spectral.entanglement_entropy import ENTANGLEMENT_ENTROPY
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.planning import spectral
from qlayers.planning.forms import common_blocks
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.programs import run
from qlayers.runtime.tensors import (
    known,
    may_hold,
    real_dtype,
)
from qlayers.states import DensityMatrix, ProductState, Pure, State, pure
from qlayers.states.arguments import as_matrix_state
from qlayers.states.density_matrix import read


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
    if source.is_positive and fits_as_whole_kets(source):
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
