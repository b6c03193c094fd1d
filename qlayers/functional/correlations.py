"""How strongly the two halves of a state, pure or mixed, are correlated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.functional import factoring
from qlayers.functional.entropies import entanglement_entropy, entropy, two_dims, zeros_if_separate
from qlayers.functional.factoring import solved
from qlayers.functional.subsystems import partial_trace
from qlayers.ops.spectral.eigh import in_double
from qlayers.ops.spectral.nuclear_norm import NUCLEAR_NORM
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import known, squared_norm, trace_of
from qlayers.states import DensityMatrix, EntangledState, Pure, State, pure
from qlayers.states.arguments import as_state


@entry
@on_cpu_for_mps
def mutual_information(state: State, dims: Sequence[int] | None = None) -> Tensor:
    """The mutual information S(A) + S(B) − S(AB), from 0 for a product state to 2 ln min(D1, D2).

    Args:
        state: a pure state `[..., D1 * D2]`, first subsystem slowest, or a `DensityMatrix` of that dimension.
        dims: (D1, D2); by default those of a pure state that has two factors.

    Returns:
        Real `[...]`, in nats.

    Example:
        >>> from qlayers.functional import mix
        >>> mutual_information(torch.tensor([1.0, 0, 0, 1]), (2, 2))
        tensor(1.3863)
        >>> mutual_information(mix(torch.eye(4)[[0, 3]]), (2, 2))
        tensor(0.6931)
    """
    state = as_state("state", state)
    dims = two_dims(state, dims)
    if not isinstance(state, DensityMatrix):
        return 2 * entanglement_entropy(state, dims)
    found = entropy(partial_trace(state, dims, 0)) + entropy(partial_trace(state, dims, 1)) - entropy(state)
    below, rounding = found.detach().clamp_max(0), rounding_of(found)
    if factoring.Source(state).is_true:
        return found - below
    # The logarithms magnify the rounding of small eigenvalues. With a trace above one, it can be truly negative.
    is_rounding = (below >= -32 * rounding) & (state.trace().detach() <= 1 + 2 * rounding)
    return found - torch.where(is_rounding, below, 0)


def _of_kets(kets: Pure, dims: tuple[int, int]) -> Tensor:
    """With the Schmidt coefficients σ, the partial transpose has the negative eigenvalues −σ_i σ_j for i < j."""
    unit = factoring.whole(factoring.units(kets.to_dense() if isinstance(kets, EntangledState) else kets))
    matrices = unit.unflatten(-1, dims)
    if pure.held(kets).dtype in DOUBLE or max(dims) <= 16:
        total = solved(NUCLEAR_NORM, matrices)
    else:  # a quicker solver, whose squares lose only what single precision does not hold
        total = solved(
            SPECTRAL_SUM, matrices @ matrices.mH if dims[0] <= dims[1] else matrices.mH @ matrices, "power", 0.5
        )
    return (total.square() - squared_norm(unit)) / 2


@entry
@on_cpu_for_mps
def negativity(state: State, dims: Sequence[int] | None = None) -> Tensor:
    """The summed size of the partial transpose's negative eigenvalues: 0 if separable, at most (min(D1, D2) − 1) / 2.

    A pure state is read from the singular values of its ket, and any other from its whole matrix.

    Args:
        state: a pure state `[..., D1 * D2]`, first subsystem slowest, or a `DensityMatrix` of that dimension.
        dims: (D1, D2); by default those of a pure state that has two factors.

    Returns:
        Real `[...]`.

    Example:
        >>> from qlayers.functional import mix
        >>> negativity(torch.tensor([1.0, 0, 0, 1]), (2, 2))
        tensor(0.5000)
        >>> negativity(mix(torch.eye(4)[[0, 3]]), (2, 2))
        tensor(0.)
    """
    state = as_state("state", state)
    dims = two_dims(state, dims)
    if not isinstance(state, DensityMatrix):
        zeros = zeros_if_separate(state, dims)
        found = _of_kets(state, dims) if zeros is None else zeros
    elif (source := factoring.Source(state)).is_true and source.num_kets is not None and known(source.num_kets == 1):
        kets, weights = source.terms()
        found = (_of_kets(kets, dims) * weights).squeeze(-1)
    else:
        blocks = in_double(factoring.matrices(source)).unflatten(-1, dims).unflatten(-3, dims)
        transposed = blocks.transpose(-1, -3).flatten(-2).flatten(-3, -2)
        found = (solved(SPECTRAL_SUM, transposed, "absolute", 1.0) - trace_of(transposed)) / 2
    plain, most = found.detach(), (min(dims) - 1) / 2
    inside = plain.clamp(0, most)
    rounded = (plain < 0) | (plain <= most * (1 + 4 * rounding_of(pure.held(state))))
    return (found + torch.where(rounded, inside - plain, 0)).to(pure.held(state).real.dtype)
