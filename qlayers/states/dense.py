"""The dense form: matrices, which stand for their Hermitian parts."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qlayers.ops.linalg.hermitian import HERMITIAN
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.states.batched import Mapper, register_state
from qlayers.states.density import DensityMatrix


@register_state
@dataclass(eq=False, repr=False)
class Dense(DensityMatrix):
    matrix: Tensor  # [..., D, D]
    hermitian: bool = field(default=False, metadata={"static": True})  # as qlayers made it

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape

    @property
    def _held(self) -> Tensor:
        return self.matrix

    def _map(self, function: Mapper) -> Dense:
        return Dense(function(self.matrix, 2), self.hermitian)

    def _to_dense(self) -> Tensor:
        return self.matrix if self.hermitian else run_in_any_precision(HERMITIAN, self.matrix)

    def _matrices(self) -> Tensor:
        return self.matrix
