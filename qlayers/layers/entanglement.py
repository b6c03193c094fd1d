"""Learned entanglement of two subsystems."""

import torch
from torch import Tensor

from qlayers.functional import entangle
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import Device, damped, from_pairs, pairs, start_gaussian
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.states import EntangledState, Pure


class Entanglement(Learned):
    """Join kets `[..., D1]` and `[..., D2]` into unit(gate ⊙ x⊗y) with a learned gate. See `functional.entangle`.

    Args:
        dim_a: D1.
        dim_b: D2. The parameter `.weight`, `[D1, D2, 2]`, holds the gate's real and imaginary parts.

    Example:
        >>> Entanglement(3, 5)(torch.randn(4, 3), torch.randn(4, 5))
        EntangledState(shape=[4, 15], dims=(3, 5), dtype=torch.complex64, device=cpu)
    """

    def __init__(self, dim_a: int, dim_b: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.dim_a, self.dim_b = checks.size("dim_a", dim_a), checks.size("dim_b", dim_b)
        self.weight = pairs(dim_a, dim_b, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at a complex Gaussian gate, which has full rank, with rows of norm about one."""
        start_gaussian(self.weight, self.dim_b)

    @property
    def gate(self) -> Tensor:
        """The complex gate, `[D1, D2]`."""
        return self._for_caller(self._gate())

    def _gate(self) -> Tensor:
        return self._once("gate", lambda: from_pairs(damped(self, self.weight, 3)))

    @entry
    def forward(self, x: Pure, y: Pure) -> EntangledState:
        return entangle(x, y, self._gate().clone())  # FSDP warns of a view among a layer's outputs

    def extra_repr(self) -> str:
        return f"{self.dim_a}, {self.dim_b}"
