"""The two forms in which a plan holds states, as kets or as matrices, and the conversions between them.

Every slot of a form has the state's number of batch axes, but may have size one where the batch is larger.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qlayers.ops.kets.mixture_matrix import MIXTURE_MATRIX
from qlayers.ops.kets.mixture_weights import MIXTURE_WEIGHTS
from qlayers.ops.kets.normalize import NORMALIZE
from qlayers.ops.kets.norms import NORMS
from qlayers.ops.linalg.convert_hermitian import CONVERT_HERMITIAN
from qlayers.planning.contraction import contract, labels
from qlayers.planning.slots import (
    add,
    any_to,
    expand,
    joint,
    narrow,
    ones,
    ranked,
    reciprocal,
    select,
    squared_modulus,
    squared_norm,
    times,
)
from qlayers.runtime.record import name_of
from qlayers.runtime.sizes import fixed
from qlayers.runtime.stages import Shape, Slot, emit

# Takes a slot and the number of its axes that follow the batch.
Mapper = Callable[[Slot, int], Slot]


def _masked_for(kets: Slot, mask: Slot | None) -> tuple[Slot, Slot | None]:
    """Kets and their mask at one shape, as kernels take them."""
    if mask is None:
        return kets, None
    tokens = joint(kets.shape[:-1], mask.shape)
    return expand(ranked(kets, len(tokens) + 1), *tokens), expand(mask, *tokens)


def norms(kets: Slot, mask: Slot | None = None) -> Slot:
    return emit(NORMS, *_masked_for(kets, mask))


def unit(kets: Slot, mask: Slot | None = None) -> Slot:
    return emit(NORMALIZE, *_masked_for(kets, mask))[0]


def coefficients(sizes: Slot, weights: Slot | None, weighting: str) -> Slot:
    """The coefficient of each unit ket, from its norm and its weight. See `ops.formulas.coefficients`."""
    tokens = sizes.shape if weights is None else joint(sizes.shape, weights.shape)
    sizes = sizes if weighting in ("norm", "length") else sizes.detach()
    return emit(MIXTURE_WEIGHTS, expand(sizes, *tokens), weights and expand(weights, *tokens), weighting)


def kron(factors: Sequence[Slot]) -> Slot:
    if len(factors) == 1:
        return factors[0]
    half = len(factors) // 2
    return contract("...i,...j->...ij", kron(factors[:half]), kron(factors[half:])).flatten(-2)


class Rows(NamedTuple):
    """Σ_r c_r x_r x_r†, where the weighting says how the weights give the c_r, and whether the x_r are normalised.

    Each x_r is the tensor product of its factors, or unit(gate ⊙ that). Products have the weighting "given" or
    "length". With several `sites`, the one factor holds that many equally large ones side by side.
    """

    factors: tuple[Slot, ...]  # [..., R, D_i]
    weights: Slot | None = None  # [..., R]
    mask: Slot | None = None  # [..., R]; what it leaves out may be NaN
    weighting: str = "given"
    gate: Slot | None = None  # [D_1, D_2]
    sites: int = 1

    @property
    def tokens(self) -> Shape:
        """`[..., R]`."""
        return joint(*[x.shape[:-1] for x in self.factors], *[x.shape for x in (self.weights, self.mask) if x])

    @property
    def dims(self) -> tuple[int, ...]:
        """The factors' dimensions. The plan then holds for these alone."""
        return tuple([fixed(factor.shape[-1]) // self.sites for factor in self.factors]) * self.sites

    @property
    def is_plain(self) -> bool:
        return len(self.factors) == self.sites == 1

    @property
    def is_one_unit_ket(self) -> bool:
        return self.weighting == "given" and self.weights is None and self.tokens[-1] == 1

    @property
    def is_complex(self) -> bool:
        return any([slot.is_complex() for slot in (*self.factors, self.gate) if slot])

    def map(self, function: Mapper) -> Rows:
        weights, mask = [x and function(x, 1) for x in (self.weights, self.mask)]
        return self._replace(factors=tuple([function(x, 2) for x in self.factors]), weights=weights, mask=mask)

    def separate(self) -> Rows:
        """With a slot for each factor."""
        if self.sites == 1:
            return self
        dim = self.dims[0]
        return self._replace(
            factors=tuple([narrow(self.factors[0], -1, i * dim, dim) for i in range(self.sites)]), sites=1
        )

    def _by_site(self, factor: Slot, mask: Slot | None) -> tuple[Slot, Slot | None]:
        """Factors that lie side by side get an axis of their own, so that one stage serves them all."""
        if self.sites == 1:
            return factor, mask
        return factor.reshape(*factor.shape[:-1], self.sites, self.dims[0]), mask and mask.unsqueeze(-1)

    def _each_site(self, function: Callable[[Slot, Slot | None], Slot]) -> tuple[Slot, ...]:
        """function(factor, mask) of each factor."""
        return tuple([function(*self._by_site(x, self.mask)).flatten(x.ndim - 1) for x in self.factors])

    def _over_factors(self, numbers: list[Slot]) -> Slot:
        """The product of one number for each factor.

        With several sites, the numbers lie along the last axis, and its halves are multiplied until one is left.
        """
        if self.sites == 1:
            return product(numbers)
        (values,), left_over = numbers, []
        while (count := values.shape[-1]) > 1:
            left_over += [narrow(values, -1, count - 1, 1)] if count % 2 else []
            values = times(narrow(values, -1, 0, count // 2), narrow(values, -1, count // 2, count // 2))
        return product([values, *left_over]).reshape(*values.shape[:-1])

    def transmitted(self) -> Slot:
        """‖gate ⊙ x⊗y‖² for the unit gate and unit factors."""
        assert self.gate is not None
        first, second = [squared_modulus(factor) for factor in self._each_site(unit)]
        gate = squared_modulus(unit(self.gate.flatten())).reshape(*self.gate.shape)
        return contract("...j,...j->...", contract("...i,ij->...j", first, gate), second)

    def sizes(self, by_norm: bool = False) -> Slot:
        """For each ket: zero if it is padding, and else its norm or, if that will do, any other positive number."""
        if self.is_plain:
            return norms(self.factors[0], self.mask)
        if self.gate is not None:
            return coefficients(self.transmitted(), None, "given")
        # A shared factor is read wherever any of its kets counts. The mask then rules out the others.
        each = [norms(*self._by_site(x, self.mask and any_to(self.mask, x.shape[:-1]))) for x in self.factors]
        alive = self._over_factors([coefficients(size, None, "given") for size in each])
        if by_norm:  # a product that underflows still counts
            alive = add(self._over_factors(each), contract("...->...", alive, scale=torch.finfo(alive.dtype).tiny))
        return select(alive, self.mask)

    def coefficients(self) -> Slot:
        """What each ket weighs at length one, `[..., R]`. It is zero for padding."""
        if self.is_plain or self.weighting != "length":
            return coefficients(self.sizes(), self.weights, self.weighting)
        rows = self.scaled()
        return times(rows._over_factors([squared_norm(rows._by_site(x, None)[0]) for x in rows.factors]), rows.weights)

    def normalised(self) -> Rows:
        """The same state, with the weighting "given"."""
        if self.weighting == "given":
            return self
        return self._replace(weights=self.coefficients(), weighting="given")

    def scaled(self) -> Rows:
        """The same state as Σ_r w_r x_r x_r†, with no mask, no gate and no NaN left under the mask."""
        if self.gate is not None:
            return self.written_out().scaled()
        if self.weighting == "length":
            factors = tuple([select(factor, self.mask, 1) for factor in self.factors])
            return self._replace(factors=factors, weights=self.weights and select(self.weights, self.mask), mask=None)
        if self.weighting == "given":
            weights = self.weights and select(self.weights, self.mask)
        elif self.is_plain:  # the norms come with the unit kets
            sizes = emit(NORMALIZE, *_masked_for(self.factors[0], self.mask))[1]
            weights = coefficients(sizes, self.weights, self.weighting)
        return Rows(self._each_site(unit), weights, None, "length", None, self.sites)

    def balanced(self) -> Rows:
        """`scaled`, with each factor at length one or zero, so that a long loop neither underflows nor overflows.

        The scales carry no gradient, so every derivative stays right, also at a row of zero.
        """
        if self.weighting != "length":
            return self.scaled()
        rows = self.scaled().separate()
        factors, weights = [], rows.weights
        for factor in rows.factors:
            inverse = reciprocal(norms(factor.detach()), 1.0)
            factors.append(times(factor, inverse, 1))
            weights = times(times(weights, reciprocal(inverse)), reciprocal(inverse))
        return Rows(tuple(factors), weights, None, "length")

    def written_out(self) -> Rows:
        """The same state, with one factor."""
        if self.is_plain:
            return self
        rows = self._replace(gate=None).scaled().separate()
        kets = kron(rows.factors)
        if self.gate is not None:
            kets = contract("...d,d->...d", kets, unit(self.gate.flatten()))
        return Rows((kets,), rows.weights, None, self.weighting)

    def operands(self, batch: Sequence[Any] = ()) -> tuple[Slot, Slot | None, Slot | None, str]:
        """The kets, weights, mask and weighting as the fused operations take them, over at least this batch."""
        rows = self.written_out()
        tokens = joint(rows.tokens, (*batch, 1))
        weights, mask = [x and expand(x, *tokens) for x in (rows.weights, rows.mask)]
        kets = expand(ranked(rows.factors[0], len(tokens) + 1), *tokens)
        return kets, weights, mask, "trace" if rows.is_one_unit_ket else rows.weighting

    def weighed(self, factor: Slot) -> Rows:
        """The states times a factor `[...]`."""
        rows = self if self.weighting in ("given", "length") else self.normalised()
        return rows._replace(weights=times(rows.weights and select(rows.weights, rows.mask), factor.unsqueeze(-1)))

    def joined(self, count: Any = 1) -> Rows:
        """Join the last batch axis, of at least this size, and the kets into one axis of kets."""
        pair = joint(self.tokens[-2:], (count, 1))

        def join(slot: Slot, own: int) -> Slot:
            axis = slot.ndim - own - 1
            shared = slot.shape[axis : axis + 2] == (1, 1) and slot is not self.factors[-1]
            return (slot if shared else expand(slot, *slot.shape[:axis], *pair)).flatten(axis, axis + 1)

        return self.map(join)

    def diagonal(self) -> Slot:
        rows = self.written_out().scaled()
        return rows.summed(squared_modulus(rows.factors[0]), 1)

    def summed(self, values: Slot, own: int = 0) -> Slot:
        """Σ_r w_r values_r, where so many axes follow that of the kets."""
        tail = labels(own)
        if self.weights is None and values.shape[-own - 1] == self.tokens[-1]:
            return contract(f"...r{tail}->...{tail}", values)
        return contract(f"...r,...r{tail}->...{tail}", self.whole_weights(), values)

    def whole_weights(self) -> Slot:
        """The weights, with an entry for each ket."""
        weights = self.weights or ones(self.factors[0], *[1] * len(self.tokens))
        return expand(weights, *weights.shape[:-1], self.tokens[-1])

    def matrices(self, packed: bool) -> Matrices:
        kets, *others = self.operands()
        dtype = kets.dtype.to_real() if packed else kets.dtype
        found = emit(MIXTURE_MATRIX, kets, *others, name_of(dtype))
        return Matrices(found, "packed" if packed and kets.is_complex() else "hermitian")


def product(slots: Sequence[Slot]) -> Slot:
    half = len(slots) // 2
    return times(product(slots[:half]), product(slots[half:])) if half else slots[0]


class Matrices(NamedTuple):
    """Real or complex `[..., D, D]`, in one of three layouts.

    - "any": they stand for their Hermitian parts.
    - "hermitian": they are Hermitian. Real ones are then packed as well.
    - "packed": the real Re ρ + Im ρ.
    """

    entries: Slot
    layout: str = "any"

    @property
    def is_complex(self) -> bool:
        return self.entries.is_complex() or self.layout == "packed"

    def map(self, function: Mapper) -> Matrices:
        return Matrices(function(self.entries, 2), self.layout)

    def _converted(self, dtype: torch.dtype) -> Slot:
        return emit(CONVERT_HERMITIAN, self.entries, name_of(dtype))

    def hermitian(self) -> Matrices:
        if self.layout == "hermitian":
            return self
        dtype = self.entries.dtype
        return Matrices(self._converted(dtype.to_complex() if self.is_complex else dtype), "hermitian")

    def in_layout(self, packed: bool) -> Matrices:
        """Packed, or else in a layout in which they can be multiplied."""
        if not packed:
            return self.hermitian() if self.layout == "packed" else self
        if self.entries.is_complex():
            return Matrices(self._converted(self.entries.dtype.to_real()), "packed")
        return self.hermitian() if self.layout == "any" else self

    def weighed(self, factor: Slot) -> Matrices:
        return Matrices(times(self.entries, factor, 2), self.layout)

    def diagonal(self) -> Slot:
        return contract("...ii->...i", self.entries, dtype=self.entries.dtype.to_real())


def common_blocks(first: Sequence[int], second: Sequence[int]) -> list[tuple[slice, slice]]:
    """Cut two factorisations of one dimension into the most blocks of neighbouring factors that are equally large."""
    blocks = []
    start = other_start = 0
    for end in range(1, len(first)):
        size = math.prod(first[start:end])
        for other_end in range(other_start + 1, len(second)):
            other_size = math.prod(second[other_start:other_end])
            if size == other_size:
                blocks.append((slice(start, end), slice(other_start, other_end)))
                start, other_start = end, other_end
            if size <= other_size:
                break
    return [*blocks, (slice(start, len(first)), slice(other_start, len(second)))]
