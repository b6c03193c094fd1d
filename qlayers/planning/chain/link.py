"""The base class of the links in a state's chain.

A link is plain data: its parents, its own tensors and its options. Making a state only works out each link's shape. To
plan a state, the same links are built again with slots (placeholders) in place of the tensors. The planner then asks
each link for its candidates: ways to compute it as kets (`Rows`) or as matrices, or to read it. To read a state is to
compute tr(ρ A_g) for some operators A_g. A link offers every correct candidate, and the planner picks the cheapest.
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

# A link's `kind` says what is known by construction: nothing, that the state is positive semidefinite, or that it is a
# true state, which is positive and has a trace of one or zero.
ANY, POSITIVE, TRUE = range(3)

# Flags that a link inherits from its parents.
MAPPED = 1  # the chain contains a map
UNBOUNDED = 2  # one of its maps may change the trace by any factor
RESCALED = 4  # the result of such a map was then scaled by a factor of any size
RAGGED = 8  # the number of kets depends on the values of offsets
CARRIED = 16  # the chain contains a state that a loop carries from step to step
ENLARGED = 32  # a tensor product or a channel has raised the dimension, and no later map has lowered it
FOLDED = 64  # the chain contains a run of channels that was folded into one link


class Planner(Protocol):
    """What a link may ask the planner for. Each answer is the cheapest candidate, and is planned only once."""

    def rows(self, link: Link) -> Rows | None: ...
    def matrices(self, link: Link, packed: bool) -> Matrices: ...
    def read(self, link: Link, operators: Link) -> Slot: ...
    def read_largest(self, link: Link, operators: Link, over: Slot) -> Slot: ...
    def paired(self, first: Link, second: Link) -> Slot: ...
    def trace(self, link: Link) -> Slot: ...


class Link(Tree):
    """A batch of states.

    A subclass defines `as_rows` or `as_matrices`, and also `pull_back` if it can be read by reading its parents.
    """

    flags: int
    wanted: Slot | None = None  # in a plan, a mask of the states whose values are used; see `skipping`
    is_read_through = False  # whether it must be read through `pull_back`, since computing it would lose precision
    passes_tables = False  # whether it can be read from the cached outcomes of a frozen table
    # Outside plans, the states that share a link note here what it has cost them. See `states.keeping`.
    kept: Link | None = None  # the same states as one base, with their maps applied
    last_keeping = object()  # a token that is replaced whenever any link is kept
    unkept_at: object = None  # while this is that token, the chain is known to hold no kept link
    uses = 0  # how often it has been read, extended or converted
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
        self.length: int = length  # the number of links in the chain, counting each use
        self.held: Any = parents[0].held if parents else own[0]  # gives the state's dtype and device

    def remade(self, parents: Sequence[Link], own: Sequence[Any]) -> Link:
        """The same kind of link with the same options, of other parents and tensors."""
        make: Any = type(self)
        return make(*parents, *own, *self.signature[2])

    @property
    def parent(self) -> Link:
        return self.parents[0]

    @property
    def num_kets(self) -> Any:
        """The number of kets in each state, or None if the state is dense."""
        return self.parent.num_kets

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        """The dimensions of the factors if the kets are tensor products with no gate, and otherwise None."""
        return self.parent.factor_dims if self.parents else None

    @property
    def is_real(self) -> bool:
        return not any([x is not None and x.is_complex() for x in self.own]) and all([x.is_real for x in self.parents])

    def weightings(self) -> list[Any]:
        """The real tensors in the chain that hold weights of its kets."""
        return [weights for parent in self.parents for weights in parent.weightings()]

    def few(self, count: Any) -> Any:
        """The count itself, or None if that many kets are known to take more memory than a matrix."""
        return None if count is None or known(count > self.dim) else count

    def batched(self) -> list[bool] | None:
        """For each of `tensors`, whether it starts with the batch axes. If not, the whole batch shares it.

        The result is None if the state cannot be indexed simply by indexing those tensors.
        """
        return None

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        """Candidates that compute the states as kets."""
        return iter(())

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        """Candidates that compute the states as matrices. `packed` says whether the caller wants them packed."""
        return iter(())

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        """Candidates that compute tr(ρ A_g), `[..., G]`, by reading the parents. The operators have the batch `[G]`."""
        return iter(())

    def pull_back_paired(self, planner: Planner, other: Link) -> Iterator[Slot]:
        """tr(ρσ), `[...]`, for states σ whose batch broadcasts with the link's, by pairing the parents."""
        return iter(())

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        """Candidates for the maximum of tr(ρ A_g) along one batch axis, which do not store all the outcomes.

        `over` is a mask over the leading batch axes, and the maximum is along its last axis.
        """
        return iter(())

    def sizes(self, planner: Planner, by_norm: bool) -> Slot:
        """For true states: zero for each zero state, and positive for the others. With `by_norm`, the kets' norms."""
        return planner.trace(self).detach()

    def skipping(self, wanted: Slot | None) -> Link:
        """A link with the same states where the mask `wanted` is true, and arbitrary finite states elsewhere.

        That saves work, and keeps a NaN in an unused state out of the gradients of shared operands.
        """
        if wanted is None:
            return self
        twins = vars(self).setdefault("_twins", {})  # one copy for each mask, so that each is planned once
        wanted = both(self.wanted, any_to(wanted, self.batch))
        if wanted not in twins:
            twin = twins[wanted] = copy.copy(self)
            twin.wanted = wanted
            twin.parents = twin._parents_skipping()
        return twins[wanted]

    def _parents_skipping(self) -> tuple[Link, ...]:
        """The parents, with the same states skipped. This default needs their batches to broadcast to the link's."""
        return tuple([parent.skipping(self.wanted) for parent in self.parents])

    def cleared(self, slot: Slot, own: int) -> Slot:
        """A slot of this link with `own` axes after the batch, zeroed for the states that are not wanted."""
        batch = slot.shape[: slot.ndim - own]
        if self.wanted is None or (self.parents and all([size == 1 for size in batch])):  # a shared operator stays
            return slot
        return select(slot, any_to(self.wanted, batch), own)


class Derived(Link):
    """A link that is planned as a chain of other links."""

    def definition(self, planner: Planner) -> Link:
        raise NotImplementedError

    def _defined(self, planner: Planner) -> Link:
        if vars(self).get("_definition", (None,))[0] is not self:  # a copy from `skipping` needs its own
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
