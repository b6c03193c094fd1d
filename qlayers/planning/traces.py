"""tr(ρσ) of two batches of states that broadcast, from their kets or their matrices, and the clamp of its rounding."""

import math
from collections.abc import Iterator
from typing import Any

from qlayers.ops.measure.clamp_probabilities import CLAMP_PROBABILITIES
from qlayers.ops.overlap.mixture_overlap import MIXTURE_OVERLAP
from qlayers.planning.contraction import contract
from qlayers.planning.forms import Matrices, Rows, common_blocks, kron, product
from qlayers.planning.slots import add, alike, expand, joint, ranked, squared_modulus, times
from qlayers.runtime.sizes import estimate
from qlayers.runtime.stages import Slot, emit

_MOST_MET = 2**20  # entries of all the kets that one state meets in the fused operation; each thread copies them


def in_one_weighting(first: Rows, second: Rows) -> tuple[Rows, Rows]:
    """Plain rows for the fused operations on two mixtures, which take both real or both complex."""
    pair = [rows.written_out() for rows in (first, second)]
    if not (pair[0].weighting == pair[1].weighting != "norm"):
        pair = [rows.normalised() for rows in pair]
    kets = alike(*[rows.factors[0] for rows in pair])
    return pair[0]._replace(factors=(kets[0],)), pair[1]._replace(factors=(kets[1],))


def _fused(first: Rows, second: Rows) -> Iterator[Slot]:
    """It takes batches that are equal up to some axis, after which only the second has more."""
    batch = joint(first.tokens[:-1], second.tokens[:-1])
    first, second = [x.map(lambda slot, own: ranked(slot, len(batch) + own)) for x in in_one_weighting(first, second)]
    shared = max([axis + 1 for axis, size in enumerate(first.tokens[:-1]) if size != 1], default=0)
    ours, theirs = first.operands((*batch[:shared], *[1] * (len(batch) - shared))), second.operands(batch)
    fan, (count, dim) = math.prod(batch[shared:]), theirs[0].shape[-2:]
    if fan == 1 or estimate(fan * count * dim) <= _MOST_MET:
        operands = [x and x.reshape(*batch[:shared], *x.shape[len(batch) :]) for x in ours[:3]]
        operands += [x and x.reshape(*batch[:shared], fan, *x.shape[len(batch) :]) for x in theirs[:3]]
        yield emit(MIXTURE_OVERLAP, *operands, first.weighting).reshape(*batch)


def of_rows(first: Rows, second: Rows) -> Iterator[Slot]:
    """Through the inner products of their kets, factor by factor where both are products."""
    yield from _fused(first, second)
    yield from _fused(second, first)
    ours, theirs = first.scaled().separate(), second.scaled().separate()
    blocks = [(slice(None), slice(None))] if ours.is_plain or theirs.is_plain else common_blocks(ours.dims, theirs.dims)
    products = [contract("...rd*,...sd->...rs", kron(ours.factors[a]), kron(theirs.factors[b])) for a, b in blocks]
    if len(products) == 1 and ours.weights is None and theirs.weights is None:
        yield contract("...rs,...rs*->...", products[0], products[0], dtype=products[0].dtype.to_real())
        return
    each = contract("...rs,...s->...r", product([squared_modulus(x) for x in products]), theirs.whole_weights())
    yield ours.summed(each)


def of_rows_and_matrices(rows: Rows, matrices: Matrices) -> Iterator[Slot]:
    """By applying the matrices to the kets. The real part is that of their Hermitian parts."""
    rows, entries = rows.written_out().scaled(), matrices.entries
    kets = rows.factors[0]
    images = contract("...rj,...ij->...ri", kets, entries, dtype=kets.dtype if not kets.is_complex() else None)
    each = contract("...ri,...ri*->...r", images, kets, dtype=kets.dtype.to_real())
    yield rows.summed(each)


def of_matrices(first: Matrices, second: Matrices) -> Iterator[Slot]:
    """One dot product of their entries. Both are packed, or neither is."""
    if first.layout == second.layout == "any":
        first, second = sorted((first, second), key=lambda matrices: -estimate(matrices.entries.numel()))
        second = second.hermitian()
    entries = first.entries.flatten(-2), second.entries.flatten(-2)
    yield contract("...k,...k*->...", *entries, dtype=first.entries.dtype.to_real())


def clamped(values: Slot, bounds: str, scale: float = 1.0) -> Slot:
    """See the record of `clamp_probabilities`."""
    return emit(CLAMP_PROBABILITIES, values.flatten(), None, None, bounds, False, scale).reshape(*values.shape)


def _for_clamp(form: Rows | Matrices) -> Slot:
    """`[..., D, width]`."""
    return (form.entries.as_real() if isinstance(form, Matrices) else form.diagonal().unsqueeze(-1)).detach()


def clamped_against(values: Slot, states: Rows | Matrices, operators: Rows | Matrices, rounded: bool) -> Slot:
    """Values `[..., G]` of states that are not known to be positive, without the rounding of their terms."""
    left, right = expand(_for_clamp(states), *values.shape[:-1]), expand(_for_clamp(operators), values.shape[-1])
    return emit(CLAMP_PROBABILITIES, values, left, right, "any", rounded, 1.0)


def clamped_pairs(values: Slot, first: Rows | Matrices, second: Rows | Matrices) -> Slot:
    """The same for values `[...]` of two batches that broadcast."""
    diagonals: list[Any] = [form.diagonal().detach() for form in (first, second)]
    traces = [clamped(contract("...d->...", diagonal), "true") for diagonal in diagonals]
    terms = add(contract("...d,...d->...", *diagonals), times(traces[0], traces[1]))
    floors = expand(terms, *values.shape).reshape(*values.shape, 1, 1)
    return emit(CLAMP_PROBABILITIES, values.unsqueeze(-1), floors, None, "any", False, 1.0).reshape(*values.shape)


def clamped_diagonal(diagonal: Slot) -> Slot:
    """The same for the diagonal `[..., D]` of a state, whose rounding follows its trace."""
    floors = clamped(contract("...d->...", diagonal.detach()), "true").reshape(*diagonal.shape[:-1], 1, 1)
    return emit(CLAMP_PROBABILITIES, diagonal, floors, None, "any", False, 1.0)
