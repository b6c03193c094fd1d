"""The form of sets that each pick equally many base states: rows of a table, or sliding windows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qlayers.ops import formulas
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.ops.pool.pool import POOL
from qlayers.ops.pool.pool_max import POOL_MAX
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import broadcast, expand, may_hold
from qlayers.states import pure
from qlayers.states.batched import Mapper, in_precision_of, keep, reach, register_state
from qlayers.states.picking import Picking, flat, take
from qlayers.states.pure import ProductState, Pure


@register_state
@dataclass(eq=False, repr=False)
class Picked(Picking):
    """The picks are `[..., K]`."""

    @property
    def batch_shape(self) -> torch.Size:
        return self.picks.shape[:-1]

    @property
    def num_kets(self) -> int | None:
        each = self.base.num_kets
        return None if each is None else each * self.picks.shape[-1]

    def _map(self, function: Mapper) -> Picked:
        return self._map_with(function, 1)

    def _map_batch(self, function: Callable[[Tensor, int], Tensor]) -> Any:
        if len(self.base.batch_shape) > 1:
            return self._unpooled()._map_batch(function)
        weights = None if self.weights is None else function(self.weights, 1)
        state = dataclasses.replace(self, picks=function(self.picks, 1), weights=weights)
        return state if self.base._is_table else state._without_unpicked()

    def __getitem__(self, index: Any) -> Any:
        index, lead = self._checked_index(index), self.base.batch_shape[:-1]
        if not lead or reach(index) > len(lead) or any([item is Ellipsis for item in index]):
            return super().__getitem__(index)
        if lead != self.batch_shape[: len(lead)]:
            return super().__getitem__(index)
        weights, sizes = [None if x is None else x[index] for x in (self.weights, self.sizes)]
        return keep(Picked(self.base[index], self.picks[index], weights, sizes, self.weighting))

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        return self._intact()._unpooled().unbind(dim)

    def _pool(self, values: Tensor, bounded: bool = False) -> Tensor:
        return run_in_any_precision(POOL, *self._operands(values), self.weighting, bounded)

    def _shares(self) -> Tensor:
        norms = self._token_norms()
        weights = None if self.weights is None else in_precision_of(norms, self.weights)
        return formulas.coefficients(norms, weights, self.weighting)

    def _rows(self) -> tuple[Pure, Tensor]:
        state = self._needed()
        (rows, weights), picks = state.base._rows(), state._flat_picks()
        rows = pure.map_factors(rows, lambda x: take(flat(expand(x, weights.shape, 1), 2), picks).flatten(-3, -2))
        return rows, (take(flat(weights, 1), picks) * state._shares().unsqueeze(-1)).flatten(-2)

    def _scaled(self, factor: Tensor) -> Picked:
        state, batch = self._kept(), broadcast("the factor and the state", factor.shape, self.batch_shape)
        assert isinstance(state, Picked)
        sizes = None if state.sizes is None else state.sizes.detach()
        return Picked(state.base, expand(state.picks, batch, 1), state._shares() * factor[..., None], sizes)

    def _cleared(self, mask: Tensor) -> Picked:
        return dataclasses.replace(self, picks=torch.where(mask.unsqueeze(-1), self.picks, -1))

    def _pool_largest(self, outcomes: Tensor, over: Tensor) -> Tensor:
        values, sizes, picks, weights = self._operands(outcomes)
        rest, true = picks.shape[over.ndim : -1], self._is_true
        shape = *over.shape, math.prod(rest), picks.shape[-1]
        weights = None if weights is None else weights.reshape(shape)
        found = run_in_any_precision(POOL_MAX, values, sizes, picks.reshape(shape), weights, over, self.weighting, true)
        if not true:
            found = confine(found, lambda: formulas.maximum(self.detach()._trace().reshape(shape[:-1]), over))
        return found.view(*over.shape[:-1], *rest, found.shape[-1])

    def _measure_largest(self, vectors: Tensor | ProductState, over: Tensor) -> Tensor:
        state = self._needed()
        base = state.base
        if not base._is_table and (state.sizes is None or may_hold(~state.sizes.isfinite())):
            base = base._cleared(state._read_under(over))  # or a NaN that loses would reach the vectors' gradient
        return state._pool_largest(base._measure(vectors), over)

    def _read_under(self, over: Tensor) -> Tensor:
        """Which base states are picked where a mask over the first batch axes is true."""
        picks = torch.where(over[(..., *[None] * (self.picks.ndim - over.ndim))], self._flat_picks(), -1)
        read = over.new_zeros(math.prod(self.base.batch_shape) + 1).index_fill(0, picks.flatten().long() + 1, True)
        return read[1:].view(self.base.batch_shape)
