"""Joins: the links that combine two states, into their sum or their tensor product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from qlayers.planning.chain.bases import Basis, Form
from qlayers.planning.chain.link import ENLARGED, POSITIVE, Link, Planner
from qlayers.planning.chain.views import NewAxes
from qlayers.planning.contraction import contract
from qlayers.planning.forms import Matrices, Rows, kron
from qlayers.planning.slots import add, concat, expand, ranked
from qlayers.runtime.sizes import fixed
from qlayers.runtime.stages import Slot
from qlayers.runtime.tensors import broadcast, known


class Sum(Link):
    def __init__(self, first: Link, second: Link) -> None:
        batch, kind = broadcast("the two states", first.batch, second.batch), min(first.kind, second.kind, POSITIVE)
        super().__init__((first, second), (), (), batch, first.dim, kind)

    @property
    def num_kets(self) -> Any:
        first, second = [parent.num_kets for parent in self.parents]
        return None if first is None or second is None else self.few(first + second)

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        first, second = [parent.factor_dims for parent in self.parents]
        return first if first == second else None

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        first, second = [planner.rows(parent) for parent in self.parents]
        if first is None or second is None:
            return
        alike = not (first.is_plain or second.is_plain or first.gate or second.gate) and first.dims == second.dims
        pair = [(rows if alike else rows.written_out()).scaled() for rows in (first, second)]
        pair = pair if pair[0].sites == pair[1].sites else [rows.separate() for rows in pair]
        whole = [[expand(x, *x.shape[:-2], rows.tokens[-1]) for x in rows.factors] for rows in pair]
        factors = tuple([concat(each, -2) for each in zip(*whole, strict=True)])
        yield Rows(factors, concat([rows.whole_weights() for rows in pair], -1), None, "length", None, pair[0].sites)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        for layout in (packed, not packed):
            first, second = [planner.matrices(parent, layout) for parent in self.parents]
            layouts = {first.layout, second.layout}
            yield Matrices(add(first.entries, second.entries), min(layouts - {"hermitian"}, default="hermitian"))

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield add(*[planner.read(parent, operators) for parent in self.parents])

    def pull_back_paired(self, planner: Planner, other: Link) -> Iterator[Slot]:
        yield add(*[planner.paired(parent, other) for parent in self.parents])


class TensorProduct(Link):
    def __init__(self, first: Link, second: Link) -> None:
        batch = broadcast("the states", first.batch, second.batch)
        self.dims = fixed(first.dim), fixed(second.dim)
        super().__init__((first, second), (), (), batch, math.prod(self.dims), min(first.kind, second.kind), ENLARGED)

    def pure_sides(self, planner: Planner) -> Iterator[tuple[int, Slot]]:
        """Each side that is one ket, and that ket `[..., d]`. Joining a ket to a state is a linear map of the state."""
        for side, parent in enumerate(self.parents):
            if (rows := planner.rows(parent)) is not None and rows.is_one_unit_ket:
                kets = rows.written_out().scaled().factors[0]
                yield side, kets.reshape(*kets.shape[:-2], kets.shape[-1])

    @property
    def num_kets(self) -> Any:
        first, second = [parent.num_kets for parent in self.parents]
        if first is None or second is None:
            return None
        entries = first * second * (self.parents[0].dim + self.parents[1].dim)
        return None if known(entries > 2 * self.dim**2) else first * second

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        return tuple([dim for parent in self.parents for dim in parent.factor_dims or (parent.dim,)])

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        pair = [planner.rows(parent) for parent in self.parents]
        if pair[0] is None or pair[1] is None:
            return
        if all([rows and rows.is_one_unit_ket and rows.mask is None and rows.gate is None for rows in pair]):
            yield Rows(tuple([x for rows in pair if rows for x in rows.separate().factors]))
            return
        first, second = [
            x.scaled().separate().map(lambda slot, own: ranked(slot, len(self.batch) + own)) for x in pair if x
        ]
        factors = (*[x.unsqueeze(-2) for x in first.factors], *[x.unsqueeze(-3) for x in second.factors])
        yield Rows(
            factors, contract("...r,...s->...rs", first.whole_weights(), second.whole_weights()), None, "length"
        ).joined()

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        entries = contract(
            "...ij,...kl->...ikjl", *[planner.matrices(x, False).hermitian().entries for x in self.parents]
        )
        yield Matrices(entries.reshape(*entries.shape[:-4], self.dim, self.dim), "hermitian")
        first, second = [planner.matrices(parent, True) for parent in self.parents]
        if first.is_complex and second.is_complex:  # packed, ρ ⊗ σ is P ⊗ Re σ + Pᵀ ⊗ Im σ for the packed P of ρ
            halves = contract("...ij->...ji", first.entries).unsqueeze(-1)
            ours = concat([first.entries.unsqueeze(-1), halves], -1)
            entries = contract("...ijc,...klc->...ikjl", ours, second.hermitian().entries.unsqueeze(-1).as_real())
            yield Matrices(entries.reshape(*entries.shape[:-4], self.dim, self.dim), "packed")

    def against(self, planner: Planner, operators: Slot) -> Iterator[tuple[Link, Slot]]:
        """Reduce operators on ρ ⊗ σ to operators on one side, without forming the product.

        For packed operators A `[..., G, D²]`, it yields ρ and the packed B `[..., G, d²]` with tr ρB = tr (ρ ⊗ σ)A, and
        then the same for σ.
        """
        pair, (first, second) = [planner.matrices(parent, True) for parent in self.parents], self.dims
        blocks = operators.reshape(*operators.shape[:-1], first, second, first, second)
        if pair[0].is_complex and pair[1].is_complex:  # Re σ and Im σ are (Q ± Qᵀ) / 2, for the packed Q of σ
            straight, crossed = [contract(f"...ikjl->...{x}", blocks, scale=0.5) for x in ("ijkl", "ijlk")]
            imaginary = add(straight, contract("...->...", crossed, scale=-1))
            imaginary = contract("...ijm->...jim", imaginary.flatten(-2)).reshape(*imaginary.shape)
            form = add(add(straight, crossed), imaginary)
        else:
            form = contract("...ikjl->...ijkl", blocks)
        form = form.flatten(-2).flatten(-3, -2)  # each operator as a bilinear form in the two packed sides
        yield self.parents[0], contract("...b,...gab->...ga", pair[1].entries.flatten(-2), form)
        yield self.parents[1], contract("...a,...gab->...gb", pair[0].entries.flatten(-2), form)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        if isinstance(operators, Basis):
            factors = [planner.read(x, Basis(x.held, x.dim, operators.summed)) for x in self.parents]
            yield kron(factors)
            return
        rank, kind = len(self.batch) + 1, min(self.kind, operators.kind, POSITIVE)
        for side, left in self.against(planner, planner.matrices(operators, True).entries.flatten(-2)):
            matrices = Matrices(ranked(left.reshape(*left.shape[:-1], side.dim, side.dim), rank + 2), "packed")
            theirs = Form(matrices, matrices.entries.shape[:-2], side.dim, kind)
            yield planner.paired(NewAxes(side, (len(side.batch),)), theirs)
