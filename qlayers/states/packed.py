"""The packed form: each matrix as the one real matrix Re ρ + Im ρ, which is what the scans read and write."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.ops.linalg.matmul import rows_times
from qlayers.ops.linalg.unpack import UNPACK
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import known, trace_of
from qlayers.states import born
from qlayers.states.batched import Mapper, in_precision_of, register_state
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState
from qlayers.states.weighted import WeightedKets


@register_state
@dataclass(eq=False, repr=False)
class Packed(DensityMatrix):
    matrix: Tensor  # real [..., D, D]

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape

    @property
    def _held(self) -> Tensor:
        return in_precision_of(self.matrix, self.matrix)

    def _map(self, function: Mapper) -> Packed:
        return Packed(function(self.matrix, 2))

    def _packed(self) -> Tensor:
        return self._held

    def _to_dense(self) -> Tensor:
        return run_in_any_precision(UNPACK, self._held)

    def _trace(self) -> Tensor:
        return trace_of(self._held)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        if known(math.prod(self.batch_shape) < self._dim):  # the projectors would be larger than the vectors' images
            return super()._measure(vectors)
        projectors = WeightedKets(born.plain_vectors(vectors).unsqueeze(-2))._packed()
        return confine(rows_times(self._held.flatten(-2), projectors.flatten(-2).mT), self._size)

    def _scaled(self, factor: Tensor) -> Packed:
        return Packed(self._held * factor[..., None, None])

    def _cleared(self, mask: Tensor) -> Packed:
        return Packed(torch.where(mask[..., None, None], self._held, 0))
