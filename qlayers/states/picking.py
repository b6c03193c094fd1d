"""What the forms share whose tokens pick base states by their place on the last batch axis; −1 picks none.

Any batch axes before that one are also the first of the picks, or broadcast to them.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from qlayers.ops.embedding.unique_ids import distinct
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.ops.measure.measure_kets_via_matrix import MEASURE_KETS_VIA_MATRIX
from qlayers.ops.pool.pool import POOL, picked
from qlayers.runtime import plan
from qlayers.runtime.autograd import run
from qlayers.runtime.tensors import certain, parts
from qlayers.states.batched import Mapper, in_precision_of
from qlayers.states.density import DensityMatrix
from qlayers.states.pooled import Pooled
from qlayers.states.pure import ProductState

Self = TypeVar("Self", bound="Picking")


def take(rows: Tensor, picks: Tensor) -> Tensor:
    """rows[picks], zero at −1. Unlike indexing, it sums the gradient of a row in a fixed order."""
    if rows.dtype not in (torch.float32, torch.complex64):
        return picked(rows, picks)
    real = parts(rows) if rows.is_complex() else rows
    flat = real.reshape(real.shape[0], math.prod(real.shape[1:]))
    found = run(POOL, flat, None, picks.unsqueeze(-1), None, "given", False).view(*picks.shape, *real.shape[1:])
    return torch.view_as_complex(found) if rows.is_complex() else found


def flat(tensor: Tensor, own_axes: int) -> Tensor:
    """With its batch axes as one."""
    axes = tensor.ndim - own_axes
    return tensor if axes == 1 else tensor.reshape(math.prod(tensor.shape[:axes]), *tensor.shape[axes:])


@dataclass(eq=False, repr=False)
class Picking(Pooled):
    """The coefficients come from the weights, or from the sizes of the base states, as in `ops.pool`."""

    picks: Tensor
    weights: Tensor | None = None  # like the picks
    sizes: Tensor | None = None  # like the base's batch
    weighting: str = field(default="given", metadata={"static": True})

    @property
    def _is_a_mean(self) -> bool:
        return self.weighting != "given"

    @property
    def _table(self) -> DensityMatrix | None:
        return self.base if self.base._is_table else None

    def _flat_picks(self) -> Tensor:
        """Places in the base's flattened batch."""
        if self.base._is_table:
            return self.picks
        *lead, count = self.base.batch_shape
        if not lead:
            return self.picks
        firsts = torch.arange(math.prod(lead), device=self.device) * count
        return torch.where(self.picks < 0, -1, self.picks + firsts.view(*lead, *[1] * (self.picks.ndim - len(lead))))

    def _token_norms(self) -> Tensor:
        norms = self.picks >= 0 if self.sizes is None else take(flat(self.sizes, 0), self._flat_picks())
        return in_precision_of(self._held, norms)

    def _operands(self, values: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        sizes, weights = self.sizes, self.weights
        sizes = None if sizes is None else flat(in_precision_of(values, sizes), 0)
        return flat(values, 1), sizes, self._flat_picks(), None if weights is None else in_precision_of(values, weights)

    def _map_with(self: Self, function: Mapper, own: int | None, **others: Any) -> Self:
        """`_map`, for picks with so many axes of their own."""
        state = self._needed() if self.base._is_table else self
        return dataclasses.replace(
            state,
            base=state.base._map(lambda x, _: function(x, None)),
            picks=function(state.picks, own),
            weights=None if state.weights is None else function(state.weights, own),
            sizes=None if state.sizes is None else function(state.sizes, None),
            **others,
        )

    def _needed(self: Self) -> Self:
        return self._without_unpicked() if certain(self.picks.numel() < math.prod(self.base.batch_shape)) else self

    def _without_unpicked(self: Self) -> Self:
        rows, places = distinct(self._flat_picks(), None, math.prod(self.base.batch_shape))
        base = self.base._map_batch(lambda x, own: take(flat(x, own), rows))
        return dataclasses.replace(
            self, base=base, picks=places, sizes=None if self.sizes is None else take(flat(self.sizes, 0), rows)
        )

    def _pooling_first_is_cheaper(self, vectors: Tensor | ProductState) -> bool:
        """Whether to form each state's matrix, as pays for many tokens of few dimensions."""
        sets, picks, dim = math.prod(self.batch_shape), self.picks.numel(), self._dim
        if not (isinstance(vectors, Tensor) and certain(picks > sets * dim) and certain(sets > 0)):
            return False
        if self.base.num_kets != 1 or torch.compiler.is_compiling():
            return False
        sizes = {"dim": dim, "operators": vectors.shape[0]}
        pooling = {"batch": sets, "tokens": picks // sets}
        bases = min(math.prod(self.base.batch_shape), picks)
        gathering = [
            (POOL, {"batch": picks, "tokens": 1, "features": 4 * dim}),
            (MEASURE_KETS_VIA_MATRIX, pooling | sizes),
        ]
        measuring = [
            (MEASURE_KETS, {"batch": bases, "tokens": 1} | sizes),
            (POOL, pooling | {"features": vectors.shape[0]}),
        ]
        return plan.cost_of(gathering, self.device) < plan.cost_of(measuring, self.device)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        if self._pooling_first_is_cheaper(vectors):
            return confine(self._read_sets(lambda states: states._measure(vectors)), self._size)
        return super()._measure(vectors)
