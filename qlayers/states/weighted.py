"""The form of weighted kets, which are plain or in factors."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qlayers.ops import formulas
from qlayers.ops.kets.density import DENSITY
from qlayers.ops.kets.gram import GRAM
from qlayers.runtime.autograd import run
from qlayers.runtime.record import Operation
from qlayers.runtime.tensors import broadcast, carries_derivatives, expand
from qlayers.states import born, pure
from qlayers.states.batched import Mapper, in_precision_of, map_field, register_state
from qlayers.states.density import DensityMatrix
from qlayers.states.pure import ProductState, Pure


@register_state
@dataclass(eq=False, repr=False)
class WeightedKets(DensityMatrix):
    """A mixture of trace one or, under the weighting "length", any sum Σ_l w_l x_l x_l†."""

    kets: Pure  # [..., L, D]; plain ones may be real
    weights: Tensor | None = None  # [..., L]
    mask: Tensor | None = None  # [..., L]
    weighting: str = field(default="trace", metadata={"static": True})

    @property
    def shape(self) -> torch.Size:
        *batch, _, dim = self.kets.shape
        return torch.Size((*batch, dim, dim))

    @property
    def batch_shape(self) -> torch.Size:
        return self.kets.shape[:-2]

    @property
    def _dim(self) -> int:
        return self.kets.shape[-1]

    @property
    def num_kets(self) -> int:
        return self.kets.shape[-2]

    @property
    def _held(self) -> Tensor:
        return pure.held(self._kets())

    def _map(self, function: Mapper) -> WeightedKets:
        kets, weights, mask = [map_field(function, *x) for x in ((self.kets, 2), (self.weights, 1), (self.mask, 1))]
        return WeightedKets(kets, weights, mask, self.weighting)

    def _kets(self) -> Pure:
        return pure.real_or_complex(self.kets) if isinstance(self.kets, Tensor) else self.kets

    def _complex_kets(self) -> Pure:
        return pure.as_complex(self.kets) if isinstance(self.kets, Tensor) else self.kets

    def _weights(self) -> Tensor | None:
        return None if self.weights is None else in_precision_of(self._held, self.weights)

    def _terms(self) -> tuple[Pure, Tensor]:
        return pure.terms(self._complex_kets(), self._weights(), self.mask, self.weighting)

    def _rows(self) -> tuple[Pure, Tensor]:
        if self.weighting != "length":
            kets, weights = self._terms()
            return pure.unit_factors(kets), weights
        return pure.rows(self._complex_kets(), self._weights(), self.mask)

    def _form(self, operation: Operation) -> Tensor:
        if isinstance(self.kets, Tensor):
            return run(operation, self._kets(), self._weights(), self.mask, self.weighting)
        rows, weights = self._rows()
        return run(operation, pure.written_out(rows), weights, None, "length")

    def _to_dense(self) -> Tensor:
        return self._form(DENSITY)

    def _packed(self) -> Tensor:
        return self._form(GRAM)

    def _trace(self) -> Tensor:
        kets = self._kets()
        if self.weighting == "length" and isinstance(kets, Tensor) and not carries_derivatives(kets):
            squares = pure.token_sizes(
                kets, self.mask, "norm"
            ).square()  # one pass; only at zero would derivatives differ
            return formulas.coefficients(squares, self._weights(), "given").mul(squares).sum(-1)
        return self._terms()[1].sum(-1)

    @property
    def _is_true(self) -> bool:
        return self.weighting != "length"

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        return born.measure_mixture(self._kets(), self._weights(), self.mask, self.weighting, vectors)

    def _cleared(self, mask: Tensor) -> WeightedKets:
        inner = mask.unsqueeze(-1).expand(self.kets.shape[:-1])
        return WeightedKets(self.kets, self.weights, inner if self.mask is None else inner & self.mask, self.weighting)


def from_rows(rows: Pure, weights: Tensor) -> WeightedKets:
    """Hold Σ_r w_r x_r x_r† for rows `[..., R, D]` and weights `[..., R]` that broadcast."""
    if tuple(rows.shape[:-1]) != tuple(weights.shape):
        tokens = broadcast("the kets and their weights", rows.shape[:-1], weights.shape)
        rows, weights = pure.map_factors(rows, lambda factor: expand(factor, tokens, 1)), weights.expand(tokens)
    return WeightedKets(rows, weights, None, "length")
