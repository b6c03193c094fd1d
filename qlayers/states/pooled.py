"""The pooled form: states of tokens, and how much of each goes into each sliding window.

Whatever is linear in the state reads each token once, and pools the results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qlayers.ops.confine import confine
from qlayers.runtime.tensors import broadcast, expand, known, parts
from qlayers.states import pure, windows
from qlayers.states.batched import Mapper, in_precision_of, keep, map_field, reach, register_state
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState, Pure
from qlayers.states.weighted import from_rows


@register_state
@dataclass(eq=False, repr=False)
class Pooled(DensityMatrix):
    tokens: DensityMatrix  # [..., L, D, D]
    shares: Tensor  # as in windows.py

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.shares.shape[:-1], *self.tokens.shape[-2:]))

    @property
    def num_kets(self) -> int | None:
        each = self.tokens.num_kets
        return None if each is None else each * self.shares.shape[-1]

    @property
    def _held(self) -> Tensor:
        return self.tokens._held

    def _label(self) -> str:
        return f"{super()._label()} in sliding windows"

    def _map(self, function: Mapper) -> Pooled:
        own = self.shares.ndim - len(self.tokens.batch_shape) + 1  # the batch that is mapped ends before the positions
        return Pooled(map_field(function, self.tokens, 0), function(self.shares, own))

    def _shares(self) -> Tensor:
        return in_precision_of(self._held, self.shares)

    def _read(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        return windows.combine(self.tokens._read(reader), self._shares())

    def _transform(self, linear_map: Callable[[DensityMatrix], DensityMatrix]) -> Pooled:
        return Pooled(self.tokens._transform(linear_map), keep(self.shares, copy=False))

    def _to_dense(self) -> Tensor:
        count, dim = self.num_kets, self.shape[-1]
        if count is not None and not known(count > dim):
            return self._unpooled()._to_dense()
        summed = self._read(lambda tokens: parts(tokens._to_dense()).flatten(-3))
        return torch.view_as_complex(summed.unflatten(-1, (dim, dim, 2)).contiguous())

    def _trace(self) -> Tensor:
        return self._read(lambda tokens: tokens._trace().unsqueeze(-1)).squeeze(-1)

    def _size(self) -> Tensor:
        sizes, shares = self.tokens._size(), self._shares().detach()
        return shares.sum(-1) if sizes is None else windows.combine(sizes.unsqueeze(-1), shares).squeeze(-1)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        return confine(self._read(lambda tokens: tokens._measure(vectors)), self._size())

    def _rows(self) -> tuple[Pure, Tensor]:
        rows, weights = self.tokens._rows()
        sequence, length = weights.shape, self.shares.shape[-1]
        several = self.shares.ndim > weights.ndim

        def gather(x: Tensor, own: int) -> Tensor:
            x = windows.slide(expand(x, sequence, own), length, own + 1).flatten(-own - 2, -own - 1)
            return x.unsqueeze(-own - 2) if several else x

        weights = self._shares().unsqueeze(-1) * gather(weights, 0).unflatten(-1, (length, sequence[-1]))
        return pure.map_factors(rows, lambda factor: gather(factor, 1)), weights.flatten(-2)

    def _unpooled(self) -> DensityMatrix:
        return Dense(self._to_dense()) if self.num_kets is None else from_rows(*self._rows())

    def _scaled(self, factor: Tensor) -> DensityMatrix:
        if broadcast("the factor and the state", factor.shape, self.batch_shape) != tuple(self.batch_shape):
            return super()._scaled(factor)
        return Pooled(keep(self.tokens), self._shares() * factor[..., None])

    def _map_batch(self, function: Callable[[Tensor, int], Tensor]) -> Any:
        return self._unpooled()._map_batch(function)

    def __getitem__(self, index: Any) -> Any:
        index = self._checked_index(index)
        if reach(index) < len(self.tokens.batch_shape) and not any([item is Ellipsis for item in index]):
            return Pooled(self.tokens[index], self.shares[index])
        return super().__getitem__(index)
