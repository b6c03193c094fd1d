"""Layers that combine the tokens of a sequence into one state."""

from torch import Tensor, nn

from qlayers.functional import mix, superpose
from qlayers.functional.kets import Weights
from qlayers.states import DensityMatrix, ProductState


class Superposition(nn.Module):
    """Superpose tokens `[..., L, D]` into unit(Σ_l w_l · unit(ψ_l)), `[..., D]`. See `functional.superpose`.

    Example:
        >>> import torch
        >>> Superposition()(torch.randn(4, 10, 8), torch.randn(4, 10, 8), weights="norm").shape
        torch.Size([4, 8])
    """

    def forward(
        self, amplitude: Tensor, phase: Tensor | None = None, weights: Weights = None, mask: Tensor | None = None
    ) -> Tensor:
        return superpose(amplitude, phase, weights, mask)


class Mixture(nn.Module):
    """Mix tokens `[..., L, D]` into Σ_l w_l ψ_l ψ_l† of trace one, `[..., D, D]`. See `functional.mix`.

    Example:
        >>> import torch
        >>> Mixture()(torch.randn(4, 10, 8)).shape
        torch.Size([4, 8, 8])
    """

    def forward(
        self, states: Tensor | ProductState, weights: Weights = None, mask: Tensor | None = None
    ) -> DensityMatrix:
        return mix(states, weights, mask)
