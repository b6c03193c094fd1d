"""The mapped form: a state, and a unitary or channel that has not been applied yet.

Its reader pulls its own few operators back through the map, or has the states pushed forward, whichever costs less.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.ops.confine import confine
from qlayers.ops.matmul import MATMUL, matmul
from qlayers.runtime import plan
from qlayers.runtime.tensors import runs_eagerly, squared_norm
from qlayers.states import channels, pure
from qlayers.states.batched import Mapper, register_state
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState, Pure


@register_state
@dataclass(eq=False, repr=False)
class Mapped(DensityMatrix):
    state: DensityMatrix
    kraus: Tensor  # [K, D_out, D]
    _kept = None  # the state pushed forward, once a reader has needed that
    _spent = 0.0  # on pulling back; once that would have paid for pushing forward, the state is pushed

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

    def _remembers(self) -> bool:
        """Not under a tracer, nor in a checkpointed block, whose second run must repeat the first."""
        return runs_eagerly(self.kraus) and not _torch.may_hook_saved_tensors()

    def _pushed(self) -> DensityMatrix:
        remembers = self._remembers()
        kept: DensityMatrix | None = self._kept if remembers else None
        if kept is not None and kept._is_intact():
            return kept
        pushed = channels.push(self.state, self.kraus)
        # A read under no_grad must not take the gradient from a later one.
        if (
            remembers
            and (torch.is_grad_enabled() or not any([x.requires_grad for x, _ in self._versions]))
            and not torch.is_inference_mode_enabled()
        ):
            self._kept = pushed
        return pushed

    def _should_pull(self, steps: plan.Steps, after_pushing: plan.Steps = ()) -> bool:
        remembers = self._remembers()
        if remembers and self._kept is not None:
            return False
        extra = plan.cost_of(steps, self.device) - plan.cost_of(after_pushing, self.device)
        if remembers:
            self._spent += extra
        return (self._spent if remembers else extra) < channels.cost_of_pushing(self.state, self.kraus)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        (count, dim_out, dim), operators = self.kraus.shape, vectors.shape[0]
        pulling = [(MATMUL, {"batch": 1, "rows": operators, "terms": dim_out, "columns": count * dim})]
        pulling += channels.measuring(self.state.batch_shape, self.state.num_kets, dim, count * operators)
        if not self._should_pull(pulling, channels.measuring(self.batch_shape, self.num_kets, dim_out, operators)):
            return self._pushed()._measure(vectors)
        # ⟨v|K ρ K†|v⟩ is the measurement along K†v, times that vector's squared length.
        pulled = matmul(pure.unit_kets(vectors), self.kraus.conj())
        found = self.state._measure(pulled.flatten(0, 1)).unflatten(-1, (count, operators)) * squared_norm(pulled)
        return confine(found.sum(-2), found.new_zeros(()))

    def _measure_largest(self, vectors: Tensor | ProductState, over: Tensor) -> Tensor:
        return self._pushed()._measure_largest(vectors, over)

    def _pulled_back(self, observables: Tensor) -> tuple[DensityMatrix, Tensor]:
        (count, dim_out, dim), operators = self.kraus.shape, observables.shape[0]
        if not self._should_pull(
            [(MATMUL, {"batch": 1, "rows": operators * (dim + dim_out), "terms": dim_out, "columns": count * dim})]
        ):
            return self._pushed(), observables
        return self.state, channels.sandwich(observables, self.kraus.mH)

    def _mapped(self, kraus: Tensor) -> DensityMatrix:
        """Maps are joined only where that makes no more operators, so a long loop piles nothing up."""
        (count, dim_out, dim), others = self.kraus.shape, kraus.shape[0]
        joining = [(MATMUL, {"batch": count, "rows": others * kraus.shape[1], "terms": dim_out, "columns": dim})]
        if 1 in (count, others) and self._should_pull(joining):
            state = self.state if torch.is_grad_enabled() else self.state.detach()
            return Mapped(state, matmul(kraus.unsqueeze(1), self.kraus).flatten(0, 1))
        pushed = self._pushed()
        return Mapped(pushed if torch.is_grad_enabled() else pushed.detach(), kraus.clone())

    def _map_batch(self, function: Callable[[Tensor, int], Tensor]) -> Any:
        return self._pushed()._map_batch(function)

    def __getitem__(self, index: Any) -> Any:
        return self._intact()._pushed()[index]

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        return self._intact()._pushed().unbind(dim)

    def _to_dense(self) -> Tensor:
        return self._pushed()._to_dense()

    def _matrices(self) -> Tensor:
        return self._pushed()._matrices()

    def _packed(self) -> Tensor:
        return self._pushed()._packed()

    def _rows(self) -> tuple[Pure, Tensor]:
        return super()._rows() if self.num_kets is None else self._pushed()._rows()

    def _trace(self) -> Tensor:
        return self._pushed()._trace()

    def _size(self) -> Tensor | None:
        return self._pushed()._size()

    def _magnitude(self) -> Tensor:
        return self._pushed()._magnitude()

    def _read(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        return self._pushed()._read(reader)

    def _transform(self, linear_map: Callable[[DensityMatrix], DensityMatrix], keeps_rank: bool) -> DensityMatrix:
        return self._pushed()._transform(linear_map, keeps_rank)

    def _unpooled(self) -> DensityMatrix:
        return self._pushed()._unpooled()

    def _scaled(self, factor: Tensor) -> DensityMatrix:
        return self._pushed()._scaled(factor)

    def _cleared(self, mask: Tensor) -> DensityMatrix:
        return self._pushed()._cleared(mask)
