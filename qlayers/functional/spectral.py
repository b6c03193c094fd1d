"""Entropies and distances. Spectra are taken in float64, of the smallest matrix that has them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers import checks, pure, spectra
from qlayers.batching import contract, expand, known
from qlayers.functional.observables import overlap
from qlayers.functional.subsystems import checked_dims
from qlayers.pure import ProductState, Pure
from qlayers.states import DensityMatrix, State, as_density, as_matrix_state, check_pair

_NEGATIVE = (
    "the state holds kets of negative weight, from a subtraction or a negative factor; "
    "if it is positive all the same, pass DensityMatrix.from_dense(rho.to_dense())"
)


def _has_few_kets(rho: DensityMatrix) -> bool:
    count = rho.num_kets
    return count is not None and known(count <= rho.shape[-1])


def _double(kets: Pure) -> Pure:
    return kets.to(torch.complex128)


def _inner(first: Pure, second: Pure) -> Tensor:
    """⟨a_r|b_s⟩ of unit kets `[..., R, D]` and `[..., S, D]`, in complex128."""
    if isinstance(first, ProductState) and isinstance(second, ProductState) and first.dims == second.dims:
        product = _inner(first.factors[0], second.factors[0])
        for left, right in zip(first.factors[1:], second.factors[1:], strict=True):
            product = product * _inner(left, right)
        return product
    bras = pure.unit_kets(_double(first))
    return contract("...rd,...sd->...rs", bras.conj(), bras if second is first else pure.unit_kets(_double(second)))


def _matrices(rho: DensityMatrix) -> Tensor:
    """Dense matrices. Those made of kets are made in double precision, so that rounding adds nothing to their rank."""
    if rho.num_kets is None:
        return rho._matrices()
    kets, weights = rho._terms()
    kets = pure.unit_kets(_double(kets))
    return (weights.unsqueeze(-1) * kets).mT @ kets.conj()


def _roots(weights: Tensor) -> Tensor:
    """Square roots of weights, with a gradient of zero at zero."""
    checks.forbid(weights < 0, _NEGATIVE)
    return torch.where(weights == 0, 0, torch.where(weights == 0, 1, weights).sqrt())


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
        return spectra.spectral_sum("entropy", rho._matrices())
    kets, weights = rho._terms()
    trace = weights.double().sum(-1)
    divisor = torch.where(trace <= 0, 1, trace)
    if not _has_few_kets(rho):
        normalised = spectra.spectral_sum("entropy", _matrices(rho) / divisor[..., None, None])
    elif isinstance(kets, ProductState):
        roots = _roots(weights / divisor.unsqueeze(-1))
        normalised = spectra.spectral_sum("entropy", roots.unsqueeze(-1) * _inner(kets, kets) * roots.unsqueeze(-2))
    else:  # the entanglement between the kets and their labels
        normalised = spectra.spectral_sum("entanglement", _roots(weights).unsqueeze(-1) * pure.unit_kets(kets))
    # Weights that sum to one but for rounding must not give a pure state an entropy of ±1e-7.
    excess = (divisor - 1).detach()
    logarithm = (divisor - torch.where(excess.abs() < 8 * torch.finfo(weights.dtype).eps, excess, 0)).log()
    return (divisor * (normalised - normalised.detach().clamp_max(0) - logarithm)).to(weights.dtype)


def _two_dims(state: Pure, dims: Sequence[int] | None) -> tuple[int, int]:
    if dims is None and not isinstance(state, Tensor):
        dims = state.dims
    if not isinstance(dims, (tuple, list)) or len(dims) != 2:
        raise ValueError(f"dims must be the dimensions (D1, D2) of two subsystems, got {dims!r}")
    first, second = checked_dims(dims, state.shape[-1])
    return first, second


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
    dims = _two_dims(state, dims)
    if isinstance(state, ProductState) and len(pure.common_blocks(state.dims, dims)) == 2:
        first, *others = [(factor * 0).real.sum(-1) for factor in state.factors]  # zeros that keep a NaN and a graph
        return sum(others, first)
    kets = state if isinstance(state, Tensor) else pure.unit_kets(state)
    return spectra.spectral_sum("entanglement", kets.unflatten(-1, dims))


def fidelity(a: State, b: State) -> Tensor:
    """The fidelity (tr √(√ρ σ √ρ))², from 0 for orthogonal states to 1 for equal ones. QuTiP's is its square root.

    If either state is pure it equals `overlap`. The matrix that is solved is as large as the smaller mixture.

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
    first, second = narrow.num_kets, wide.num_kets
    if second is not None and (first is None or known(second < first)):
        narrow, wide = wide, narrow
    if narrow.num_kets is not None and known(narrow.num_kets == 1):
        found = overlap(narrow, wide)  # with no root, the gradient is exact at zero too
        return found - found.detach().clamp_max(0)
    # For any B with B B† = narrow, the matrix under the root has the spectrum of B† wide B.
    dtype = narrow._held.real.dtype
    if not _has_few_kets(narrow):
        return spectra.trace_of_root(_matrices(wide), spectra.factor(_matrices(narrow))).square().to(dtype)
    kets, weights = narrow._terms()
    roots = _roots(weights.double()).unsqueeze(-2)
    if wide.num_kets is None:
        return spectra.trace_of_root(wide._matrices(), pure.unit_kets(_double(kets)).mT * roots).square().to(dtype)
    wide_kets, wide_weights = wide._terms()
    inner = _inner(wide_kets, kets) * roots
    return spectra.trace_of_root(inner.mH @ (wide_weights.unsqueeze(-1) * inner)).square().to(dtype)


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
    first, second, dtype = rho.num_kets, sigma.num_kets, rho._held.real.dtype
    if first is None or second is None or not known(first + second < rho.shape[-1]):
        difference = _matrices(rho) - _matrices(sigma)
        return (spectra.spectral_sum("trace_norm", difference) / 2).to(dtype)
    (ours, added), (theirs, subtracted) = rho.to(torch.float64)._terms(), sigma.to(torch.float64)._terms()
    weights = torch.cat([expand(added, batch, 1), -expand(subtracted, batch, 1)], -1)
    # The Gram matrix is made in blocks, so that kets which broadcast are not copied.
    across = _inner(ours, theirs)
    top = torch.cat([expand(_inner(ours, ours), batch, 2), across], -1)
    bottom = torch.cat([across.mH, expand(_inner(theirs, theirs), batch, 2)], -1)
    coordinates = spectra.factor(torch.cat([top, bottom], -2))
    difference = coordinates.mH @ (weights.unsqueeze(-1) * coordinates)
    distance = spectra.spectral_sum("trace_norm", difference) / 2
    # Between equal states only rounding is left, whose signs would steer the gradient.
    noise = 16 * (first + second) * spectra.EPSILON * weights.detach().abs().sum(-1)
    return torch.where(distance <= noise, 0, distance).to(dtype)
