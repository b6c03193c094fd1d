"""Bases: the links at the start of a chain, which hold kets or matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from qlayers.ops.embedding.damp_short_rows import DAMP_SHORT_ROWS
from qlayers.planning import measure
from qlayers.planning.chain.link import ANY, CARRIED, POSITIVE, TRUE, Derived, Link, Planner
from qlayers.planning.forms import Matrices, Rows
from qlayers.planning.slots import as_dtype, constant, narrow
from qlayers.runtime.sizes import fixed, sharpen
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import broadcast

MANY_SITES = 4  # a product of at least this many small, equal factors (sites) holds them in one tensor
LARGEST_SITE = 16


def are_sites(dims: tuple[int, ...]) -> bool:
    return len(dims) >= MANY_SITES and 0 < dims[0] <= LARGEST_SITE and all([dim == dims[0] for dim in dims])


def _dim_of(factors: tuple[Any, ...], sites: int) -> Any:
    if sites > 1:
        return (fixed(factors[0].shape[-1]) // sites) ** sites
    return factors[0].shape[-1] if len(factors) == 1 else math.prod([fixed(x.shape[-1]) for x in factors])


def _factor_dims(factors: tuple[Any, ...], sites: int) -> tuple[int, ...] | None:
    return tuple([x.shape[-1] // sites for x in factors]) * sites if len(factors) * sites > 1 else None


def _shared_by(link: Link, tensors: tuple[Any, ...]) -> bool:
    """Whether some of the tensors are broadcast along the link's batch."""
    return any([x is not None and tuple(x.shape[: len(link.batch)]) != link.batch for x in tensors])


class Kets(Link):
    """Pure states, `Kets(*factors, gate, sites)`. The factors `[..., D_i]` need not be normalised. See `Rows`."""

    def __init__(self, *arguments: Any) -> None:
        factors, self.gate, self.sites = arguments[:-2], arguments[-2], arguments[-1]
        if len(factors) == self.sites == 1:
            batch, dim = factors[0].shape[:-1], factors[0].shape[-1]
        else:
            batch, dim = broadcast("the factors", *[x.shape[:-1] for x in factors]), _dim_of(factors, self.sites)
        super().__init__((), arguments[:-1], arguments[-1:], batch, dim, TRUE)

    @property
    def num_kets(self) -> Any:
        return 1

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        return _factor_dims(self.own[:-1], self.sites) if self.gate is None else None

    def batched(self) -> list[bool] | None:
        return [*[True] * (len(self.own) - 1), False]

    def _rows(self) -> Rows:
        factors = self.own[:-1]
        sharpen(self.dim)
        if len(factors) == 1:
            return Rows((factors[0].unsqueeze(-2),), None, self.wanted and self.wanted.unsqueeze(-1), sites=self.sites)
        return Rows(tuple([self.cleared(x, 1).unsqueeze(-2) for x in factors]), gate=self.gate)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        yield self._rows()

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        vectors = planner.rows(operators)
        assert vectors is not None
        factors = tuple([factor.unsqueeze(-2) for factor in self.own[:-1]])  # the kernel skips masked tokens itself
        vectors = measure.as_vectors(vectors, *operators.batch)[0]
        return measure.largest(Rows(factors, gate=self.gate, sites=self.sites), vectors, over, self.batch)

    def sizes(self, planner: Planner, by_norm: bool) -> Slot:
        found = self._rows().sizes(by_norm)
        return found.reshape(*found.shape[:-1])


class Table(Link):
    """The kets `[V, D]` of a frozen table, and their norms. A frozen reader may have cached their outcomes."""

    passes_tables = True

    def __init__(self, kets: Any, norms: Any) -> None:
        super().__init__((), (kets, norms), (), kets.shape[:-1], kets.shape[-1], TRUE)

    @property
    def num_kets(self) -> Any:
        return 1

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        return Kets(self.own[0], None, 1).skipping(self.wanted).as_rows(planner)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        if isinstance(operators, Outcomes):
            yield operators.own[0]

    def sizes(self, planner: Planner, by_norm: bool) -> Slot:
        return self.own[1]


class Outcomes(Link):
    """Stands in for operators whose outcomes `[V, G]` on each state of a frozen table are already known."""

    def __init__(self, outcomes: Any, kind: int) -> None:
        super().__init__((), (outcomes,), (kind,), outcomes.shape[1:], None, kind)


class KetSum(Link):
    """Σ_r w_r x_r x_r†, as `KetSum(*factors, weights, sites, kind, carried)` with factors `[..., R, D_i]`.

    The kets x_r are not normalised. The weights `[..., R]` may be None.
    """

    def __init__(self, *arguments: Any) -> None:
        own, (self.sites, kind, carried) = arguments[:-3], arguments[-3:]
        shapes = [factor.shape[:-1] for factor in own[:-1]] + ([] if own[-1] is None else [own[-1].shape])
        self.tokens = shapes[0] if len(shapes) == 1 else broadcast("the kets and their weights", *shapes)
        super().__init__(
            (), own, arguments[-3:], self.tokens[:-1], _dim_of(own[:-1], self.sites), kind, CARRIED * carried
        )

    @property
    def num_kets(self) -> Any:
        return self.tokens[-1]

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        return _factor_dims(self.own[:-1], self.sites)

    def weightings(self) -> list[Any]:
        return [self.own[-1]] * (self.own[-1] is not None)

    def batched(self) -> list[bool] | None:
        return [True] * len(self.own)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        *factors, weights = self.own
        sharpen(self.dim)
        if len(factors) == 1 and not _shared_by(self, self.own):
            yield Rows((factors[0],), weights, self.wanted and self.wanted.unsqueeze(-1), "length", None, self.sites)
        else:
            cleared = tuple([self.cleared(factor, 2) for factor in factors])
            yield Rows(cleared, weights and self.cleared(weights, 1), None, "length", None, self.sites)


class Dense(Link):
    """Matrices `[..., D, D]` in one of the layouts of `Matrices`."""

    def __init__(self, entries: Any, layout: str = "any", kind: int = ANY, carried: bool = False) -> None:
        self.layout, shape = layout, entries.shape
        super().__init__((), (entries,), (layout, kind, carried), shape[:-2], shape[-1], kind, CARRIED * carried)

    @property
    def num_kets(self) -> Any:
        return None

    @property
    def is_real(self) -> bool:
        return self.layout != "packed" and super().is_real

    def batched(self) -> list[bool] | None:
        return [True]

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        sharpen(self.dim)
        yield Matrices(self.cleared(self.own[0], 2), self.layout)


class Observables(Dense):
    """Matrices that the user gave directly. Their entries count as exact, unlike those of a computed state."""


class Form(Link):
    """Wraps kets or matrices that the plan has already computed, so that they can be read like any link."""

    def __init__(self, form: Rows | Matrices, batch: tuple[Any, ...], dim: Any, kind: int) -> None:
        self.form = form
        super().__init__((), (form.entries if isinstance(form, Matrices) else form.factors[0],), (), batch, dim, kind)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if isinstance(self.form, Rows):
            yield self.form.map(self.cleared)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        if isinstance(self.form, Matrices):
            yield self.form.map(self.cleared)


class Basis(Link):
    """As operators: the projectors on the standard basis, `[D]`, or if `summed` the identity alone, `[1]`."""

    def __init__(self, like: Any, dim: Any, summed: bool) -> None:
        self.summed = summed
        super().__init__((), (like,), (), (1 if summed else dim,), dim, POSITIVE if summed else TRUE)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        identity = constant(self.held, "identities", self.dim, self.dim)
        yield Rows((identity.unsqueeze(0),), weighting="length") if self.summed else Rows((identity.unsqueeze(1),))

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        if self.summed:
            yield Matrices(constant(self.held, "identities", self.dim, self.dim).unsqueeze(0), "hermitian")


class LearnedKets(Derived):
    """The kets of a parameter `[G, D_1 + D_2 + ..., 2]`. Each row holds its factors end to end, as (re, im) pairs.

    The gradient of a factor whose norm is below `shortest` is scaled down.
    """

    def __init__(self, weight: Any, dims: tuple[int, ...], shortest: float) -> None:
        self.dims, self.shortest = dims, shortest
        super().__init__((), (weight,), (dims, shortest), weight.shape[:1], math.prod(dims), TRUE)

    @property
    def factor_dims(self) -> tuple[int, ...] | None:
        return self.dims if len(self.dims) > 1 else None

    def definition(self, planner: Planner) -> Link:
        (weight,), dims = self.own, self.dims
        count, sites = weight.shape[0], len(dims) if are_sites(dims) else 1
        if sites > 1 or len(dims) == 1:
            pieces = [weight.reshape(count, sites, 2 * dims[0])]
        else:
            pieces = [narrow(weight, 1, sum(dims[:i]), dim).reshape(count, 1, 2 * dim) for i, dim in enumerate(dims)]
        pieces = [
            emit(DAMP_SHORT_ROWS, piece, self.shortest) if self.shortest and piece.needs_grad else piece
            for piece in pieces
        ]
        return Kets(*[x.view(x.dtype.to_complex(), count, sites * x.shape[-1] // 2) for x in pieces], None, sites)


class Precise(Link):
    """A state that presents itself as single precision but is held in double, since its smallest populations matter.

    It is read in double precision too, and the result is then cast to the precision of `like`.
    """

    def __init__(self, parent: Link, like: Any) -> None:
        super().__init__((parent,), (like,), (), parent.batch, parent.dim, parent.kind)
        self.held, self.is_read_through = like, parent.num_kets is None

    def batched(self) -> list[bool] | None:
        inner = self.parent.batched()
        return inner and [*inner, False]

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (rows := planner.rows(self.parent)) is not None:
            yield _cast(rows, self.held.dtype)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        yield _cast(planner.matrices(self.parent, packed), self.held.dtype)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        wide = self.parent.held.dtype
        if isinstance(operators, Basis):
            widened: Link = Basis(self.parent.held, operators.dim, operators.summed)
        else:
            form = planner.rows(operators) or planner.matrices(operators, False)
            widened = Form(_cast(form, wide), operators.batch, operators.dim, operators.kind)
        yield _in_precision(planner.read(self.parent, widened), self.held.dtype)


def _cast(form: Any, like: torch.dtype) -> Any:
    """`Rows` or `Matrices` in the precision of a dtype."""
    if isinstance(form, Rows) and form.gate is not None:  # `map` leaves out the gate, which has no batch
        form = form._replace(gate=_in_precision(form.gate, like))
    return form.map(lambda slot, _: _in_precision(slot, like))


def _in_precision(slot: Slot, like: torch.dtype) -> Slot:
    if slot.dtype == torch.bool:
        return slot
    return as_dtype(slot, like.to_complex() if slot.is_complex() else like.to_real())


class Kept(Link):
    """One state in two forms: its chain, and the stored result of that chain. The planner reads the cheaper one."""

    def __init__(self, chain: Link, done: Link) -> None:
        super().__init__((chain, done), (), (), chain.batch, chain.dim, chain.kind)

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        return (rows for parent in self.parents if (rows := planner.rows(parent)) is not None)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        return (planner.matrices(parent, packed) for parent in self.parents)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        return (planner.read(parent, operators) for parent in self.parents)
