"""The dense form: matrices, which stand for their Hermitian parts."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.runtime.tensors import hermitian_part
from qlayers.states.batched import Mapper, register_state
from qlayers.states.density import DensityMatrix


@register_state
@dataclass(eq=False, repr=False)
class Dense(DensityMatrix):
    matrix: Tensor  # [..., D, D]

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape

    @property
    def _held(self) -> Tensor:
        return self.matrix

    def _map(self, function: Mapper) -> Dense:
        return Dense(function(self.matrix, 2))

    def _to_dense(self) -> Tensor:
        return hermitian_part(self.matrix)

    def _matrices(self) -> Tensor:
        return self.matrix
