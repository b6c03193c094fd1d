"""What the mapped forms share: a linear map that has not been applied yet.

A reader pulls its own few operators back through the map, or has the states pushed forward, whichever costs less.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.precision import autocast_dtype, precision
from qlayers.runtime.tensors import runs_eagerly
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState, Pure


@dataclass(eq=False, repr=False, init=False)
class Deferred(DensityMatrix):
    """A form gives `shape`, `_held`, `_map`, `_push`, `_cost_of_pushing`, and the readers that can pull back."""

    _kept = None  # the state pushed forward, once a reader has needed that
    _exactness = "float32"  # of what is kept, which serves no reader that asks for more
    _spent = 0.0  # on pulling back; once that would have paid for pushing forward, the state is pushed

    def _push(self) -> DensityMatrix:
        raise NotImplementedError

    def _cost_of_pushing(self) -> float:
        raise NotImplementedError

    def _remembers(self) -> bool:
        """Not under a tracer, nor in a checkpointed block, whose second run must repeat the first."""
        return runs_eagerly(self._held) and not _torch.may_hook_saved_tensors()

    def _pushed(self) -> DensityMatrix:
        remembers = self._remembers()
        kept: DensityMatrix | None = self._kept if remembers else None
        exactness = precision(self.device.type, autocast_dtype(self.device.type))
        if kept is not None and self._exactness in ("float32", exactness) and kept._is_intact():
            return kept
        pushed = self._push()
        # A read under no_grad must not take the gradient from a later one.
        if (
            remembers
            and (torch.is_grad_enabled() or not any([x.requires_grad for x, _ in self._versions]))
            and not torch.is_inference_mode_enabled()
        ):
            self._kept, self._exactness = pushed, exactness
        return pushed

    def _should_pull(self, extra: float) -> bool:
        """Whether to, if that costs so much more than reading the pushed states."""
        remembers = self._remembers()
        if remembers and self._kept is not None:
            return False
        if remembers:
            self._spent += extra
        return (self._spent if remembers else extra) < self._cost_of_pushing()

    def _measure_largest(self, vectors: Tensor | ProductState, over: Tensor) -> Tensor:
        return self._pushed()._measure_largest(vectors, over)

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
