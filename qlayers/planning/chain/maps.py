"""Maps: the links that act on the matrix axes. Each can be applied to the states, or its adjoint to the operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qlayers.ops.kets.reduced_matrix import REDUCED_MATRIX
from qlayers.planning import subsystems
from qlayers.planning.chain.bases import Basis, Form
from qlayers.planning.chain.joins import Sum, TensorProduct
from qlayers.planning.chain.link import ENLARGED, FOLDED, MAPPED, POSITIVE, UNBOUNDED, Derived, Link, Planner
from qlayers.planning.chain.views import NewAxes, all_pairs, share_no_axis
from qlayers.planning.contraction import contract, labels
from qlayers.planning.forms import Matrices, Rows, common_blocks, kron, product
from qlayers.planning.slots import add, constant, expand, narrow, ranked, squared_norm, times
from qlayers.planning.subsystems import Dims, others, size_of, split, word
from qlayers.runtime.sizes import estimate, fixed, sharpen
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import broadcast, known


class Map(Link):
    """A linear map of states. It offers an adjoint only if the whole batch shares the map."""

    keeps_trace = False

    @property
    def factor_dims(self) -> Dims | None:
        """A map entangles the factors of a product, unless a subclass knows better."""
        return None

    def adjoint(self, operators: Link) -> Link | None:
        """The operators whose outcomes on the parent equal those of `operators` on this link, or None."""
        raise NotImplementedError

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        if self.keeps_trace and isinstance(operators, Basis) and operators.summed:
            yield planner.trace(self.parent).unsqueeze(-1)
        elif (pulled := self.adjoint(operators)) is not None:
            yield planner.read(self.parent, pulled)


class DerivedMap(Derived, Map):
    """A map that is applied as a chain of other links, and that a reader passes in one step.

    Otherwise the planner would try to meet the reader at each of those links.
    """

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        return Map.pull_back(self, planner, operators)

    def pull_back_largest(self, planner: Planner, operators: Link, over: Slot) -> Iterator[Slot]:
        return iter(())


def dagger(operators: Slot) -> Slot:
    return contract("...ij*->...ji", operators)


class Channel(Map):
    """Σ_k K_k ρ K_k†, for operators `[..., K, d_out, d]`, or `[..., d_out, d]` if `single`.

    With `dims`, they act on the subsystems `on`. `keeps_trace` promises that Σ_k K_k† K_k is the identity.
    """

    def __init__(
        self, parent: Link, kraus: Any, single: bool, keeps_trace: bool, dims: Dims | None = None, on: Dims = ()
    ) -> None:
        self.single, self.keeps_trace, self.dims, self.on = single, keeps_trace, dims, on
        own = kraus.shape[: -2 if single else -3]
        batch = broadcast("the state and the operators", parent.batch, own) if own else parent.batch
        dim = kraus.shape[-2] if dims is None else math.prod(dims) // size_of(dims, on) * fixed(kraus.shape[-2])
        kind, flags = (parent.kind, MAPPED) if keeps_trace else (min(parent.kind, POSITIVE), MAPPED | UNBOUNDED)
        super().__init__((parent,), (kraus,), (single, keeps_trace, dims, on), batch, dim, kind, flags)
        if not single and known(estimate(dim) != estimate(parent.dim)):
            self.flags = (
                self.flags | ENLARGED if known(estimate(dim) > estimate(parent.dim)) else self.flags & ~ENLARGED
            )

    @property
    def num_kets(self) -> Any:
        each = self.parent.num_kets
        if each is None or (self.single and self.dims is not None):
            return each
        return self.few(each if self.single else each * self.own[0].shape[-3])

    @property
    def factor_dims(self) -> Dims | None:
        factors = self.parent.factor_dims
        if factors is None or self.dims is None:
            return None
        touched, _ = subsystems.touched_factors(factors, self.dims, self.on)
        left = *factors[: touched.start], *factors[touched.stop :]
        return (*factors[: touched.start], self.dim // math.prod(left), *factors[touched.stop :]) if left else None

    @property
    def kraus(self) -> Slot:
        kraus = self.own[0].unsqueeze(-3) if self.single else self.own[0]
        sharpen(kraus.shape[-3] * kraus.shape[-2])
        return self.cleared(kraus, 3)

    def adjoint(self, operators: Link) -> Link | None:
        kraus = self.kraus
        is_shared = all([size == 1 for size in kraus.shape[:-3]])
        return self._adjoint(operators, kraus.reshape(*kraus.shape[-3:])) if is_shared else None

    def _adjoint(self, other: Link, kraus: Slot) -> Link | None:
        dims, on = self.dims, self.on
        if dims is not None and fixed(kraus.shape[-2]) != size_of(dims, on):
            if subsystems.runs_of(on) != [list(on)]:  # one subsystem would have to split into non-adjacent ones
                return None
            dims, on = (*dims[: on[0]], fixed(kraus.shape[-2]), *dims[on[-1] + 1 :]), on[:1]
        return Channel(other, dagger(kraus), False, False, dims, on)

    def _without_kets(self, planner: Planner) -> Iterator[Channel]:
        """The same states, if the parent is a product with a ket: that ket then becomes part of the operators."""
        if isinstance(joint := self.parent, TensorProduct) and self.dims is None:
            for side, ket in joint.pure_sides(planner):
                kraus = contract(f"...ko{'ji' if side == 0 else 'ij'},...j->...koi", split(self.kraus, joint.dims), ket)
                yield Channel(joint.parents[1 - side], kraus, False, False)

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        yield from super().pull_back(planner, operators)
        yield from (planner.read(channel, operators) for channel in self._without_kets(planner))
        # Several maps of the same states, such as the heads of a layer, each give their own operators.
        kraus, states = self.kraus, self.parent
        are_heads = any([size != 1 for size in kraus.shape[:-3]]) and share_no_axis(kraus.shape[:-3], states.batch)
        if are_heads and (pulled := self._adjoint(operators, kraus.unsqueeze(-4))) is not None:
            yield all_pairs(planner, NewAxes(states, (len(states.batch),)), pulled)

    def pull_back_paired(self, planner: Planner, other: Link) -> Iterator[Slot]:
        if (pulled := self._adjoint(other, self.kraus)) is not None:
            yield planner.paired(self.parent, pulled)
        yield from (planner.paired(channel, other) for channel in self._without_kets(planner))

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (rows := planner.rows(self.parent)) is None:
            return
        kraus = self.kraus
        rows = (rows.written_out() if self.dims is None else rows).scaled().separate()
        if self.dims is None:
            factors: tuple[Slot, ...] = (contract("...ri,...koi->...rko", rows.factors[0], kraus),)
        else:
            factors = subsystems.on_factors(
                [x.unsqueeze(-2) for x in rows.factors], kraus.unsqueeze(-4), self.dims, self.on
            )
        yield _with_joined_kets(factors, rows.weights and rows.weights.unsqueeze(-1))

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        kraus, matrices = self.kraus, planner.matrices(self.parent, False)
        if self.dims is not None:
            yield from map(Matrices, subsystems.on_matrices(matrices.entries, kraus, self.dims, self.on))
            return
        yield from (planner.matrices(channel, packed) for channel in self._without_kets(planner))
        dim, transfer = kraus.shape[-2], _superoperator(kraus)
        layout = "packed" if matrices.is_complex or kraus.is_complex() else "hermitian"
        if isinstance(joint := self.parent, TensorProduct):  # one side at a time
            for side, left in joint.against(planner, transfer):
                entries = contract("...a,...ga->...g", planner.matrices(side, True).entries.flatten(-2), left)
                yield Matrices(split(entries, (dim, dim)), layout)
            first, second = [planner.matrices(parent, False).hermitian().entries for parent in joint.parents]
            half = contract("...koij,...jb->...koib", split(kraus, joint.dims), second)
            half = contract("...koib,...ia->...koab", half, first).flatten(-2)
            yield Matrices(contract("...kod,...kpd*->...op", half, kraus))
        half = contract("...ij,...koj*->...iko", matrices.entries, kraus)
        yield Matrices(contract("...kpi,...iko->...po", kraus, half))
        entries = contract("...m,...nm->...n", planner.matrices(self.parent, True).entries.flatten(-2), transfer)
        yield Matrices(split(entries, (dim, dim)), layout)


def _superoperator(kraus: Slot) -> Slot:
    """The real `[..., D_out², D²]` that takes packed matrices to packed matrices."""
    joint = contract("...kia,...kjb*->...ijab", kraus, kraus)
    if joint.is_complex():
        parts = joint.unsqueeze(-1).as_real()
        real, imaginary = [narrow(parts, -1, part, 1).reshape(*joint.shape) for part in (0, 1)]
        joint = add(real, contract("...jim->...ijm", imaginary.flatten(-2), scale=-1).reshape(*joint.shape))
    return joint.flatten(-2).flatten(-3, -2)


class Channels(DerivedMap):
    """A run of channels that the whole batch shares, as `Channels(parent, *their operators, their options)`.

    It counts as one link, so that a reader can be pulled back through hundreds of gates.
    """

    num_kets = None
    reads = 0  # see `states.keeping`

    def __init__(self, parent: Link, *arguments: Any) -> None:
        self.own, self.steps = arguments[:-1], arguments[-1]
        last = self._channels(parent)[-1]
        super().__init__((parent,), self.own, (self.steps,), last.batch, last.dim, last.kind, last.flags | FOLDED)

    @staticmethod
    def of(run: Sequence[Link]) -> Channels:
        """From the channels, the last of which comes first."""
        return Channels(run[-1].parent, *[x.own[0] for x in run[::-1]], tuple([x.signature[2] for x in run[::-1]]))

    def _channels(self, link: Link) -> list[Channel]:
        channels: list[Channel] = []
        for kraus, options in zip(self.own, self.steps, strict=True):
            channels.append(Channel(channels[-1] if channels else link, kraus, *options))
        return channels

    def definition(self, planner: Planner) -> Link:
        channels = self._channels(self.parent)
        for channel, packed in itertools.product(channels, (False, True)):
            planner.matrices(channel, packed)  # in order, since recursion from the end would overflow Python's stack
        return channels[-1]

    def adjoint(self, operators: Link) -> Link | None:
        run = [operators]
        for channel in self._channels(self.parent)[::-1]:
            if (pulled := channel.adjoint(run[0])) is None:
                return None
            run.insert(0, pulled)
        return Channels.of(run[:-1])


class Transfer(Map):
    """A channel as its superoperator: the real matrix `[D², D²]` that multiplies flattened packed states."""

    keeps_trace = True

    def __init__(self, parent: Link, matrix: Any) -> None:
        super().__init__((parent,), (matrix,), (), parent.batch, parent.dim, parent.kind, MAPPED)

    num_kets = None
    is_real = False

    def adjoint(self, operators: Link) -> Link | None:
        return None

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        entries = contract("...m,mn->...n", planner.matrices(self.parent, True).entries.flatten(-2), self.own[0])
        yield Matrices(split(entries, (self.dim, self.dim)), "packed")


def _with_joined_kets(factors: tuple[Slot, ...], weights: Slot | None) -> Rows:
    """Rows from factors `[..., R, K, D]`, with the two axes of kets merged into one."""
    rows = Rows(factors, weights, None, "length")
    return rows.map(lambda slot, own: ranked(slot, len(rows.tokens) + own - 1)).joined()


def _dilation(link: Link, planner: Planner) -> tuple[Link, Link] | None:
    """If the link is V ρ V† for a smaller state ρ, return ρ and a link whose kets are the columns of V."""

    def basis(dim: Any, joined: Callable[[Slot], Slot]) -> Link:
        kets = joined(constant(link.held, "identities", fixed(dim), fixed(dim)))
        return Form(Rows((kets,), weighting="length"), kets.shape[:-2], kets.shape[-1], POSITIVE)

    if isinstance(link, TensorProduct) and (pure := next(link.pure_sides(planner), None)):
        (side, ket), source = pure, link.parents[1 - pure[0]]
        return source, basis(source.dim, lambda kets: kron([ket.unsqueeze(-2), kets][:: -1 if side else 1]))
    if not (isinstance(link, Channel) and link.flags & ENLARGED and link.kraus.shape[-3] == 1):
        return None
    if link.parent.flags & ENLARGED:
        found = _dilation(link.parent, planner)
    else:
        found = link.parent, basis(link.parent.dim, lambda kets: kets)
    return found and (found[0], Channel(found[1], link.kraus, False, False, link.dims, link.on))


class PartialTrace(Map):
    """The reduced state of the subsystems `keep`, in that order."""

    keeps_trace = True

    def __init__(self, parent: Link, dims: Dims, keep: Dims) -> None:
        self.dims, self.keep, self.traced = dims, keep, others(dims, keep)
        super().__init__((parent,), (), (dims, keep), parent.batch, size_of(dims, keep), parent.kind, MAPPED)
        self.flags &= ~ENLARGED

    @property
    def num_kets(self) -> Any:
        each = self.parent.num_kets
        return None if each is None else each * size_of(self.dims, self._split(self.parent.factor_dims)[2])

    @property
    def factor_dims(self) -> Dims | None:
        dims = self.parent.factor_dims
        if dims is None or self._split(dims)[2] or not self._keeps_whole_factors(dims):
            return None
        return tuple([self.dims[position] for position in self.keep])

    def _keeps_whole_factors(self, factor_dims: Dims) -> bool:
        blocks = common_blocks(factor_dims, self.dims)
        return bool(self.keep) and all(
            [b.stop - b.start == 1 for _, b in blocks if set(range(b.start, b.stop)) & set(self.keep)]
        )

    def _split(self, factor_dims: Dims | None) -> tuple[list[int], list[int], list[int]]:
        """For a product: the factors that are traced out whole, the other factors, and their traced subsystems."""
        if factor_dims is None or not self.keep:
            return [], [], list(self.traced)
        lost, left, mixed = list[int](), list[int](), list[int]()
        for factors, inside in common_blocks(factor_dims, self.dims):
            traced = [position for position in range(inside.start, inside.stop) if position not in self.keep]
            if len(traced) == inside.stop - inside.start:
                lost += range(factors.start, factors.stop)
            else:
                left, mixed = [*left, *range(factors.start, factors.stop)], mixed + traced
        return lost, left, mixed

    def _kets(self, planner: Planner) -> tuple[Rows, list[int]] | None:
        """The parent's rows without the factors that are traced out whole, and the subsystems that remain in them."""
        if (rows := planner.rows(self.parent)) is None:
            return None
        rows = rows.scaled().separate()
        lost, left, mixed = self._split(None if rows.is_plain else rows.dims)
        if lost:
            weights = times(product([squared_norm(rows.factors[i]) for i in lost]), rows.weights)
            rows = Rows(tuple([rows.factors[i] for i in left]), weights, None, "length")
        return rows, sorted([*self.keep, *mixed])

    def as_rows(self, planner: Planner) -> Iterator[Rows]:
        if (found := self._kets(planner)) is None:
            return
        (rows, present), names = found, labels(len(self.dims))
        sizes, traced = [self.dims[i] for i in present], [i for i in present if i not in self.keep]
        blocks = [] if rows.is_plain or traced else common_blocks(rows.dims, sizes)
        if len(blocks) == len(present) > 0:  # each subsystem is made of whole factors
            yield rows._replace(factors=tuple([kron(rows.factors[blocks[present.index(i)][0]]) for i in self.keep]))
            return
        kets = contract(
            f"...{word(names, present)}->...{word(names, [*traced, *self.keep])}", split(kron(rows.factors), sizes)
        )
        kets = kets.reshape(*kets.shape[: kets.ndim - len(present)], size_of(self.dims, traced), self.dim)
        yield _with_joined_kets((kets,), rows.weights and rows.weights.unsqueeze(-1))

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        matrices, names = planner.matrices(self.parent, packed), labels(len(self.dims))
        columns = "".join([labels(1, len(names) + i) if i in self.keep else names[i] for i in range(len(names))])
        blocks = split(matrices.entries.flatten(-2), self.dims * 2)
        found = contract(f"...{names}{columns}->...{word(names, self.keep)}{word(columns, self.keep)}", blocks)
        yield Matrices(found.reshape(*matrices.entries.shape[:-2], self.dim, self.dim), matrices.layout)
        if isinstance(parent := self.parent, Channel) and parent.dims is None:
            # Together they are one channel, with an operator for each basis state of what is traced out.
            kraus, order = parent.kraus, word(names, (*self.traced, *self.keep))
            blocks = contract(
                f"...k{names}d->...k{order}d", kraus.reshape(*kraus.shape[:-2], *self.dims, kraus.shape[-1])
            )
            count = kraus.shape[-3] * size_of(self.dims, self.traced)
            blocks = blocks.reshape(*kraus.shape[:-3], count, self.dim, kraus.shape[-1])
            yield planner.matrices(Channel(parent.parent, blocks, False, False), packed)
        if isinstance(parent, Channel) and (dilation := _dilation(parent, planner)):
            # The same for any number of gates. No matrix of the enlarged space is then formed.
            source, images = dilation
            if (rows := planner.rows(PartialTrace(images, self.dims, self.keep))) is not None:
                kets = rows.factors[0]
                kets = kets.reshape(*kets.shape[:-2], fixed(source.dim), size_of(self.dims, self.traced), self.dim)
                yield planner.matrices(Channel(source, contract("...dko->...kod", kets), False, False), packed)
        leading = self.keep == tuple(range(len(self.keep)))
        if leading and (rows := planner.rows(self.parent)) is not None and rows.is_plain and rows.is_complex:
            rows = rows.scaled()  # each ket, reshaped to a matrix X, contributes X X†
            factors = split(expand(rows.factors[0], *rows.tokens), (self.dim, size_of(self.dims, self.traced)))
            yield Matrices(emit(REDUCED_MATRIX, factors, expand(rows.whole_weights(), *rows.tokens)))

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        if isinstance(operators, Basis) and not operators.summed:
            names = labels(len(self.dims))  # the marginal of the parent's probabilities
            whole = split(planner.read(self.parent, Basis(self.held, self.parent.dim, False)), self.dims)
            yield contract(f"...{names}->...{word(names, self.keep)}", whole).reshape(
                *whole.shape[: -len(names)], self.dim
            )
        yield from super().pull_back(planner, operators)

    def adjoint(self, operators: Link) -> Link | None:
        identity = Basis(self.held, size_of(self.dims, self.traced), True)
        order = (*self.keep, *self.traced)
        sizes = tuple([self.dims[position] for position in order])
        # A partial trace that keeps every subsystem is a permutation.
        return PartialTrace(
            TensorProduct(operators, identity), sizes, tuple([order.index(i) for i in range(len(order))])
        )


class LindbladStep(DerivedMap):
    """One Lindblad step, from the Kraus operators `[J + 1, D, D]` of a whole step and of half a step.

    The first operator is the one for no jump. A jump happens at the midpoint, and is followed by half a step.
    """

    keeps_trace = True

    def __init__(self, parent: Link, whole: Any, half: Any, backwards: bool = False) -> None:
        self.backwards = backwards
        kind = min(parent.kind, POSITIVE) if backwards else parent.kind
        super().__init__((parent,), (whole, half), (backwards,), parent.batch, parent.dim, kind, MAPPED)

    @property
    def num_kets(self) -> Any:
        each, count = self.parent.num_kets, self.own[0].shape[0]
        return None if each is None else self.few(each * (1 + (count - 1) * count))

    def definition(self, planner: Planner) -> Link:
        whole, half = [dagger(x) if self.backwards else x for x in self.own]
        jumps = fixed(whole.shape[0]) - 1
        staying, jumped = Channel(self.parent, narrow(whole, 0, 0, 1), False, False), self.parent
        for kraus in [narrow(whole, 0, 1, jumps), half][:: -1 if self.backwards else 1]:
            jumped = Channel(jumped, kraus, False, False)
        return Sum(staying, jumped) if jumps else staying

    def adjoint(self, operators: Link) -> Link | None:
        return LindbladStep(operators, self.own[0], self.own[1], not self.backwards)
