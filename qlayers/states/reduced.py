"""The form of kets whose later subsystems are traced out: each is a matrix X, and adds X X†."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qlayers.ops.kets.squares import SQUARES, squares
from qlayers.runtime import plan
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import expand
from qlayers.states.batched import Mapper, in_precision_of, register_state
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState, Pure
from qlayers.states.weighted import from_rows


@register_state
@dataclass(eq=False, repr=False)
class Reduced(DensityMatrix):
    """The columns of the factors are its kets. They are copied into rows only for a reader that asks for kets."""

    factors: Tensor  # [..., R, D, T], with D ≤ T
    weights: Tensor  # [..., R]
    true: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.weights.shape[:-1], self.factors.shape[-2], self.factors.shape[-2]))

    @property
    def num_kets(self) -> int:
        return self.factors.shape[-3] * self.factors.shape[-1]

    @property
    def _held(self) -> Tensor:
        return self.factors

    def _map(self, function: Mapper) -> Reduced:
        return Reduced(function(self.factors, 3), function(self.weights, 1), self.true)

    def _rows(self) -> tuple[Pure, Tensor]:
        weights = in_precision_of(self.factors, self.weights).unsqueeze(-1)
        rows = expand(self.factors, self.weights.shape, 2).mT
        return rows.flatten(-3, -2), weights.expand(rows.shape[:-1]).flatten(-2)

    def _matrices(self) -> Tensor:
        factors, weights = self.factors, in_precision_of(self.factors, self.weights)
        if plan.counts_calls(factors):
            return squares(factors, weights)
        return run_in_any_precision(SQUARES, expand(factors, weights.shape, 2), weights)

    def _to_dense(self) -> Tensor:
        return Dense(self._matrices())._to_dense()

    @property
    def _is_true(self) -> bool:
        return self.true

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        return from_rows(*self._rows())._measure(vectors)
