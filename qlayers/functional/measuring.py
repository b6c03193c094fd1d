"""The Born rule."""

from torch import Tensor

from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import expand
from qlayers.states import DensityMatrix, ProductState, Pure, State, born, pure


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


def checked_max_over(max_over: object, state: State) -> Tensor:
    batch = state.shape[:-1] if isinstance(state, Tensor) else state.batch_shape
    axes = checks.tensor("max_over", max_over).ndim
    if not 1 <= axes <= len(batch):
        raise ValueError(
            f"max_over must be a mask over the first of the state's batch axes {list(batch)}, got {axes} axes"
        )
    mask = checks.mask(max_over, tuple(batch[:axes]), pure.held(state), "max_over")
    assert mask is not None
    return mask


@entry
def measure(state: State, vectors: Pure, *, max_over: Tensor | None = None) -> Tensor:
    """Measure states along many vectors: p_g = ⟨v_g|ρ|v_g⟩ with v_g = unit(vectors[g]).

    For a ket that is |⟨v_g|unit(ψ)⟩|². The p_g sum to one only if the vectors are an orthonormal basis.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`. A bare tensor always means kets.
        vectors: complex or real `[G, D]`, or a `ProductState` of that shape, which measures products factor by factor.
        max_over: a mask over the state's first batch axes, such as `[B, L]` for states `[B, L, ...]`. The result is
            then the largest probability along the mask's last axis, as by `masked_max`.

    Returns:
        Real `[..., G]`; with `max_over`, that axis is gone.

    Example:
        >>> import torch
        >>> measure(torch.tensor([1, 1j]), torch.tensor([[1, 1j], [1, -1j], [1, 0]]))
        tensor([1.0000, 0.0000, 0.5000])
        >>> measure(torch.randn(4, 10, 8), torch.randn(5, 8), max_over=torch.ones(4, 10, dtype=torch.bool)).shape
        torch.Size([4, 5])
    """
    state = state._intact() if isinstance(state, DensityMatrix) else pure.as_tokens("state", state, "[..., D]", 1)
    checked = _checked_vectors(vectors, state)
    if max_over is not None:
        over = checked_max_over(max_over, state)
        if isinstance(state, DensityMatrix):
            return state._measure_largest(checked, over)
        return born.measure_largest(state, checked, over)
    return state._measure(checked) if isinstance(state, DensityMatrix) else born.measure_pure(state, checked)
