"""The Born rule."""

from torch import Tensor

from qlayers.runtime import checks
from qlayers.runtime.tensors import expand
from qlayers.states import DensityMatrix, ProductState, Pure, State, born, pure
from qlayers.states.density import as_state


def _checked_vectors(vectors: Pure, state: State) -> Tensor | ProductState:
    checked = pure.as_vectors("vectors", vectors, "[G, D]", 2)
    shape, dim = checked.shape, state.shape[-1] if isinstance(state, Tensor) else state._dim
    if len(shape) != 2 or shape[1] != dim:
        paired = len(shape) == 3 and shape[-1] == 2 and not vectors.dtype.is_complex
        cure = "call torch.view_as_complex on real pairs" if paired else "give one vector in each row"
        raise ValueError(
            f"vectors must have the shape [G, {dim}] to measure a state of dimension {dim}, got {list(shape)}; {cure}"
        )
    checks.compatible("vectors", pure.held(checked), "state", pure.held(state))
    if isinstance(checked, Tensor):
        return checked
    if isinstance(checked, ProductState):
        return pure.product_of([expand(factor, checked.batch_shape, 1) for factor in checked.factors])
    return checked.to_dense()


def measure(state: State, vectors: Pure) -> Tensor:
    """Measure states along many vectors: p_g = ⟨v_g|ρ|v_g⟩ with v_g = unit(vectors[g]).

    For a ket that is |⟨v_g|unit(ψ)⟩|². The p_g sum to one only if the vectors are an orthonormal basis.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`. A bare tensor always means kets.
        vectors: complex or real `[G, D]`, or a `ProductState` of that shape, which measures products factor by factor.

    Returns:
        Real `[..., G]`.

    Example:
        >>> import torch
        >>> measure(torch.tensor([1, 1j]), torch.tensor([[1, 1j], [1, -1j], [1, 0]]))
        tensor([1.0000, 0.0000, 0.5000])
    """
    state = as_state("state", state)
    checked = _checked_vectors(vectors, state)
    return state._measure(checked) if isinstance(state, DensityMatrix) else born.measure_pure(state, checked)
