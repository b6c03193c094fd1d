"""Mixing kets into density matrices."""

from torch import Tensor

from qlayers import checks
from qlayers.functional.kets import Weights
from qlayers.states import DensityMatrix, ProductState, as_complex

_NEGATIVE = "weights of a mixture must not be negative; for scores or log-weights pass weights.softmax(-1)"


def mix(states: Tensor | ProductState, weights: Weights = None, mask: Tensor | None = None) -> DensityMatrix:
    """Mix tokens into ρ = Σ_l w_l ψ_l ψ_l†, with unit ψ_l, scaled to trace one. Nothing is computed until ρ is used.

    Args:
        states: kets `[..., L, D]`. Zero kets are padding and carry no weight.
        weights: `[..., L]` or `[L]`, not negative; "norm" for the masked softmax of the tokens' norms; None for equal
            weights.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.

    Returns:
        A `DensityMatrix` `[..., D, D]`; zero where there is nothing to mix.

    Example:
        >>> import torch
        >>> mix(torch.eye(2), torch.tensor([3.0, 1.0])).to_dense().real
        tensor([[0.7500, 0.0000],
                [0.0000, 0.2500]])
    """
    if isinstance(states, ProductState):
        states = states.to_dense()
    kets = as_complex(checks.numbers("states", states, "[..., L, D]", 2))
    tokens = kets.shape[:-1]
    mask = checks.mask(mask, tokens, kets)
    checked, weighting = checks.weights(weights, tokens, kets, "trace")
    if checked is not None:
        checks.forbid(checked < 0 if mask is None else (checked < 0) & mask, _NEGATIVE)
    return DensityMatrix(kets, checked, mask, None, weighting)
