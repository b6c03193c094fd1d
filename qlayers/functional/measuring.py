"""The Born rule."""

from torch import Tensor

from qlayers import autograd, checks
from qlayers.backends.operations import Operands
from qlayers.functional.kets import unit
from qlayers.states import DensityMatrix, ProductState, State, as_complex


def _checked_vectors(vectors: Tensor | ProductState, dim: int, held: Tensor) -> Tensor:
    if isinstance(vectors, ProductState):
        vectors = vectors.to_dense()
    checks.numbers("vectors", vectors, "[G, D]", 2)
    if vectors.ndim != 2 or vectors.shape[1] != dim:
        paired = vectors.ndim == 3 and vectors.shape[-1] == 2 and not vectors.is_complex()
        cure = "call torch.view_as_complex on real pairs" if paired else "give one vector in each row"
        raise ValueError(
            f"vectors must have the shape [G, {dim}] to measure a state of dimension {dim}, "
            f"got {list(vectors.shape)}; {cure}"
        )
    checks.compatible("vectors", vectors, "state", held)
    return as_complex(vectors)


def measure(state: State, vectors: Tensor | ProductState) -> Tensor:
    """Measure states along many vectors: p_g = ⟨v_g|ρ|v_g⟩ with v_g = unit(vectors[g]).

    For a ket that is |⟨v_g|unit(ψ)⟩|². The p_g sum to one only if the vectors are an orthonormal basis.

    Args:
        state: kets `[..., D]`, a `ProductState` or a `DensityMatrix` `[..., D, D]`. A bare tensor always means kets.
        vectors: complex or real `[G, D]`.

    Returns:
        Real `[..., G]`.

    Example:
        >>> import torch
        >>> measure(torch.tensor([1, 1j]), torch.tensor([[1, 1j], [1, -1j], [1, 0]]))
        tensor([1.0000, 0.0000, 0.5000])
    """
    if isinstance(state, DensityMatrix):
        held = state._held
        vectors = _checked_vectors(vectors, held.shape[-1], held)
        family = "measure_mixture" if state.matrix is None else "measure_matrix"
        return autograd.run(family, Operands(held, None, None, state.weights, state.mask, vectors), state.weighting)
    if isinstance(state, ProductState):
        *leading, last = state.factors
        if not leading:
            return measure(last, vectors)
        vectors = _checked_vectors(vectors, state.shape[-1], last)
        first = leading[0] if len(leading) == 1 else ProductState(tuple(map(unit, leading))).to_dense()
        return autograd.run("pair", Operands(first, last, vectors=vectors))
    kets = as_complex(checks.numbers("state", state, "[..., D]", 1))
    vectors = _checked_vectors(vectors, kets.shape[-1], kets)
    return autograd.run("measure_mixture", Operands(kets.unsqueeze(-2), vectors=vectors), "trace")
