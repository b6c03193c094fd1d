"""Layers that combine the tokens of a sequence into one state."""

from torch import Tensor, nn

from qlayers.functional import mix, superpose
from qlayers.functional.kets import Weights
from qlayers.functional.mixing import Window, checked_window
from qlayers.runtime.entry import entry
from qlayers.states import DensityMatrix, Pure, State


class Superposition(nn.Module):
    """Superpose tokens `[..., L, D]` into unit(Σ_l w_l · unit(ψ_l)), `[..., D]`. See `functional.superpose`.

    Example:
        >>> import torch
        >>> Superposition()(torch.randn(4, 10, 8), torch.randn(4, 10, 8), weights="norm").shape
        torch.Size([4, 8])
    """

    @entry
    def forward(
        self,
        amplitude: Pure,
        phase: Tensor | None = None,
        weights: Weights = None,
        mask: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
    ) -> Tensor:
        return superpose(amplitude, phase, weights, mask, offsets=offsets)


class Mixture(nn.Module):
    """Mix tokens `[..., L, D]` into Σ_l w_l ψ_l ψ_l† of trace one, `[..., D, D]`. See `functional.mix`.

    Args:
        window: n for one mixture of n tokens at each position, `[..., L, D, D]`, or W lengths for `[..., L, W, D, D]`.

    Example:
        >>> import torch
        >>> Mixture()(torch.randn(4, 10, 8)).shape, Mixture(window=3)(torch.randn(4, 10, 8)).shape
        (torch.Size([4, 8, 8]), torch.Size([4, 10, 8, 8]))
    """

    def __init__(self, window: Window = None) -> None:
        super().__init__()
        self.window = None if window is None else checked_window(window)

    @entry
    def forward(
        self, states: State, weights: Weights = None, mask: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> DensityMatrix:
        return mix(states, weights, mask, self.window, offsets=offsets)

    def extra_repr(self) -> str:
        return "" if self.window is None else f"window={self.window}"
