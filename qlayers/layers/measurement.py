"""Learned measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.functional import expectation
from qlayers.functional.measuring import checked_max_over, measured, vectors_link
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import (
    Device,
    damped,
    from_pairs,
    isometry,
    offset_of,
    pairs,
    shortest_row,
    start_gaussian,
    start_offset,
    to_pairs,
)
from qlayers.planning import readers
from qlayers.planning.chain.bases import KetSum, LearnedKets, Outcomes
from qlayers.planning.chain.link import POSITIVE, TRUE, Link
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import expand
from qlayers.states import DensityMatrix, ProductState, State, pure
from qlayers.states.pure import unit_kets, widened


class Measurement(Learned):
    """Measure states along G learned vectors: p_g = ⟨v_g|ρ|v_g⟩, `[..., G]`.

    `forward` takes a state and, as keywords, the `max_over` and `log` of `functional.measure`.

    Args:
        dim: D, or a tuple (D1, D2, ...) for product vectors v_g = a_g ⊗ b_g ⊗ ..., which measure a `ProductState`
            factor by factor.
        num_operators: G. The parameter `.weight`, `[G, D, 2]`, holds the vectors' real and imaginary parts; for
            products it is `[G, D1 + D2 + ..., 2]`, the factors side by side.
        orthonormal: keep the vectors orthonormal, so that with G = D the p_g sum to one. The parameter is then
            `.offset`. With a tuple `dim`, each factor has a basis, `[D1, D1, 2]` and so on, flattened and joined in
            `.offset`, and the vectors are the first G products of those bases in the order of `torch.kron`.
        scaled: return D p_g, which is about one. The p_g themselves are about 1/D, too small for the layers that
            follow to learn from, and for the running variance of a batch norm.

    Example:
        >>> Measurement(8, 20)(torch.randn(4, 8)).shape
        torch.Size([4, 20])
        >>> round(Measurement(8, 8, orthonormal=True)(torch.randn(8)).sum().item(), 4)
        1.0
    """

    def __init__(
        self,
        dim: int | Sequence[int],
        num_operators: int,
        orthonormal: bool = False,
        *,
        scaled: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim: int | tuple[int, ...]
        if isinstance(dim, (tuple, list)):
            self.dim = self.dims = tuple(checks.size("each entry of dim", size) for size in dim)
            if not dim:
                raise ValueError("dim is empty; give the dimension of each factor")
        else:
            self.dim = checks.size("dim", dim)
            self.dims = (self.dim,)
        self.num_operators = checks.size("num_operators", num_operators)
        self.orthonormal, self.scaled = orthonormal, scaled
        if not orthonormal:
            self.weight = pairs(num_operators, sum(self.dims), device=device, dtype=dtype)
        elif num_operators > math.prod(self.dims):
            raise ValueError(
                f"num_operators must be at most {math.prod(self.dims)}, the dimension, for orthonormal vectors, got "
                f"{num_operators}; for more outcomes that sum to one use POVM"
            )
        else:
            shape = (num_operators, *self.dims) if len(self.dims) == 1 else (sum(size**2 for size in self.dims),)
            self.offset = pairs(*shape, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at complex Gaussian vectors of norm about one. Real ones would give zero phases no gradient."""
        if self.orthonormal:
            start_offset(self.offset, max(self.dims))
        else:
            start_gaussian(self.weight, sum(self.dims) // len(self.dims))

    @classmethod
    def from_vectors(
        cls, vectors: Tensor | ProductState, orthonormal: bool = False, *, scaled: bool = False
    ) -> Measurement:
        """Start at a copy of the given kets `[G, D]`, scaled to length one. A `ProductState` gives product vectors."""
        state = pure.as_vectors("vectors", vectors, "[G, D]", 2)
        if len(state.shape) != 2:
            raise ValueError(f"vectors must have the shape [G, D], got {list(state.shape)}; give one vector a row")
        count, dim = state.shape
        if isinstance(state, ProductState):
            if orthonormal:
                raise ValueError("orthonormal vectors start from a tensor [G, D]; pass vectors.to_dense()")
            layer = cls(state.dims, count, scaled=scaled, device="meta")
            layer.weight = to_pairs(torch.cat([expand(unit_kets(factor), (count,), 1) for factor in state.factors], 1))
            return layer
        layer = cls(dim, count, orthonormal, scaled=scaled, device="meta")
        if orthonormal:
            layer.offset = to_pairs(offset_of(unit_kets(state).mT, "vectors must be orthogonal to each other").mT)
        else:
            layer.weight = to_pairs(unit_kets(state))
        return layer

    def _raw_vectors(self) -> Tensor | ProductState:
        return self._once("vectors", self._make_vectors)

    def _make_vectors(self) -> Tensor | ProductState:
        if not self.orthonormal:
            weight = self.weight
            pieces = [weight] if len(self.dims) == 1 else weight.split(self.dims, 1)
            return pure.product_of([from_pairs(damped(self, piece, 2)) for piece in pieces])
        offset = self.offset
        if len(self.dims) == 1:
            return isometry(offset, transposed=True)
        rows, factors = torch.arange(self.num_operators, device=offset.device), []
        for position, block in enumerate(offset.split([size**2 for size in self.dims])):
            size, stride = self.dims[position], math.prod(self.dims[position + 1 :])
            factors.append(
                isometry(block.view(size, size, 2), transposed=True).index_select(0, rows // min(stride, 2**62) % size)
            )
        return ProductState(tuple(factors))

    @property
    def vectors(self) -> Tensor:
        """The unit complex vectors, `[G, D]`. For products that is `[G, D1 * D2 * ...]`; see also `factors`."""
        return unit_kets(self._raw_vectors())

    @property
    def factors(self) -> tuple[Tensor, ...]:
        """The unit complex factors of the vectors, `[G, D1]`, `[G, D2]` and so on."""
        raw = self._raw_vectors()
        return tuple([unit_kets(factor) for factor in (raw.factors if isinstance(raw, ProductState) else (raw,))])

    def _operators(self, parameter: Tensor) -> Link:
        if self.orthonormal or self._memo is not None:
            return vectors_link(self._raw_vectors())
        if parameter.ndim != 3 or parameter.shape[1:] != (sum(self.dims), 2):
            raise ValueError(f"weight must have the shape [G, {sum(self.dims)}, 2], got {list(parameter.shape)}")
        return LearnedKets(widened(parameter), self.dims, shortest_row(self, parameter))

    def _of_table(self, table: DensityMatrix) -> Outcomes:
        return Outcomes(measured(table, vectors_link(self._raw_vectors()), None, False, False), TRUE)

    @entry
    def forward(self, state: State, *, max_over: Tensor | None = None, log: bool = False) -> Tensor:
        memo = self._memo
        if memo is None or (outcomes := self._outcomes(state, self.num_operators, self._of_table)) is None:
            parameter = self.offset if self.orthonormal else self.weight
            found, dtype = measured(state, self._operators(parameter), max_over, self.scaled, log), parameter.dtype
        else:
            link = state._intact()._chain  # type: ignore[union-attr]
            over = None if max_over is None else checked_max_over(max_over, link)
            found, dtype = readers.read(link, outcomes, over, self.scaled, log), memo.dtype
        return found if found.dtype is dtype else found.to(dtype)

    def extra_repr(self) -> str:
        options = "".join(f", {name}=True" for name in ("orthonormal", "scaled") if getattr(self, name))
        return f"{self.dim}, {self.num_operators}{options}"


class POVM(Learned):
    """Measure states with K learned effects E_k = M_k† M_k that sum to the identity: p_k = tr(ρ E_k), `[..., K]`.

    The p_k are not negative and sum to the trace of the state. The M_k, stacked into one matrix, come from applying
    Gram-Schmidt to the columns of `.offset` plus a fixed origin, as the page on checkpoints describes.

    Args:
        dim: D.
        num_effects: K.
        rank: R, the most that an effect's rank can be; D by default, and at least D / K. The parameter `.offset` is
            `[K, R, D, 2]`.

    Example:
        >>> round(POVM(8, num_effects=3)(torch.randn(8)).sum().item(), 4)
        1.0
    """

    def __init__(
        self,
        dim: int,
        num_effects: int,
        rank: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.num_effects = checks.size("dim", dim), checks.size("num_effects", num_effects)
        self.rank = dim if rank is None else checks.size("rank", rank)
        if num_effects * self.rank < dim:
            raise ValueError(
                f"num_effects * rank must be at least dim for effects that sum to the identity, got {num_effects} * "
                f"{self.rank} < {dim}; raise one of them"
            )
        self.offset = pairs(num_effects, self.rank, dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at random effects, which at full rank are near I / K."""
        start_offset(self.offset, self.num_effects * self.rank)

    def _effects(self) -> DensityMatrix:
        return DensityMatrix(KetSum(isometry(self.offset).conj(), None, 1, POSITIVE, False))

    def _probabilities(self, state: State) -> Tensor:
        return expectation(state, self._if_frozen("effects", lambda: self._effects().materialize()) or self._effects())

    def _of_table(self, table: DensityMatrix) -> Outcomes:
        return Outcomes(self._probabilities(table), POSITIVE)

    @property
    def effects(self) -> Tensor:
        """The positive complex effects, `[K, D, D]`."""
        return self._for_caller(self._once("matrices", lambda: self._effects().to_dense()))

    @entry
    def forward(self, state: State) -> Tensor:
        outcomes = self._outcomes(state, self.num_effects, self._of_table)
        if outcomes is None or not isinstance(state, DensityMatrix):
            return self._probabilities(state).to(self.offset.dtype)
        return readers.read(state._intact()._chain, outcomes, None, False, False).to(self.offset.dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.num_effects}{'' if self.rank == self.dim else f', rank={self.rank}'}"
