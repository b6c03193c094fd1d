"""What the pooled forms share: base states, and a linear pooling of them.

Whatever is linear in the state can read each base state once, and pool the results.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime.tensors import known, parts
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState
from qlayers.states.weighted import from_rows


@dataclass(eq=False, repr=False, init=False)
class Pooled(DensityMatrix):
    """A form gives `batch_shape`, `_pool`, `_is_a_mean`, `_map` and, with `num_kets`, `_rows`."""

    base: DensityMatrix

    def _pool(self, values: Tensor, bounded: bool = False) -> Tensor:
        """Pool real values `[..., F]` of the base states. If `bounded`, the result must not pass one."""
        raise NotImplementedError

    @property
    def _is_a_mean(self) -> bool:
        """Whether each state's coefficients are known to be positive and sum to one, or to be all zero."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.batch_shape, self._dim, self._dim))

    @property
    def _dim(self) -> int:
        return self.base._dim

    @property
    def _held(self) -> Tensor:
        return self.base._held

    def _label(self) -> str:
        return "pooled" if self.num_kets is None else f"{super()._label()}, pooled"

    def _needed(self) -> Pooled:
        """The same state, rid of base states that it does not pool if they are many."""
        return self

    def _has_few_bases(self) -> bool:
        """Whether something as large as a matrix may be made for each base state."""
        return self.base.num_kets is None or known(math.prod(self.base.batch_shape) <= 2 * math.prod(self.batch_shape))

    def _read_bases(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        state = self._needed()
        return state._pool(state.base._read(reader))

    def _read_sets(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        return reader(self._unpooled())

    def _read(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        return self._read_bases(reader) if self._has_few_bases() else self._read_sets(reader)

    def _transform(self, linear_map: Callable[[DensityMatrix], DensityMatrix], keeps_rank: bool) -> DensityMatrix:
        if not (keeps_rank or self._has_few_bases()):
            return linear_map(self._unpooled())
        state = self._needed()._kept()
        return dataclasses.replace(state, base=state.base._transform(linear_map, keeps_rank))

    def _kept(self) -> Pooled:
        return self if torch.is_grad_enabled() or torch.jit.is_tracing() else self.detach()

    def _unpooled(self) -> DensityMatrix:
        return Dense(self._to_dense()) if self.num_kets is None else from_rows(*self._rows())

    def _to_dense(self) -> Tensor:
        count, dim = self.num_kets, self._dim
        if count is not None and not known(count > dim):
            return self._unpooled()._to_dense()
        summed = self._read(lambda states: parts(states._to_dense()).flatten(-3))
        return torch.view_as_complex(summed.unflatten(-1, (dim, dim, 2)).contiguous())

    def _packed(self) -> Tensor:
        return self._read(lambda states: states._packed().flatten(-2)).unflatten(-1, (self._dim, self._dim))

    def _trace(self) -> Tensor:
        return self._read_bases(lambda states: states._trace().unsqueeze(-1)).squeeze(-1)

    @property
    def _is_true(self) -> bool:
        return self._is_a_mean and self.base._is_true

    def _pool_outcomes(self, outcomes: Tensor) -> Tensor:
        return self._pool(outcomes, True) if self._is_true else confine(self._pool(outcomes), self._size)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        state = self._needed()
        return state._pool_outcomes(state.base._measure(vectors))
