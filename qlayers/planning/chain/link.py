"""What every link of a state's chain has.

A link is plain data: its parents, its own tensors and its options. When a state is made, a link only works out its
shape. When a state is planned, the same links are made again with slots in the place of the tensors, and the planner
asks each for its ways to be held or read. A link offers every way that is right, and never chooses between them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from qlayers.planning.forms import Matrices, Rows
from qlayers.planning.slots import any_to, both, select
from qlayers.runtime.plans import Tree
from qlayers.runtime.stages import Slot
from qlayers.runtime.tensors import known

# What is known of a state by its making: nothing, that it is positive, or that it is also of trace one or zero.
ANY, POSITIVE, TRUE = range(3)

# Flags that a link inherits from its parents.
MAPPED = 1  # a map is still to be applied
UNBOUNDED = 2  # one of those maps may change the trace by any factor
RESCALED = 4  # and the result was scaled by a factor of any size
RAGGED = 8  # the number of kets was read off the values of offsets
CARRIED = 16  # it goes back to a state that a loop carries
ENLARGED = 32  # a subsystem was joined to it, and none has been traced out since


class Planner(Protocol):
    """What a link may ask for. Each answer is the cheapest one, and is planned once."""

    def rows(self, link: Link) -> Rows | None: ...
    def matrices(self, link: Link, packed: bool) -> Matrices: ...
    def read(self, link: Link, operators: Link) -> Slot: ...
    def read_largest(self, link: Link, operators: Link, over: Slot) -> Slot: ...
    def paired(self, first: Link, second: Link) -> Slot: ...
    def trace(self, link: Link) -> Slot: ...


class Link(Tree):
    """A batch of states. A subclass gives `as_rows` or `as_matrices`, and `pull_back` if a reader can pass it."""

    flags: int
    wanted: Slot | None = None  # in a plan, a mask of the states that anything reads; see `skipping`
    is_read_through = False  # whether a reader must pass it, since its own states would lose digits
    passes_tables = False  # whether the outcomes of a frozen table's states are enough to read it
    # Outside plans, the states that share a link note here what it has cost them. See `DensityMatrix._note_read`.
    kept: Link | None = None  # the same states as one base, with their maps applied
    spent = -1.0  # on reads after the first, of this link or of those that it extends, in the planner's estimate

    def __init__(
        self,
        parents: tuple[Link, ...],
        own: tuple[Any, ...],
        options: tuple[Any, ...],
        batch: Sequence[Any],
        dim: Any,
        kind: int,
        flags: int = 0,
    ) -> None:
        signature: tuple[Any, ...] = self.__class__.__name__, len(own), options
        tensors: tuple[Any, ...] = ()
        length = 1
        for parent in parents:
            signature += (parent.signature,)
            tensors += parent.tensors
            length += parent.length
            flags |= parent.flags
            if parent.spent > self.spent:
                self.spent = parent.spent
        self.signature = signature
        self.tensors = tensors + own
        self.parents, self.own = parents, own
        self.batch = (*batch,)
        self.dim, self.kind, self.flags = dim, kind, flags
        self.length: int = length  # the number of links, each as often as it is used
        self.held: Any = parents[0].held if parents else own[0]  # it has the state's precision and device

    @property
    def parent(self) -> Link:
        return self.parents[0]

    @property
    def num_kets(self) -> Any:
        """How many kets make up each state, or None if it counts as dense."""
        return self.parent.num_kets

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        """The dimensions of the factors, if its kets are plain tensor products."""
        return self.parent.factor_dims if self.parents else None

    @property
    def is_real(self) -> bool:
        return not any([x is not None and x.is_complex() for x in self.own]) and all([x.is_real for x in self.parents])

    def weightings(self) -> list[Any]:
        """The real tensors of the chain that weigh its kets."""
        return [weights for parent in self.parents for weights in parent.weightings()]

    def few(self, count: Any) -> Any:
        """The count, or None if matrices would be smaller than so many kets."""
        return None if count is None or known(count > self.dim) else count

    def batched(self) -> list[bool] | None:
        """For each of the tensors, whether it starts with batch axes. Otherwise the whole batch shares it.

        It is None unless indexing the tensors with batch axes is all that indexing the state takes.
        """
        return None

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        return iter(())

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        """`packed` says which layout the caller will convert them to."""
        return iter(())

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        """tr(ρ A_g), `[..., G]`, for operators with the batch `[G]`, by reading the parents."""
        return iter(())

    def pull_back_paired(self, planner: Planner, other: Link) -> Iterator[Slot]:
        """tr(ρσ), `[...]`, for states σ whose batch broadcasts with the link's, by pairing the parents."""
        return iter(())

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        """The maximum of that along the last axis of a mask over the first batch axes, without storing it."""
        return iter(())

    def sizes(self, planner: Planner, by_norm: bool) -> Slot:
        """For a true state: zero where it is zero, and else positive. `by_norm` asks for the norms of its kets."""
        return planner.trace(self).detach()

    def skipping(self, wanted: Slot | None) -> Link:
        """The same states where a mask over the batch is true, and any finite ones elsewhere.

        That saves their products, and keeps a NaN that nothing reads out of the gradients of shared operands.
        """
        if wanted is None:
            return self
        twins = vars(self).setdefault("_twins", {})  # one for each mask, so that the planner answers for it once
        wanted = both(self.wanted, any_to(wanted, self.batch))
        if wanted not in twins:
            twin = twins[wanted] = copy.copy(self)
            twin.wanted = wanted
            twin.parents = twin._parents_skipping()
        return twins[wanted]

    def _parents_skipping(self) -> tuple[Link, ...]:
        """This is for parents whose batches broadcast to the link's."""
        return tuple([parent.skipping(self.wanted) for parent in self.parents])

    def cleared(self, slot: Slot, own: int) -> Slot:
        """One of the link's own tensors, with zeros for the states that nothing reads."""
        batch = slot.shape[: slot.ndim - own]
        if self.wanted is None or all([size == 1 for size in batch]):
            return slot
        return select(slot, any_to(self.wanted, batch), own)


class Derived(Link):
    """A link that is planned as a chain of other links."""

    def definition(self, planner: Planner) -> Link:
        raise NotImplementedError

    def _defined(self, planner: Planner) -> Link:
        if vars(self).get("_definition", (None,))[0] is not self:  # a twin from `skipping` has its own
            self._definition = self, self.definition(planner)
        return self._definition[1]

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (rows := planner.rows(self._defined(planner))) is not None:
            yield rows

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield planner.matrices(self._defined(planner), packed)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield planner.read(self._defined(planner), operators)

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        return self._defined(planner).pull_back_largest(planner, operators, over)
