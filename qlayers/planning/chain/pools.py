"""Pools: weighted sums of states over the last batch axis, in sliding windows along it, or between offsets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qlayers.ops.pool.cut_segments import CUT_SEGMENTS
from qlayers.ops.pool.pool import POOL
from qlayers.ops.pool.pool_max import POOL_MAX
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS
from qlayers.ops.pool.segment_weights import SEGMENT_WEIGHTS
from qlayers.ops.pool.window_picks import WINDOW_PICKS
from qlayers.planning import forms
from qlayers.planning.chain.link import ANY, POSITIVE, RAGGED, RESCALED, TRUE, UNBOUNDED, Derived, Link, Planner
from qlayers.planning.chain.views import Index, flat
from qlayers.planning.contraction import contract
from qlayers.planning.forms import Mapper, Matrices, Rows
from qlayers.planning.measure import is_bounded
from qlayers.planning.slots import (
    any_to,
    both,
    expand,
    linear_in_rows,
    numbering,
    ones,
    reciprocal,
    select,
    take,
    times,
)
from qlayers.runtime.record import Operation
from qlayers.runtime.sizes import at_most
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import broadcast, known

_ALWAYS_WHOLE = 16  # windows up to this length are not shortened to the sequence's length


class Tokens(NamedTuple):
    """Tokens as the pooling kernels take them: each is an index, or pick, into the states of `base`."""

    base: Link
    picks: Slot
    weights: Slot | None
    finite: bool  # see `Index`

    def source(self) -> Link:
        return Index(self.base, self.picks, self.finite).source()


def _mapped(values: Slot | Matrices, function: Mapper) -> Slot | Matrices:
    return function(values, 1) if isinstance(values, Slot) else values.map(function)


def _pool(operation: Operation, source: Link, arguments: tuple[Any, ...], values: Slot, own: int) -> Slot:
    return linear_in_rows(flat(values, source.batch), lambda rows: emit(operation, rows, *arguments))


class Pool(Link):
    """A weighted sum of tokens, which are the parent's states broadcast against the weights and the mask.

    The weights and the mask have as many axes as the parent's batch. The weightings "trace" and "norm" need a parent of
    true states. With "given", the weights are used as they are, and `kind` is the kind that a sum of true tokens would
    have.
    """

    passes_tables = True

    def __init__(
        self, parent: Link, own: tuple[Any, ...], weighting: str, kind: int, options: tuple[Any, ...] = ()
    ) -> None:
        self.weights, self.mask, self.weighting = own[0], own[1], weighting
        self.tokens = parent.batch
        for tensor in (self.weights, self.mask):
            if tensor is not None:
                self.tokens = broadcast("the tokens, their weights and their mask", self.tokens, tensor.shape)
        known_kind = kind if kind < parent.kind else parent.kind
        super().__init__((parent,), own, (weighting, kind, *options), self._batch(own), parent.dim, known_kind)

    def _batch(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        raise NotImplementedError

    def weightings(self) -> list[Any]:
        return super().weightings() + [self.weights] * (self.weights is not None)

    def _parents_skipping(self) -> tuple[Link, ...]:
        return self.parents

    def _tokens(self) -> Tokens:
        """If the parent is an `Index`, the tokens use its picks directly, so that no state or outcome is copied."""
        parent = self.parent
        if isinstance(parent, Index):
            base, picks, finite = parent.parent, parent.picks, parent.is_finite
        else:
            base, picks, finite = parent, numbering(self.held, *parent.batch), True
        picks = select(expand(picks, *self.tokens), self.mask)
        finite = finite and self.mask is None and self.wanted is None
        return Tokens(base, picks, self.weights and expand(self.weights, *self.tokens), finite)

    def _places(self) -> Slot:
        """Picks of the tokens' own weights. They leave out the masked ones, which may be NaN."""
        return select(numbering(self.held, *self.tokens), self.mask)

    def _bounds(self, values: Slot | Matrices) -> bool:
        """Whether the sums are means of probabilities, which the kernel then clamps to at most one."""
        return self.weighting != "given" and isinstance(values, Slot) and is_bounded(values)

    def _operands(self, planner: Planner, tokens: Tokens, source: Link) -> tuple[Slot | None, Slot, Slot | None]:
        """The sizes, picks and weights that the pooling kernels take."""
        if self.weighting == "given":
            return None, tokens.picks, tokens.weights
        sizes = flat(source.sizes(planner, self.weighting == "norm"), source.batch)
        return sizes if self.weighting == "norm" else sizes.detach(), tokens.picks, tokens.weights


class Mix(Pool):
    """The sum over the last batch axis."""

    def __init__(self, parent: Link, weights: Any, mask: Any, weighting: str, kind: int) -> None:
        super().__init__(parent, (weights, mask), weighting, kind)

    def _batch(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.tokens[:-1]

    @property
    def num_kets(self) -> Any:
        each = self.parent.num_kets
        return None if each is None else each * self.tokens[-1]

    def batched(self) -> list[bool] | None:
        inner, shapes = self.parent.batched(), [self.parent.batch, *[x.shape for x in self.own if x is not None]]
        return inner and [*inner, True, True] if all([tuple(x[:-1]) == self.batch for x in shapes]) else None

    def _tokens(self) -> Tokens:
        tokens = super()._tokens()
        return tokens._replace(picks=select(tokens.picks, self.wanted, 1))

    def _counting(self) -> Slot | None:
        return both(self.mask, self.wanted and self.wanted.unsqueeze(-1))

    def _coefficients(self, planner: Planner, parent: Link) -> Slot:
        if self.weighting == "given":
            return expand(select(self.weights or ones(self.held, *self.tokens), self._counting()), *self.tokens)
        sizes = select(parent.sizes(planner, self.weighting == "norm"), self._counting())
        return forms.coefficients(expand(sizes, *self.tokens), self.weights, self.weighting)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        counting = self._counting()
        parent = self.parent.skipping(counting) if self.parent.parents else self.parent
        if (rows := planner.rows(parent)) is None:
            return
        mask = both(rows.mask, counting and counting.unsqueeze(-1))
        if rows.is_one_unit_ket and rows.is_plain:  # the kernels then compute the coefficients themselves
            rows = rows._replace(weights=self.weights and self.weights.unsqueeze(-1), weighting=self.weighting)
        else:
            rows = rows._replace(mask=mask).weighed(self._coefficients(planner, self.parent.skipping(counting)))
        yield rows._replace(mask=mask).joined(self.tokens[-1])

    def _pooled(self, planner: Planner, read: Callable[[Link], Any]) -> Iterator[Any]:
        """Candidates that sum what `read` returns for the tokens: their outcomes or their matrices."""
        tokens = self._tokens()
        source = tokens.source()
        values, operands = read(source), self._operands(planner, tokens, source)
        gather = functools.partial(_pool, POOL, source, (*operands, self.weighting, self._bounds(values)))
        yield _mapped(values, gather)
        if isinstance(self.parent, Index):
            return
        # If many sums share their tokens, pooling is a matrix product. That is not offered if the sums have different
        # masks, since it would spread a NaN that only some of them mask.
        parent = self.parent.skipping(self._counting())
        values = read(parent)
        shared = (values if isinstance(values, Slot) else values.entries).shape[: len(self.tokens)]

        def multiply(slot: Slot, own: int) -> Slot:
            rows = expand(slot, *shared[:-1], self.tokens[-1]).flatten(-own).as_real()
            found = contract("...l,...lf->...f", self._coefficients(planner, parent), rows)
            return found.view(slot.dtype, *found.shape[:-1], *slot.shape[-own:])

        if self.mask is None or any_to(self.mask, shared).shape == self.mask.shape:
            yield _mapped(values, multiply)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        return self._pooled(planner, functools.partial(planner.matrices, packed=packed))

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        return self._pooled(planner, functools.partial(planner.read, operators=operators))

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        tokens, rest = self._tokens(), self.batch[over.ndim :]
        source = tokens.source()
        values = flat(planner.read(source, operators), source.batch)
        sizes, *each = self._operands(planner, tokens, source)
        picks, weights = [x and x.reshape(*over.shape, math.prod(rest), self.tokens[-1]) for x in each]
        found = emit(POOL_MAX, values, sizes, picks, weights, over, self.weighting, self._bounds(values))
        yield found.reshape(*over.shape[:-1], *rest, values.shape[-1])


class Windows(Pool, Derived):
    """A sum over the window that starts at each position of the last batch axis. Several lengths add another axis."""

    def __init__(self, parent: Link, weights: Any, mask: Any, weighting: str, kind: int, window: Any) -> None:
        self.lengths, self.several = (window, True) if isinstance(window, tuple) else ((window,), False)
        super().__init__(parent, (weights, mask), weighting, kind, (window,))

    def _batch(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self.tokens, len(self.lengths)) if self.several else self.tokens

    @property
    def num_kets(self) -> Any:
        each, longest = self.parent.num_kets, max(self.lengths)
        if longest > _ALWAYS_WHOLE and known(longest > self.tokens[-1]):
            longest = self.tokens[-1]
        return None if each is None else each * longest

    def definition(self, planner: Planner) -> Link:
        tokens, longest = self._tokens(), max(self.lengths)
        longest = longest if longest <= _ALWAYS_WHOLE else at_most(self.tokens[-1], longest)

        def cut(picks: Slot) -> Slot:
            return emit(WINDOW_PICKS, picks, self.lengths, len(self.lengths), longest).reshape(*self.batch, longest)

        weights = tokens.weights and take(tokens.weights.flatten(), cut(self._places()))
        index = Index(tokens.base, cut(tokens.picks), tokens.finite)
        return Mix(index, weights, None, self.weighting, self.kind).skipping(self.wanted)


class Segments(Pool):
    """Sums over sets of a flat list of tokens `[N]`. The sets start at the offsets `[B]`.

    `longest` is an empty tensor `[n, 0]`, where n is the size of the largest set, or None if that is not known.
    """

    def __init__(
        self, parent: Link, weights: Any, mask: Any, offsets: Any, longest: Any, weighting: str, kind: int
    ) -> None:
        self.offsets, self.longest = offsets, None if longest is None else longest.shape[0]
        super().__init__(parent, (weights, mask, offsets, longest), weighting, kind)
        self.flags |= RAGGED

    def _batch(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(own[2].shape)

    @property
    def num_kets(self) -> Any:
        each = self.parent.num_kets
        return None if each is None or self.longest is None else each * self.longest

    def _cut(self, picks: Slot, pieces: Any, length: Any) -> tuple[Slot, Slot, Slot]:
        return emit(CUT_SEGMENTS, picks, self.offsets, pieces, length)

    def _pieces(self) -> tuple[Any, Any]:
        """The number and the length of equal pieces that hold the sets. Twice as many pieces as sets always suffice."""
        (sets,), (count,) = self.batch, self.tokens
        return 2 * sets, count // sets + 1

    def _tokens(self) -> Tokens:
        tokens = super()._tokens()
        if self.wanted is None or self.batch == (0,):
            return tokens
        # States that only unwanted sets pick are skipped.
        picks, _, owners = self._cut(tokens.picks, *self._pieces())
        picks = select(picks, take(expand(self.wanted, *self.batch), owners), 1)
        return tokens._replace(base=Index(tokens.base, picks, tokens.finite).source(), finite=True)

    def _padded(self, tokens: Tokens, weights: Slot | None, weighting: str, pieces: Any, length: Any) -> Link:
        places = self._cut(self._places(), pieces, length)[0]
        index = Index(tokens.base, self._cut(tokens.picks, pieces, length)[0], tokens.finite)
        return Mix(index, weights and take(weights, places), None, weighting, self.kind)

    def _pooled(self, planner: Planner, read: Callable[[Link], Any]) -> Any:
        tokens = self._tokens()
        source = tokens.source()
        values = read(source)
        arguments = *self._operands(planner, tokens, source), self.offsets, self.weighting, self._bounds(values)
        return _mapped(values, functools.partial(_pool, POOL_SEGMENTS, source, arguments))

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if self.longest is not None:
            tokens = self._tokens()
            rows = planner.rows(self._padded(tokens, tokens.weights, self.weighting, self.batch[0], self.longest))
            yield from [rows] if rows is not None else []

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield self._pooled(planner, functools.partial(planner.matrices, packed=packed))
        if self.batch == (0,):
            return
        tokens, (pieces, length) = self._tokens(), self._pieces()
        sizes, picks, weights = self._operands(planner, tokens, tokens.source())
        if sizes is not None:
            weights = emit(SEGMENT_WEIGHTS, take(sizes, picks), weights, self.offsets, self.weighting)
        each = self._padded(tokens, weights, "given", pieces, length)
        arguments = None, numbering(self.held, pieces), None, self._cut(picks, pieces, length)[1], "given", False
        yield planner.matrices(each, packed).map(functools.partial(_pool, POOL_SEGMENTS, each, arguments))

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield self._pooled(planner, functools.partial(planner.read, operators=operators))


class Scale(Link):
    """Each state times a real factor, which broadcasts. `kind` is the kind that a true state has after scaling.

    A factor is `mild` if it is known to be so close to one that a product of several cannot overflow.
    """

    passes_tables = True

    def __init__(self, parent: Link, factor: Any, kind: int, mild: bool) -> None:
        batch = parent.batch if factor.ndim == 0 else broadcast("the factor and the state", factor.shape, parent.batch)
        flags = RESCALED if parent.flags & UNBOUNDED and not mild else 0
        super().__init__((parent,), (factor,), (kind, mild), batch, parent.dim, min(kind, parent.kind), flags)

    def weightings(self) -> list[Any]:
        return [*super().weightings(), self.own[0]]

    def batched(self) -> list[bool] | None:
        inner, shape = self.parent.batched(), tuple(self.own[0].shape)
        return (
            inner and [*inner, bool(shape)] if self.parent.batch == self.batch and shape in ((), self.batch) else None
        )

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (rows := planner.rows(self.parent)) is not None:
            yield rows.weighed(self.cleared(self.own[0], 0))

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield planner.matrices(self.parent, packed).weighed(self.cleared(self.own[0], 0))

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield times(planner.read(self.parent, operators), self.cleared(self.own[0], 0), 1)

    def pull_back_paired(self, planner: Planner, other: Link) -> Iterator[Slot]:
        yield times(planner.paired(self.parent, other), self.cleared(self.own[0], 0))


class Normalize(Derived):
    """Each state divided by its trace, or zero where the trace is zero."""

    passes_tables = True

    def __init__(self, parent: Link) -> None:
        flags = RESCALED if parent.flags & UNBOUNDED else 0
        super().__init__((parent,), (), (), parent.batch, parent.dim, TRUE if parent.kind >= POSITIVE else ANY, flags)

    def definition(self, planner: Planner) -> Link:
        return Scale(self.parent, reciprocal(planner.trace(self.parent)), POSITIVE, False)
