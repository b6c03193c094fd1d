"""The form of flat tokens that `offsets` cuts into sets of any sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qlayers.ops.pool.pool import picked
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS, owners, shares_in_segments
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import broadcast, runs_eagerly
from qlayers.states.batched import Mapper, in_precision_of, register_state
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.picked import Picked
from qlayers.states.picking import Picking, take


@register_state
@dataclass(eq=False, repr=False)
class Segmented(Picking):
    """The picks are `[N]`. No shape says how large the largest set is, so `num_kets` is None."""

    offsets: Tensor = field(kw_only=True)  # [B]

    @property
    def batch_shape(self) -> torch.Size:
        return self.offsets.shape

    def _map(self, function: Mapper) -> Segmented:
        return self._map_with(function, None, offsets=function(self.offsets, None))

    def _map_batch(self, function: Callable[[Tensor, int], Tensor]) -> Any:
        return self._unpooled()._map_batch(function)

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        return self._intact()._unpooled().unbind(dim)

    def _pool(self, values: Tensor, bounded: bool = False) -> Tensor:
        return run_in_any_precision(POOL_SEGMENTS, *self._operands(values), self.offsets, self.weighting, bounded)

    def _shares(self) -> Tensor:
        norms = self._token_norms()
        weights = None if self.weights is None else in_precision_of(norms, self.weights)
        return shares_in_segments(norms, weights, self.offsets, self.weighting)

    def _ends(self) -> Tensor:
        return torch.cat([self.offsets, self.offsets.new_full((1,), self.picks.shape[0])])[1:]

    def _runs(self, starts: Tensor, ends: Tensor, length: int) -> Picked:
        """The tokens from each start on, at most `length` of them."""
        tokens = starts.unsqueeze(-1) + torch.arange(length, device=self.device)
        tokens = torch.where(tokens < ends.unsqueeze(-1), tokens, -1)
        return Picked(self.base, picked(self.picks + 1, tokens) - 1, take(self._shares(), tokens))

    def _read_sets(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        """Cut the sets into pieces of their mean length. That makes at most 2 B pieces, whatever the offsets are."""
        sets, ends = self.offsets.shape[0], self._ends()
        length = self.picks.shape[0] // max(sets, 1) + 1
        counts = (ends - self.offsets + length - 1) // length
        firsts, pieces = counts.cumsum(0) - counts, torch.arange(2 * sets, device=self.device)
        owner = owners(firsts, 2 * sets)
        starts = self.offsets[owner] + (pieces - firsts[owner]) * length
        values = reader(self._runs(starts, ends[owner], length)._unpooled())
        return run_in_any_precision(POOL_SEGMENTS, values, None, pieces, None, firsts, "given", False)

    def _unpooled(self) -> DensityMatrix:
        if (
            self.base.num_kets is not None
            and self.offsets.is_cpu
            and runs_eagerly(self.offsets)
            and self.offsets.shape[0]
        ):
            ends = self._ends()
            longest = int((ends - self.offsets).max())
            if longest * self.base.num_kets <= self._dim:
                return self._runs(self.offsets, ends, longest)._unpooled()
        return Dense(self._to_dense())

    def _scaled(self, factor: Tensor) -> DensityMatrix:
        if broadcast("the factor and the state", factor.shape, self.batch_shape) != tuple(self.batch_shape):
            return self._unpooled()._scaled(factor)
        state = self._kept()
        assert isinstance(state, Segmented)
        each = take(factor.expand(self.batch_shape), owners(state.offsets, state.picks.shape[0]))
        sizes = None if state.sizes is None else state.sizes.detach()
        return Segmented(state.base, state.picks, state._shares() * each, sizes, offsets=state.offsets)
