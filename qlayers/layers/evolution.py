"""Learned evolutions: state → state."""

from __future__ import annotations

import torch
from torch import Tensor

from qlayers.functional.evolution import mapped
from qlayers.functional.lindblad import check_steps, step_operators, take_steps
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import (
    Device,
    from_pairs,
    isometry,
    offset_of,
    pairs,
    start_gaussian,
    start_offset,
    to_pairs,
)
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import hermitian_part
from qlayers.states import DensityMatrix, State


class Unitary(Learned):
    """Evolve states by a learned unitary: Uψ or UρU†. See `functional.evolve`.

    U is Gram-Schmidt on the columns of I + `.offset`, a parameter `[D, D, 2]`, so it is unitary under any optimiser. In
    a loop over time, read `.matrix` once and call `evolve`.

    Example:
        >>> Unitary(8)(torch.randn(4, 8)).shape
        torch.Size([4, 8])
    """

    def __init__(self, dim: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.dim = checks.size("dim", dim)
        self.offset = pairs(dim, dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at a random unitary near the identity."""
        start_offset(self.offset, self.dim)

    @classmethod
    def from_matrix(cls, unitary: Tensor) -> Unitary:
        """Start at a copy of a unitary `[D, D]`."""
        if checks.numbers("unitary", unitary, "[D, D]", 2).ndim != 2 or unitary.shape[0] != unitary.shape[1]:
            raise ValueError(f"unitary must have the shape [D, D], got {list(unitary.shape)}")
        layer = cls(unitary.shape[0], device="meta")
        layer.offset = to_pairs(offset_of(unitary, "unitary must satisfy U†U = I; pass torch.linalg.qr(matrix).Q"))
        return layer

    @property
    def matrix(self) -> Tensor:
        """The complex unitary, `[D, D]`."""
        return self._for_caller(self._matrix())

    def _matrix(self) -> Tensor:
        return self._once("matrix", lambda: isometry(self.offset))

    @entry
    def forward(self, state: State) -> Tensor | DensityMatrix:
        return mapped(state, self._matrix(), True, learned=True)

    def extra_repr(self) -> str:
        return f"{self.dim}"


class Channel(Learned):
    """Apply a learned channel ρ → Σ_k K_k ρ K_k† with Σ_k K_k† K_k = I. See `functional.apply_channel`.

    Args:
        dim_in: D, the dimension of the input.
        dim_out: D_out, that of the `DensityMatrix` that comes out.
        num_kraus: K, at least D / D_out. The parameter `.offset` is `[K, D_out, D, 2]`.

    Example:
        >>> Channel(8, 4, num_kraus=3)(torch.randn(5, 8))
        DensityMatrix(shape=[5, 4, 4], 3 kets, dtype=torch.complex64, device=cpu)
    """

    def __init__(
        self, dim_in: int, dim_out: int, num_kraus: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.dim_in, self.dim_out = checks.size("dim_in", dim_in), checks.size("dim_out", dim_out)
        self.num_kraus = checks.size("num_kraus", num_kraus)
        if num_kraus * dim_out < dim_in:
            raise ValueError(
                f"num_kraus * dim_out must be at least dim_in to keep the trace, got {num_kraus} * {dim_out} < "
                f"{dim_in}; raise num_kraus"
            )
        self.offset = pairs(num_kraus, dim_out, dim_in, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at a random channel, which is near the identity if the dimensions are equal."""
        start_offset(self.offset, self.num_kraus * self.dim_out)

    @classmethod
    def from_kraus(cls, kraus: Tensor) -> Channel:
        """Start at a copy of Kraus operators `[K, D_out, D]` that keep the trace."""
        if checks.numbers("kraus", kraus, "[K, D_out, D]", 3).ndim != 3:
            raise ValueError(f"kraus must have the shape [K, D_out, D], got {list(kraus.shape)}")
        layer = cls(kraus.shape[2], kraus.shape[1], kraus.shape[0], device="meta")
        offset = offset_of(kraus.flatten(0, 1), "kraus must satisfy Σ K†K = I; for other operators use apply_channel")
        layer.offset = to_pairs(offset.reshape(kraus.shape))
        return layer

    @property
    def kraus(self) -> Tensor:
        """The complex Kraus operators, `[K, D_out, D]`."""
        return self._for_caller(self._kraus())

    def _kraus(self) -> Tensor:
        return self._once("kraus", lambda: isometry(self.offset))

    @entry
    def forward(self, state: State) -> DensityMatrix:
        return mapped(state, self._kraus(), False, learned=True)

    def extra_repr(self) -> str:
        return f"{self.dim_in}, {self.dim_out}, {self.num_kraus}"


class Lindblad(Learned):
    """Evolve states by a Lindblad equation with a learned Hamiltonian and jumps. See `functional.lindblad_step`.

    The map is completely positive and keeps the trace for any parameters and step size.

    Args:
        dim: D. The Hamiltonian is the Hermitian part of the parameter `.hamiltonian_weight`, `[D, D, 2]`,
            whose last axis holds real and imaginary parts.
        num_jumps: J. The parameter `.jump_weight` is `[J, D, D, 2]`.
        step_size: the time that one step covers.
        steps: how many a call takes.

    Example:
        >>> round(Lindblad(8, num_jumps=2)(torch.randn(8)).trace().item(), 4)
        1.0
    """

    def __init__(
        self,
        dim: int,
        num_jumps: int,
        step_size: float = 0.1,
        steps: int = 1,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.num_jumps = checks.size("dim", dim), checks.size("num_jumps", num_jumps)
        check_steps(step_size, steps)
        self.step_size, self.steps = step_size, steps
        self.hamiltonian_weight = pairs(dim, dim, device=device, dtype=dtype)
        self.jump_weight = pairs(num_jumps, dim, dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at Gaussian operators with energies and a total rate of about one. Zero jumps would get no gradient."""
        start_gaussian(self.hamiltonian_weight, self.dim)
        start_gaussian(self.jump_weight, self.num_jumps * self.dim)

    @property
    def hamiltonian(self) -> Tensor:
        """The Hermitian H, `[D, D]`."""
        return hermitian_part(from_pairs(self.hamiltonian_weight))

    @property
    def jumps(self) -> Tensor:
        """The complex jump operators, `[J, D, D]`."""
        return from_pairs(self.jump_weight)

    @entry
    def forward(self, state: State) -> DensityMatrix:
        size = self.step_size

        def operators() -> tuple[Tensor, Tensor]:
            return step_operators(from_pairs(self.hamiltonian_weight), self.jumps, size)

        check_steps(size, self.steps)
        frozen = self._if_frozen(size, operators)
        # The jumps of a subclass may depend on more than the parameter.
        sources = self.hamiltonian_weight, self.jump_weight if type(self).jumps is Lindblad.jumps else self.jumps
        return take_steps(state, sources, size, operators if frozen is None else lambda: frozen, self.steps)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.num_jumps}, step_size={self.step_size}, steps={self.steps}"
