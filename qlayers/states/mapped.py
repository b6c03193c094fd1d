"""The mapped form: a state, and a unitary or channel that has not been applied yet."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.ops.linalg.matmul import MATMUL, matmul
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime import plan
from qlayers.runtime.tensors import hermitian_part, squared_norm
from qlayers.states import channels, pure
from qlayers.states.batched import Mapper, register_state
from qlayers.states.deferred import Deferred
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState

_FEW_ENTRIES = 2**22  # over which plain torch's extra passes take a GPU longer than a fused call takes the host


@register_state
@dataclass(eq=False, repr=False)
class Mapped(Deferred):
    state: DensityMatrix
    kraus: Tensor  # [K, D_out, D]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.state.batch_shape, self._dim, self._dim))

    @property
    def _dim(self) -> int:
        return self.kraus.shape[1]

    @property
    def num_kets(self) -> int | None:
        return channels.kets_after(self.state, self.kraus)

    @property
    def _held(self) -> Tensor:
        return self.kraus

    def _map(self, function: Mapper) -> Mapped:
        return Mapped(self.state._map(function), function(self.kraus, None))

    def _push(self) -> DensityMatrix:
        return channels.push(self.state, self.kraus)

    def _cost_of_pushing(self) -> float:
        return channels.cost_of_pushing(self.state, self.kraus)

    def _to_dense(self) -> Tensor:
        pushed = self._pushed()
        if isinstance(pushed, Dense) and not pushed.hermitian:
            matrix = pushed.matrix
            if plan.counts_calls(matrix) and matrix.numel() <= _FEW_ENTRIES:
                return hermitian_part(matrix)
        return pushed._to_dense()

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        (count, dim_out, dim), operators = self.kraus.shape, vectors.shape[0]
        pulling = [(MATMUL, {"batch": 1, "rows": operators, "terms": dim_out, "columns": count * dim})]
        measuring = channels.measuring(self.state.batch_shape, self.state.num_kets, dim, count * operators)
        otherwise = channels.measuring(self.batch_shape, self.num_kets, dim_out, operators)
        extra = plan.cost_of([*pulling, *measuring], self.device) - plan.cost_of(otherwise, self.device)
        if not self._should_pull(extra + plan.cost_of_calls(self.device, fused=2, launches=16)):
            return self._pushed()._measure(vectors)
        # ⟨v|K ρ K†|v⟩ is the measurement along K†v, times that vector's squared length.
        pulled = matmul(pure.unit_kets(vectors), self.kraus.conj())
        found = self.state._measure(pulled.flatten(0, 1)).unflatten(-1, (count, operators)) * squared_norm(pulled)
        return confine(found.sum(-2), lambda: found.new_zeros(()))

    def _pulled_back(self, observables: Tensor | DensityMatrix) -> tuple[DensityMatrix, Tensor | DensityMatrix]:
        (count, dim_out, dim), operators = self.kraus.shape, observables.shape[0]
        pulling = [
            (MATMUL, {"batch": 1, "rows": operators * (dim + dim_out), "terms": dim_out, "columns": count * dim})
        ]
        if not self._should_pull(plan.cost_of(pulling, self.device) + plan.cost_of_calls(self.device, launches=4)):
            return self._pushed(), observables
        matrices = observables if isinstance(observables, Tensor) else observables._matrices()
        return self.state, channels.sandwich(matrices, self.kraus.mH)

    def _mapped(self, kraus: Tensor) -> DensityMatrix:
        """Maps are joined only where that makes no more operators, so a long loop piles nothing up."""
        (count, dim_out, dim), others = self.kraus.shape, kraus.shape[0]
        joining = [(MATMUL, {"batch": count, "rows": others * kraus.shape[1], "terms": dim_out, "columns": dim})]
        if 1 in (count, others) and self._should_pull(plan.cost_of(joining, self.device)):
            state = self.state if torch.is_grad_enabled() else self.state.detach()
            return Mapped(state, matmul(kraus.unsqueeze(1), self.kraus).flatten(0, 1))
        pushed = self._pushed()
        return Mapped(pushed if torch.is_grad_enabled() else pushed.detach(), kraus.clone())
