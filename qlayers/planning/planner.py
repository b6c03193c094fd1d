"""The search for the cheapest way to read a chain.

For each link the planner keeps the cheapest way to have its states as kets, and as matrices. To read a link, it either
meets those with the operators, or lets the link pull the reader back to its parents. That is dynamic programming over
where along the chain the state meets the reader. Matrices are always among the candidates, so no plan costs much more
than the dense formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from qlayers.ops.pool.pool_max import POOL_MAX
from qlayers.planning import measure, traces
from qlayers.planning.chain.bases import Basis, Observables, Outcomes
from qlayers.planning.chain.link import POSITIVE, Link
from qlayers.planning.chain.views import flat
from qlayers.planning.contraction import contract
from qlayers.planning.cost_model import Choice, cheapest
from qlayers.planning.forms import Matrices, Rows
from qlayers.planning.slots import expand, numbering, ranked
from qlayers.runtime.stages import Slot, emit

Form = Rows | Matrices


class Planner:
    """It answers each question once.

    Args:
        positive: whether the caller will clamp every negative value, since the result is known to be positive.
        rounded: whether the operators are computed states, whose entries carry rounding.
        scale: a factor for the outcomes that is too large to be applied at the end, since they would have underflowed.
    """

    def __init__(self, positive: bool = True, rounded: bool = True, scale: int = 1) -> None:
        self._positive, self._rounded, self._scale = positive, rounded, scale
        self._answers: dict[tuple[Any, ...], Any] = {}

    def _once(self, question: tuple[Any, ...], answer: Callable[[], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]

    def rows(self, link: Link) -> Rows | None:
        def answer() -> Rows | None:
            return Choice([_ranked(rows, link) for rows in link.as_rows(self)]).best

        return self._once(("rows", link), answer)

    def matrices(self, link: Link, packed: bool) -> Matrices:
        def answer() -> Matrices:
            choice = Choice([_ranked(each.in_layout(packed), link) for each in link.as_matrices(self, packed)])
            if choice.can_win(rows := self.rows(link)):
                choice.offer([rows.matrices(packed)])  # type: ignore[union-attr]
            return choice.made()

        return self._once(("matrices", link, packed), answer)

    def read(self, link: Link, operators: Link) -> Slot:
        """tr(ρ A_g), `[..., G]`, for operators with the batch `[G]`."""

        def answer() -> Slot:
            choice = Choice(link.pull_back(self, operators))
            if not (isinstance(operators, Outcomes) or link.is_read_through):
                choice.offer(
                    self._diagonals(link, operators, choice)
                    if isinstance(operators, Basis)
                    else self._meetings(link, operators, choice)
                )
            found = ranked(choice.made(), len(link.batch) + 1)
            return expand(found, *found.shape[:-1], *operators.batch)

        return self._once(("read", link, operators), answer)

    def trace(self, link: Link) -> Slot:
        identity = self._once(("identity", link.dim), lambda: Basis(link.held, link.dim, True))
        found = self.read(link, identity)
        return found.reshape(*found.shape[:-1])

    def read_largest(self, link: Link, operators: Link, over: Slot) -> Slot:
        rest = link.batch[over.ndim :]
        link = link.skipping(over.reshape(*over.shape, *[1] * len(rest)))
        values = flat(self.read(link, operators), link.batch)
        picks = numbering(link.held, *over.shape, math.prod(rest), 1)
        stored = emit(POOL_MAX, values, None, picks, None, over, "given", measure.is_bounded(values))
        fused = link.pull_back_largest(self, operators, over) if self._scale == 1 else ()
        return cheapest(fused, [stored]).reshape(*over.shape[:-1], *rest, *operators.batch)

    def paired(self, first: Link, second: Link) -> Slot:
        """tr(ρσ), `[...]`, of two batches that broadcast."""
        # Only the first is pulled back here, which keeps the search linear. `readers` tries both orders.
        choice = Choice(first.pull_back_paired(self, second) if self._positive else ())
        for ours, theirs, values in self._products(first, second, choice, lambda form: form):
            is_sum_of_squares = isinstance(ours, Rows) and isinstance(theirs, Rows)
            if is_sum_of_squares or self._positive:
                choice.offer([values])
            else:
                choice.offer([traces.clamped_pairs(values, ours, theirs)])
        return choice.made()

    def _diagonals(self, link: Link, basis: Basis, choice: Choice[Slot]) -> Iterator[Slot]:
        rows = self.rows(link)
        if rows is not None:
            yield contract("...r->...", rows.coefficients()).unsqueeze(-1) if basis.summed else rows.diagonal()
        for packed in (False, True):
            if choice.can_win(matrices := self.matrices(link, packed)):
                found = matrices.diagonal()
                if basis.summed:
                    yield contract("...d->...", found).unsqueeze(-1)
                else:
                    yield found if self._positive else traces.clamped_diagonal(found)

    def _products(
        self, first: Link, second: Link, choice: Choice[Slot], lift: Callable[[Any], Any]
    ) -> Iterator[tuple[Form, Form, Slot]]:
        """Each way to tr(ρσ), with the two forms that meet in it. `lift` may add batch axes to those of the first."""
        rows = self.rows(first), self.rows(second)
        if choice.can_win(*rows):
            yield from ((*rows, values) for values in traces.of_rows(lift(rows[0]), rows[1]))  # type: ignore[misc, arg-type]
        for packed in (True, False):
            ours, theirs = self.matrices(first, packed), self.matrices(second, packed)
            if choice.can_win(ours, theirs):
                yield from ((ours, theirs, values) for values in traces.of_matrices(lift(ours), theirs))
        if rows[0] is not None and choice.can_win(rows[0], theirs):
            yield from ((rows[0], theirs, values) for values in traces.of_rows_and_matrices(lift(rows[0]), theirs))
        if rows[1] is not None and choice.can_win(ours, rows[1]):
            yield from ((ours, rows[1], values) for values in traces.of_rows_and_matrices(rows[1], lift(ours)))

    def _meetings(self, link: Link, operators: Link, choice: Choice[Slot]) -> Iterator[Slot]:
        """The ways in which the link's own states meet the operators."""
        positive = link.kind >= POSITIVE and operators.kind >= POSITIVE

        def finished(states: Form, theirs: Form, values: Slot, scale: float) -> Slot:
            if not (self._positive or (isinstance(states, Rows) and isinstance(theirs, Rows))):
                values = ranked(values, len(link.batch) + 1)
                values = (
                    traces.clamped(values, "positive")
                    if positive
                    else traces.clamped_against(values, states, theirs, self._rounded)
                )
            return contract("...->...", values, scale=scale)

        if (theirs := self.rows(operators)) is not None:
            vectors, weights = measure.as_vectors(theirs, *operators.batch)

            def summed(values: Slot) -> Slot:
                if weights is None:
                    return values
                return contract(
                    "...gr,gr->...g", values.reshape(*values.shape[:-1], *operators.batch, weights.shape[-1]), weights
                )

            scaled = self._scale != 1 and not vectors.is_plain
            if choice.can_win(rows := self.rows(link), vectors):
                assert rows is not None
                for values in measure.of_rows(rows, vectors, link.kind >= POSITIVE and self._positive, scaled):
                    yield finished(
                        rows, theirs, summed(values), self._scale / math.prod(vectors.dims) if scaled else self._scale
                    )
                if scaled:
                    return
            if choice.can_win(matrices := self.matrices(link, False), vectors):
                for values in measure.of_matrices(matrices, vectors):
                    yield finished(matrices, theirs, summed(values), self._scale)
        for meeting in self._products(link, operators, choice, _with_an_axis):
            yield finished(*meeting, self._scale)


def _with_an_axis(form: Form) -> Form:
    return form.map(lambda slot, own: slot.unsqueeze(-own - 1))


def _ranked(form: Any, link: Link) -> Any:
    return form.map(lambda slot, own: ranked(slot, len(link.batch) + own))


def planner_for(states: Link, operators: Link, scale: int = 1) -> Planner:
    return Planner(min(states.kind, operators.kind) >= POSITIVE, not isinstance(operators, Observables), scale)
