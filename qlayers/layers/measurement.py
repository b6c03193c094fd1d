"""Learned measurements."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qlayers import checks
from qlayers.functional import measure, unit
from qlayers.states import State, as_complex


def from_pairs(parameter: Tensor) -> Tensor:
    """Read a parameter `[..., 2]` of real and imaginary parts as a complex tensor, in at least single precision."""
    if parameter.dtype not in (torch.float32, torch.float64):
        parameter = parameter.float()
    return torch.view_as_complex(parameter.contiguous())


class Measurement(nn.Module):
    """Measure states along G learned vectors: p_g = ⟨v_g|ρ|v_g⟩, `[..., G]`. See `functional.measure`.

    The p_g are about 1/D, so put a normalisation such as `nn.BatchNorm1d` before a dense layer.

    Args:
        dim: D.
        num_operators: G. The parameter `.weight`, `[G, D, 2]`, holds the vectors' real and imaginary parts.

    Example:
        >>> Measurement(8, 20)(torch.randn(4, 8)).shape
        torch.Size([4, 20])
    """

    def __init__(
        self,
        dim: int,
        num_operators: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = checks.size("dim", dim)
        self.num_operators = checks.size("num_operators", num_operators)
        dtype = checks.parameter_dtype(dtype)
        self.weight = nn.Parameter(torch.empty(num_operators, dim, 2, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at complex Gaussian vectors of norm about one. Real ones would give zero phases no gradient."""
        nn.init.normal_(self.weight, std=max(2 * self.dim, 1) ** -0.5)

    @classmethod
    def from_vectors(cls, vectors: Tensor) -> Measurement:
        """Start at a copy of the given kets `[G, D]`, scaled to length one."""
        if checks.numbers("vectors", vectors, "[G, D]", 2).ndim != 2:
            raise ValueError(f"vectors must have the shape [G, D], got {list(vectors.shape)}; give one vector a row")
        layer = cls(vectors.shape[1], vectors.shape[0], device="meta")
        layer.weight = nn.Parameter(torch.view_as_real(unit(as_complex(vectors.detach()))).clone())
        return layer

    @property
    def vectors(self) -> Tensor:
        """The unit complex vectors, `[G, D]`."""
        return unit(from_pairs(self.weight))

    def forward(self, state: State) -> Tensor:
        weight = self.weight
        return measure(state, from_pairs(weight)).to(weight.dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.num_operators}"
