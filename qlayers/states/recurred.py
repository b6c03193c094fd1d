"""The form of a recurrence h_t = Σ_k K_k h_{t−1} K_k† + ρ_t that has not been run yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.ops.kets.gram import GRAM
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.ops.sequence.channel_scan import CHANNEL_SCAN, run_steps
from qlayers.runtime import plan
from qlayers.runtime.tensors import broadcast, expand
from qlayers.states import channels, lags, pure
from qlayers.states.batched import Mapper, copy_of, keep, register_state
from qlayers.states.deferred import Deferred
from qlayers.states.density import DensityMatrix
from qlayers.states.packed import Packed
from qlayers.states.pure import ProductState

_FEWEST_SEQUENCES = 32  # at which a GPU's rate was taken; they run side by side, so fewer take as long


@register_state
@dataclass(eq=False, repr=False)
class Recurred(Deferred):
    start: DensityMatrix  # [..., D, D]
    kraus: Tensor  # [K, D, D]
    inputs: DensityMatrix  # [..., T, D, D]; with a mask it has every batch axis, and is zero under the mask
    mask: Tensor | None = None  # [..., T]

    @property
    def batch_shape(self) -> torch.Size:
        *batch, length = self.inputs.batch_shape
        return torch.Size((*broadcast("start and inputs", self.start.batch_shape, tuple(batch)), length))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.batch_shape, self._dim, self._dim))

    @property
    def _dim(self) -> int:
        return self.kraus.shape[1]

    @property
    def _held(self) -> Tensor:
        return self.kraus

    def _map(self, function: Mapper) -> Recurred:
        start, inputs = [state._map(lambda x, _: function(x, None)) for state in (self.start, self.inputs)]
        mask = None if self.mask is None else function(self.mask, None)
        return Recurred(start, function(self.kraus, None), inputs, mask)

    def _push(self) -> Packed:
        tokens = self.batch_shape
        start, inputs = expand(self.start._packed(), tokens[:-1], 2), expand(self.inputs._packed(), tokens, 2)
        return Packed(run_steps(CHANNEL_SCAN, start, self.kraus, inputs, self.mask))

    def _cost_of_pushing(self) -> float:
        return _cost_of_scanning(self.batch_shape, self.inputs.num_kets, self._dim, self.kraus.shape[0], self.device)

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        tokens = self.inputs.batch_shape
        # Several operators would multiply the vectors at each step, and a traced length cannot be cut into blocks.
        if self.kraus.shape[0] == 1 and _is_fixed(tokens[-1]) and tokens[-1] > 0:
            width, cost = lags.cheapest(tokens, self.inputs.num_kets, self._dim, vectors.shape[0], self.device)
            otherwise = channels.measuring(self.batch_shape, None, self._dim, vectors.shape[0])
            cost += lags.cost_of_small_steps(tokens[-1], self.device)
            if self._should_pull(cost - plan.cost_of(otherwise, self.device)):
                found = lags.measure(self.start, self.kraus[0], self.inputs, self.mask, pure.unit_kets(vectors), width)
                return confine(found, lambda: found.new_zeros(()))
        return self._pushed()._measure(vectors)

    def _mapped(self, kraus: Tensor) -> DensityMatrix:
        """A copy of this state would scan again for each of its readers."""
        return self._pushed()._mapped(kraus)


@plan.remembered
def _cost_of_scanning(tokens: Sequence[int], kets: int | None, dim: int, count: int, device: torch.device) -> float:
    batch = math.prod(tokens[:-1])
    if plan.kind_of(device) != "CPU":
        batch = torch.sym_max(batch, _FEWEST_SEQUENCES)
    steps = [(CHANNEL_SCAN, {"batch": batch, "tokens": tokens[-1], "dim": dim, "branches": count})]
    if kets is not None:
        steps.append((GRAM, {"batch": math.prod(tokens), "tokens": kets, "dim": dim}))
    return plan.cost_of(steps, device)


def _is_fixed(size: int) -> bool:
    if not torch.compiler.is_compiling():
        return type(size) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def _own(state: DensityMatrix) -> DensityMatrix:
    """A copy that outlives any change of what the state was made from, and that hides no map or pooling."""
    if channels.as_kets(state):
        return state._unpooled()._map(lambda x, _: copy_of(x))
    return Packed(keep(state._packed(), copy=False))


def recurred(start: DensityMatrix, kraus: Tensor, inputs: DensityMatrix, mask: Tensor | None) -> Recurred:
    return Recurred(_own(start), kraus.clone(), _own(inputs), None if mask is None else copy_of(mask))
