"""The Born rule, ⟨v|ρ|v⟩ for unit vectors `[G, D]`, where the states' kets, the vectors or both may be in factors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from qlayers.ops.measure.clamp_probabilities import CLAMP_PROBABILITIES
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.ops.measure.measure_kets_via_matrix import MEASURE_KETS_VIA_MATRIX
from qlayers.ops.measure.measure_matrix_matvec import MEASURE_MATRIX_MATVEC
from qlayers.ops.measure.measure_matrix_projectors import MEASURE_MATRIX_PROJECTORS
from qlayers.ops.measure.measure_max import MEASURE_MAX
from qlayers.ops.measure.measure_product import MEASURE_PRODUCT
from qlayers.ops.measure.measure_sites import MEASURE_SITES
from qlayers.ops.pool.pool import POOL
from qlayers.ops.pool.pool_max import POOL_MAX
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS
from qlayers.ops.tensor.einsum import EINSUM, terms_of
from qlayers.planning.contraction import contract, labels
from qlayers.planning.cost_model import cheapest
from qlayers.planning.forms import Matrices, Rows, common_blocks, kron, product, unit
from qlayers.planning.slots import (
    add,
    alike,
    as_complex,
    elementwise,
    expand,
    joint,
    reciprocal,
    select,
    squared_modulus,
    squared_norm,
    times,
)
from qlayers.runtime.record import Operation
from qlayers.runtime.stages import Slot, Stage, emit


def _only_moves(stage: Stage) -> bool:
    terms, source = terms_of(stage.options[0]), stage.reads["first"]
    unscaled = len(terms) == 2 and stage.options[2] == 1 and set(terms[0]) <= set(terms[1])
    return unscaled and source is not None and source.block.stage is not None


def is_bounded(values: Slot) -> bool:
    """Whether the stage that gave these values has kept them in [0, 1]."""
    stage = values.block.stage
    if stage is None:
        return True  # the outcomes of a frozen table
    if stage.operation in (MEASURE_KETS, MEASURE_KETS_VIA_MATRIX):
        return stage.options[0] in ("trace", "norm")
    if stage.operation in (POOL, POOL_SEGMENTS, POOL_MAX):
        return stage.options[-1]
    if stage.operation is EINSUM:
        return _only_moves(stage) and is_bounded(stage.reads["first"])  # type: ignore[arg-type]
    if stage.operation is CLAMP_PROBABILITIES:
        return stage.options[0] == "true" and stage.options[-1] == 1
    return stage.operation in (MEASURE_PRODUCT, MEASURE_MAX)


def as_vectors(operators: Rows, count: Any) -> tuple[Rows, Slot | None]:
    """All kets of so many operators as one list of vectors, and their coefficients `[G, R]` unless all are one."""
    rows = operators if operators.gate is None else operators.written_out()
    tokens, plain = joint(rows.tokens, (count, 1)), rows.is_one_unit_ket
    factors = tuple([expand(select(factor, rows.mask, 1), *tokens).flatten(0, 1) for factor in rows.factors])
    return Rows(factors, sites=rows.sites), None if plain else rows.coefficients()


def _plain(vectors: Rows) -> Slot:
    return vectors.written_out().factors[0]


def _fused(operation: Operation, rows: Rows, vectors: Rows) -> Slot:
    kets, weights, mask, weighting = rows.operands()
    plain = _plain(vectors)
    return emit(operation, kets, weights, mask, as_complex(plain) if kets.is_complex() else plain, weighting)


def _halves(rows: Rows) -> tuple[Slot, Slot]:
    """A product of several factors as one of two, of about equal dimensions. Their lengths do not count."""
    dims, factors = rows.dims, rows.separate().factors
    cut = min(range(1, len(dims)), key=lambda cut: max(math.prod(dims[:cut]), math.prod(dims[cut:])))
    first, second = [
        part[0] if len(part) == 1 else kron([unit(x) for x in part]) for part in (factors[:cut], factors[cut:])
    ]
    return first, second


def _of_pairs(first: Slot, second: Slot, vectors: Slot) -> Slot:
    batch = joint(first.shape[:-1], second.shape[:-1])
    return emit(MEASURE_PRODUCT, *alike(expand(first, *batch), expand(second, *batch), vectors))


def _of_unit_kets(kets: Rows, vectors: Rows) -> Iterator[Slot]:
    """`[..., G]` for kets `[..., D]` that are not split into blocks."""
    yield _fused(MEASURE_KETS, kets.map(lambda slot, own: slot.unsqueeze(-own)), vectors)
    if kets.gate is not None:
        # ⟨v|gate ⊙ x⊗y⟩ = ⟨v ⊙ conj(gate)|x⊗y⟩. The operation scales these vectors to length one, which is undone.
        folded = contract("gd,d*->gd", unit(_plain(vectors)), unit(kets.gate.flatten()))
        passed = contract("...g,g->...g", _of_pairs(kets.factors[0], kets.factors[1], folded), squared_norm(folded))
        yield times(passed, reciprocal(kets.transmitted()), 1)
    elif not kets.is_plain:
        yield _of_pairs(*_halves(kets), _plain(vectors))
    if not vectors.is_plain:  # contract the kets with one half of each vector, and then with the other
        first, second = [unit(half) for half in _halves(vectors)]
        whole = unit(_plain(kets))
        half = contract("...ij,gj*->...ig", whole.reshape(*whole.shape[:-1], first.shape[-1], second.shape[-1]), second)
        yield squared_modulus(contract("...ig,gi*->...g", half, first))


def _by_blocks(kets: Rows, vectors: Rows, log: bool, scaled: bool) -> Slot:
    """`[..., G]` for kets `[..., D]`: the product over the blocks of factors that both can be cut into."""
    if kets.sites > 1 and vectors.sites == kets.sites:
        stacked = [x.factors[0].reshape(*x.factors[0].shape[:-1], x.sites, x.dims[0]) for x in (kets, vectors)]
        return emit(MEASURE_SITES, *alike(*stacked), log, scaled)
    pairs = [(kets, vectors)]
    if kets.gate is None and not (kets.is_plain or vectors.is_plain):
        ours, theirs = kets.separate().factors, vectors.separate().factors
        pairs = [(Rows(ours[a]), Rows(theirs[b])) for a, b in common_blocks(kets.dims, vectors.dims)]
    found = [cheapest(_of_unit_kets(*pair)) for pair in pairs]
    if scaled:
        found = [contract("...->...", x, scale=math.prod(y.dims)) for x, (_, y) in zip(found, pairs, strict=True)]
    return _total([elementwise(x, "log") for x in found]) if log else product(found)


def _total(slots: Sequence[Slot]) -> Slot:
    return slots[0] if len(slots) == 1 else add(_total(slots[: len(slots) // 2]), _total(slots[len(slots) // 2 :]))


def of_each_ket(rows: Rows, vectors: Rows, log: bool = False, scaled: bool = False) -> Slot:
    """`[..., R, G]` for the unit kets of the rows. With `scaled` it is D times the probability."""
    factors = tuple([select(factor, rows.mask, 1) for factor in rows.factors])
    return _by_blocks(Rows(factors, gate=rows.gate, sites=rows.sites), vectors, log, scaled)


def of_rows(rows: Rows, vectors: Rows, positive: bool, scaled: bool) -> Iterator[Slot]:
    """`[..., G]`. With `scaled` it is D times that, which does not underflow for a product of many factors."""
    if not (rows.is_plain and vectors.is_plain) or scaled:
        each = of_each_ket(rows, vectors, scaled=scaled)
        if rows.is_one_unit_ket:
            yield each.reshape(*each.shape[:-2], each.shape[-1])
        else:
            yield contract("...r,...rg->...g", rows.coefficients(), each)
    if not scaled:
        yield _fused(MEASURE_KETS, rows, vectors)
        if positive:  # otherwise its rounding would be hard to tell from a negative value
            yield _fused(MEASURE_KETS_VIA_MATRIX, rows, vectors)


def of_matrices(matrices: Matrices, vectors: Rows) -> Iterator[Slot]:
    plain = _plain(vectors)
    if matrices.entries.is_complex() or plain.is_complex():
        for operation in (MEASURE_MATRIX_PROJECTORS, MEASURE_MATRIX_MATVEC):
            yield emit(operation, as_complex(matrices.entries), as_complex(plain))


def largest(kets: Rows, vectors: Rows, over: Slot, batch: Sequence[Any]) -> Iterator[Slot]:
    """The maximum for one unit ket each, along the last axis of a mask over the first batch axes."""
    first, rest = labels(over.ndim - 1), labels(len(batch) - over.ndim, over.ndim)

    def moved(slot: Slot, own: str) -> Slot:
        whole = expand(slot.reshape(*slot.shape[: len(batch)], *slot.shape[len(batch) + 1 :]), *batch)
        return contract(f"{first}t{rest}{own}->{first}{rest}t{own}", whole)

    factors = kets.factors if kets.is_plain or kets.gate is not None else _halves(kets)
    mask = moved(over.reshape(*over.shape, *[1] * len(rest), 1), "")
    operands = moved(factors[0], "d"), moved(factors[1], "d") if len(factors) > 1 else None, kets.gate
    *states, plain = alike(*operands, _plain(vectors))
    yield emit(MEASURE_MAX, *states, mask, plain)
