"""Views: the links that only rearrange the batch.

A view whose shape may vary between calls takes it from an empty tensor `[..., 0]`, so that one plan serves all shapes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from qlayers.ops.pool.picked_rows import PICKED_ROWS
from qlayers.planning.chain.link import Link, Planner
from qlayers.planning.contraction import contract, labels
from qlayers.planning.forms import Matrices, Rows
from qlayers.planning.slots import expand, ranked, select, take
from qlayers.runtime.stages import Slot, emit


class View(Link):
    """Each state is one of the parent's states, or zero. A subclass defines how a slot is rearranged."""

    passes_tables = True

    def move(self, slot: Slot, own: int) -> Slot:
        """Rearrange a slot from the parent's batch to the link's. The slot has `own` axes after the batch."""
        raise NotImplementedError

    def source(self) -> Link:
        return self.parent

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (rows := planner.rows(self.source())) is not None:
            yield rows.map(self.move)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield planner.matrices(self.source(), packed).map(self.move)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield self.move(planner.read(self.source(), operators), 1)

    def sizes(self, planner: Planner, by_norm: bool) -> Slot:
        return self.move(self.source().sizes(planner, by_norm), 0)


def flat(slot: Slot, batch: tuple[Any, ...]) -> Slot:
    """Expand a slot to the whole batch, and flatten the batch into one axis."""
    return expand(slot, *batch).reshape(math.prod(batch), *slot.shape[len(batch) :])


class NewAxes(View):
    """Inserts axes of size one at these places of the new batch."""

    def __init__(self, parent: Link, places: tuple[int, ...]) -> None:
        self.places = places
        super().__init__((parent,), (), (places,), self._with_ones(parent.batch), parent.dim, parent.kind)

    def _with_ones(self, shape: tuple[Any, ...]) -> list[Any]:
        sizes = list(shape)
        for place in self.places:
            sizes.insert(place, 1)
        return sizes

    def move(self, slot: Slot, own: int) -> Slot:
        return slot.reshape(*self._with_ones(slot.shape))

    def _parents_skipping(self) -> tuple[Link, ...]:
        assert self.wanted is not None
        shape = [size for place, size in enumerate(self.wanted.shape) if place not in self.places]
        return (self.parent.skipping(self.wanted.reshape(*shape)),)


class Expand(View):
    """The parent, broadcast to a larger batch. Nothing is copied until a result needs the whole batch."""

    def __init__(self, parent: Link, shaped: Any) -> None:
        super().__init__((parent,), (shaped,), (), shaped.shape[:-1], parent.dim, parent.kind)

    def move(self, slot: Slot, own: int) -> Slot:
        return ranked(slot, len(self.batch) + own)


class Reshape(View):
    def __init__(self, parent: Link, shaped: Any) -> None:
        super().__init__((parent,), (shaped,), (), shaped.shape[:-1], parent.dim, parent.kind)

    def move(self, slot: Slot, own: int) -> Slot:
        batch, tail = slot.shape[: slot.ndim - own], slot.shape[slot.ndim - own :]
        if all([size == 1 for size in batch]):
            return slot.reshape(*[1] * len(self.batch), *tail)
        return expand(slot, *self.parent.batch).reshape(*self.batch, *tail)

    def _parents_skipping(self) -> tuple[Link, ...]:
        assert self.wanted is not None
        return (self.parent.skipping(expand(self.wanted, *self.batch).reshape(*self.parent.batch)),)


def share_no_axis(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all([1 in sizes for sizes in zip(first[::-1], second[::-1], strict=False)])


def all_pairs(planner: Planner, states: Link, operators: Link) -> Slot:
    """tr(ρσ) for batches that share no axis. One is read as a list of operators, through the other's chain."""
    rank = max(len(states.batch), len(operators.batch))
    listed = Reshape(operators, operators.held.reshape(math.prod(operators.batch), 0))
    found = ranked(planner.read(states, listed), rank + 1)
    ours, theirs = labels(rank), labels(rank, rank)
    found = found.reshape(*found.shape[:-1], *[1] * (rank - len(operators.batch)), *operators.batch)
    found = contract(f"{ours}{theirs}->{''.join(map(str.__add__, ours, theirs))}", found)
    return found.reshape(*[a * b for a, b in zip(found.shape[::2], found.shape[1::2], strict=True)])


class Index(View):
    """The parent's states at the picks `[...]`, which index its flattened batch. A pick of −1 gives the zero state.

    `finite` promises that the states that are not picked hold no NaN, and are too few to be worth skipping.
    """

    def __init__(self, parent: Link, picks: Any, finite: bool = False) -> None:
        self.finite = finite
        super().__init__((parent,), (picks,), (finite,), picks.shape, parent.dim, parent.kind)

    def batched(self) -> list[bool] | None:
        return [*[False] * len(self.parent.tensors), True]

    @property
    def picks(self) -> Slot:
        return select(self.own[0], self.wanted)

    @property
    def is_finite(self) -> bool:
        return self.finite and self.wanted is None

    def _parents_skipping(self) -> tuple[Link, ...]:
        return self.parents

    def source(self) -> Link:
        """The parent, with the states that are not picked skipped."""
        if self.is_finite:
            return self.parent
        if vars(self).get("_source", (None,))[0] is not self:
            picked = emit(PICKED_ROWS, self.picks.flatten(), math.prod(self.parent.batch))
            self._source = self, self.parent.skipping(picked.reshape(*self.parent.batch))
        return self._source[1]

    def move(self, slot: Slot, own: int) -> Slot:
        return take(flat(slot, self.parent.batch), self.picks)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        # A base needs no mask, since its kets that are not picked are never copied.
        for parent in dict.fromkeys((self.source(), *[self.parent] * (not self.parent.parents))):
            if (rows := planner.rows(parent)) is not None:
                yield rows.map(self.move)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield planner.matrices(self.source() if self.parent.parents else self.parent, packed).map(self.move)
