"""The form of mixtures that share their tokens: a dense matrix of weights pools them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qlayers.ops.linalg.matmul import matmul
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime.tensors import broadcast, expand
from qlayers.states import pure
from qlayers.states.batched import Mapper, in_precision_of, map_field, register_state
from qlayers.states.pooled import Pooled
from qlayers.states.pure import Pure


@register_state
@dataclass(eq=False, repr=False)
class Shared(Pooled):
    """The base is `[..., L, D, D]`, with axes of one where the shares have more."""

    shares: Tensor  # [..., L]
    mean: bool = field(default=True, metadata={"static": True})

    @property
    def batch_shape(self) -> torch.Size:
        return self.shares.shape[:-1]

    @property
    def num_kets(self) -> int | None:
        each = self.base.num_kets
        return None if each is None else each * self.shares.shape[-1]

    @property
    def _is_a_mean(self) -> bool:
        return self.mean

    def _map(self, function: Mapper) -> Shared:
        return Shared(map_field(function, self.base, 0), function(self.shares, 1), self.mean)

    def _pool(self, values: Tensor, bounded: bool = False) -> Tensor:
        pooled = matmul(in_precision_of(values, self.shares).unsqueeze(-2), values).squeeze(-2)
        return confine(pooled) if bounded else pooled

    def _rows(self) -> tuple[Pure, Tensor]:
        rows, weights = self.base._rows()
        rows = pure.map_factors(rows, lambda factor: expand(factor, weights.shape, 1).flatten(-3, -2))
        return rows, (in_precision_of(weights, self.shares).unsqueeze(-1) * weights).flatten(-2)

    def _scaled(self, factor: Tensor) -> Pooled:
        state = self._kept()
        assert isinstance(state, Shared)
        added = len(broadcast("the factor and the state", factor.shape, self.batch_shape)) - len(self.batch_shape)
        return Shared(state.base[(None,) * added], in_precision_of(factor, state.shares) * factor[..., None], False)
