"""`DensityMatrix`: the public handle on a chain of links."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers.ops.tensor.reciprocal import RECIPROCAL
from qlayers.planning import readers
from qlayers.planning.chain.bases import Dense, KetSum, Precise
from qlayers.planning.chain.joins import Sum
from qlayers.planning.chain.link import ANY, CARRIED, ENLARGED, MAPPED, POSITIVE, RAGGED, UNBOUNDED, Link
from qlayers.planning.chain.pools import Mix, Scale
from qlayers.planning.chain.views import Index, NewAxes, Reshape
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.plans import grow
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.sizes import at_least_one
from qlayers.runtime.tensors import may_hold, number, real_dtype, runs_eagerly
from qlayers.states import keeping, links, pure
from qlayers.states.aliasing import Shared, keep, tracks_gradients, versions_of
from qlayers.states.base import Batched, over_batch
from qlayers.states.pure import Pure, as_complex, widened

_MILD = 1 / 8, 8  # no product of so many factors in this range, and of as many maps, overflows


@dataclass(eq=False, repr=False, init=False)
class DensityMatrix(Batched):
    """A batch of density matrices `[..., D, D]`. Nothing is computed until it is read, and then only what is needed.

    `mix`, `from_state`, `from_factors` and `from_dense` make one. It may share memory with the tensors that it was made
    from, and then raises if it is read after one of them was changed in place. `a + b`, `a - b`, `w * a`, `a / w` and
    Python's `sum` work, where w is a number or a tensor over the batch axes. They do not rescale the trace, and zero
    over zero is zero. Indexing, `reshape`, `unbind`, `sum` and `mean` run over the batch axes.

    Example:
        >>> from qlayers.functional import mix
        >>> rho = mix(torch.eye(2))
        >>> rho
        DensityMatrix(shape=[2, 2], 2 kets, dtype=torch.complex64, device=cpu)
        >>> (0.5 * rho + 0.5 * mix(torch.ones(1, 2))).to_dense().real
        tensor([[0.5000, 0.2500],
                [0.2500, 0.5000]])
    """

    # The chain as plain data, which tools that move or cast the fields of a dataclass may replace.
    signature: tuple[Any, ...]
    tensors: tuple[Any, ...]

    _NAME = "DensityMatrix"
    _link = None  # the chain of those fields
    _table = None  # the states of a frozen table, if this state only pools them
    _indexed = False
    _stepper = cast(Any, None)  # of the Lindblad step that made this state, for the next step of a loop

    def __init__(self, link: Any = None, shared: Any = (), *, signature: Any = None, tensors: Any = None) -> None:
        if isinstance(link, Link):
            self.signature, self.tensors = link.signature, link.tensors
        elif signature is not None:
            self.signature, self.tensors, shared = signature, tuple(tensors), None
        else:
            raise TypeError(
                "DensityMatrix(x) cannot tell matrices from kets; wrap matrices with DensityMatrix.from_dense(x), "
                "or use mix(x) for tokens and DensityMatrix.from_state(x) for pure states"
            )
        if not is_dynamo_compiling():
            self._link, self._shared = link, versions_of(self.tensors) if shared is None else shared
            if not torch.is_grad_enabled():
                self._checkpoint = _torch.reentrant_checkpoint()

    @staticmethod
    @entry
    def from_dense(rho: Tensor) -> DensityMatrix:
        """Hold the Hermitian parts (m + m†) / 2 of real or complex matrices `[..., D, D]`, with no other check."""
        shared: Shared = []
        shape = checks.numbers("rho", rho, "[..., D, D]", 2).shape
        if shape[-1] != shape[-2]:
            raise ValueError(f"rho must be square, [..., D, D], got {list(shape)}; for kets use mix")
        return DensityMatrix(links.over_repeats(rho, 2, lambda x: Dense(keep(widened(x), shared))), shared)

    @staticmethod
    @entry
    def from_state(state: Pure | DensityMatrix) -> DensityMatrix:
        """Hold pure states `[..., D]` as ψψ† with unit ψ, `[..., D, D]`. A `DensityMatrix` comes back as it is."""
        if isinstance(state, DensityMatrix) and tracks_gradients():
            return state._intact()
        shared: Shared = []
        if isinstance(state, DensityMatrix):
            return DensityMatrix(state._parent(shared), shared)
        return DensityMatrix(links.kets_link(pure.as_pure("state", state), shared, True), shared)

    @staticmethod
    @entry
    def from_factors(rows: Pure) -> DensityMatrix:
        """Hold Σ_r x_r x_r† for real or complex rows `[..., R, D]`, the B Bᵀ of word-matrix models, `[..., D, D]`.

        Here lengths count: nothing is normalised, and the trace is Σ_r ‖x_r‖².

        Example:
            >>> DensityMatrix.from_factors(torch.tensor([[1.0, 2.0], [0.0, 1.0]])).to_dense().real
            tensor([[1., 2.],
                    [2., 5.]])
        """
        shared: Shared = []
        rows = pure.as_vectors("rows", rows, "[..., R, D]", 2)  # a root may look like a state itself
        if isinstance(rows, pure.ProductState):
            return DensityMatrix(KetSum(*[keep(x, shared) for x in rows.factors], None, 1, POSITIVE, False), shared)
        link = links.over_repeats(
            pure.written_out(rows), 2, lambda x: KetSum(keep(x, shared), None, 1, POSITIVE, False)
        )
        return DensityMatrix(link, shared)

    @property
    def _chain(self) -> Link:
        """The chain, for its shape. To read it, ask `_intact` first."""
        if is_dynamo_compiling():
            return grow(self.signature, iter(self.tensors))
        link = self._link
        if link is None or link.tensors is not self.tensors:
            if link is not None:  # the field was replaced, as by a cast to half precision
                self._shared, self._table, self._stepper = versions_of(self.tensors), None, None
            whole = [x if x is None or not x.is_floating_point() else widened(x) for x in self.tensors]
            link = self._link = grow(self.signature, iter(whole))
            link.tensors = self.tensors = tuple(whole)
        return link

    @property
    def shape(self) -> torch.Size:
        link = self._chain
        return torch.Size((*link.batch, checks.fits_an_axis(link.dim), link.dim))

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(self._chain.batch)

    @property
    def _dim(self) -> int:
        return self._chain.dim

    @property
    def _held(self) -> Tensor:
        return self._chain.held

    @property
    def _tensors(self) -> tuple[Any, ...]:
        return self.tensors

    @property
    def num_kets(self) -> int | None:
        """How many kets make up each matrix, which bounds its rank. It is None if the state is treated as matrices."""
        link = self._chain
        return None if link.flags & RAGGED else link.num_kets

    @entry
    def to_dense(self) -> Tensor:
        """The matrices as an ordinary complex tensor `[..., D, D]`."""
        return read(readers.to_dense, self._intact())

    @entry
    def weighted_kets(self) -> tuple[Tensor, Tensor]:
        """Unit kets `[..., R, D]` and weights `[..., R]` with ρ = Σ_r w_r ψ_r ψ_r†, unless `num_kets` is None.

        Padding has a weight of zero. Weights are negative only after a subtraction or a negative factor.
        """
        if self.num_kets is None:
            raise ValueError("this DensityMatrix is held dense and has no kets; use .to_dense()")
        kets, weights = read(readers.terms, self._intact(), True)
        return as_complex(kets), weights

    @entry
    def trace(self) -> Tensor:
        """The traces, real `[...]`."""
        link = self._intact()._chain
        if link.flags & UNBOUNDED and not is_dynamo_compiling():
            keeping.note_read(link, readers.trace, [link], 2)  # a state is nearly always read again, over its trace
        return read(readers.trace, self)

    @entry
    def materialize(self) -> DensityMatrix:
        """Compute the state now, and return it held as kets or as matrices, whichever takes less memory.

        Use it for a state that you save, or read many times. Gradients pass through it.

        Example:
            >>> from qlayers.functional import mix, overlap
            >>> documents = mix(torch.randn(3000, 40, 16)).materialize()
            >>> overlap(mix(torch.randn(5, 16)), documents).shape
            torch.Size([3000])
        """
        link = self._intact()._chain
        return DensityMatrix(links.materialised(link, links.is_smaller_as_kets(link, 1 if link.is_real else 2)))

    def _converted(self, function: Callable[[Tensor], Tensor]) -> DensityMatrix:
        if not is_dynamo_compiling():
            self._chain.uses += 1
        return DensityMatrix(
            signature=self.signature, tensors=[x if x is None else function(x) for x in self._intact().tensors]
        )

    def _compact(self) -> DensityMatrix:
        """A state that picks a few of a table's kets would otherwise be saved or moved with all of them."""
        link = self._intact()._chain
        if not runs_eagerly(link.held):
            return self
        as_kets = link.num_kets is not None and (self.num_kets is not None or links.is_smaller_as_kets(link))
        entries = math.prod(link.batch) * link.dim * (link.num_kets if as_kets else link.dim)
        held = sum([x.numel() for x in link.tensors if x is not None])
        return DensityMatrix(links.materialised(link, as_kets)) if 4 * entries < held and _picks(link) else self

    def __getstate__(self) -> dict[str, Any]:
        with torch.no_grad():
            state = self if any([x is not None and x.requires_grad for x in self.tensors]) else self._compact()
        return {"signature": state._intact().signature, "tensors": state.tensors}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        DensityMatrix.__init__(self, **fields)

    def _parent(self, shared: Shared | None) -> Link:
        """The chain, to be made part of a state that outlives the call. With no list, it copies what it shares."""
        link, tracks = self._intact()._chain, torch.is_grad_enabled() or tracks_gradients()
        if is_dynamo_compiling():
            return link if tracks else links.rebuilt(link, [x if x is None else x.detach() for x in link.tensors])
        if link.flags & MAPPED:
            link = keeping.to_be_extended(link)
        if shared is not None:
            shared += self._shared if link.parents or link is self._link else ()
        copied = {id(x) for x, _ in self._shared} if shared is None else ()
        if not copied and (tracks or not any([x is not None and x.requires_grad for x in link.tensors])):
            return link
        tensors = [keep(x, None) if id(x) in copied else x if tracks or x is None else x.detach() for x in link.tensors]
        return links.with_tensors(link, tensors)

    def _extended(self, link: Link, shared: Shared | None) -> DensityMatrix:
        """The state of a link whose first parent is this state's."""
        state = state_of(link, shared)
        if not is_dynamo_compiling() and self._table is not None and link.passes_tables and state._link is link:
            state._table = self._table
        return state

    @entry
    def __getitem__(self, index: Any) -> DensityMatrix:
        shared: Shared = []
        index = self._checked_index(index)
        if all([item is None or (isinstance(item, slice) and item == slice(None)) for item in index]):
            places = tuple([place for place, item in enumerate(index) if item is None])
            return self._extended(NewAxes(self._parent(shared), places) if places else self._parent(shared), shared)
        if not is_dynamo_compiling() and self._chain.flags & MAPPED:
            if self._intact()._indexed:  # a loop over the batch would apply the maps in every turn
                keeping.keep_result(self._chain)
            self._indexed = True
        link = self._parent(shared)
        batched = link.batched()
        views = all([item is None or isinstance(item, (int, slice, torch.SymInt)) for item in index])
        if batched is not None and (views or not batched[0]):  # no ket or matrix is copied
            tensors = [
                over_batch(x, link.batch)[index] if own and x is not None else x
                for x, own in zip(link.tensors, batched, strict=True)
            ]
            return self._extended(links.rebuilt(link, tensors), shared)
        return self._extended(Index(link, links.picks_of(link, index)), shared)

    @entry
    def reshape(self, *batch: Any) -> DensityMatrix:
        """The same states over other batch axes, as for a tensor. Nothing is copied.

        Example:
            >>> DensityMatrix.from_state(torch.randn(4, 6, 8)).reshape(-1, 3).shape
            torch.Size([8, 3, 8, 8])
        """
        shared: Shared = []
        shaped = links.carrier(self._held, *self._checked_batch(batch))
        return self._extended(Reshape(self._parent(shared), shaped), shared)

    @entry
    def unbind(self, dim: int = 0) -> tuple[DensityMatrix, ...]:
        """Split along a batch axis. In a loop over time its backward pass is cheaper than that of indexing."""
        shared: Shared = []
        axis = self._checked_axis(dim)
        link = self._parent(shared)
        if link.batched() is None or not link.batched()[0]:  # type: ignore[index]
            link, shared = links.materialised(link, links.is_smaller_as_kets(link)), []
        count, batched = link.batch[axis], link.batched() or ()
        columns = [
            over_batch(x, link.batch).unbind(axis) if own and x is not None else [x] * count
            for x, own in zip(link.tensors, batched, strict=True)
        ]
        return tuple([DensityMatrix(links.rebuilt(link, tensors), shared) for tensors in zip(*columns, strict=True)])

    @entry
    def sum(self, dim: int) -> DensityMatrix:
        """The sum over a batch axis. The trace is not rescaled; `mix` does that.

        Example:
            >>> DensityMatrix.from_state(torch.eye(3)[:2] * 2).sum(0).to_dense().real.diagonal()
            tensor([1., 1., 0.])
        """
        shared: Shared = []
        axis = self._checked_axis(dim)
        link = self._parent(shared)
        if axis != len(link.batch) - 1:
            link = Index(link, links.numbering(link).movedim(axis, -1).contiguous(), True)
        return self._extended(Mix(link, None, None, "given", POSITIVE), shared)

    @entry
    def mean(self, dim: int) -> DensityMatrix:
        """The mean over a batch axis. It is zero if the axis is empty."""
        return self.sum(dim) * (1 / at_least_one(self.batch_shape[self._checked_axis(dim)]))

    def _checked_factor(self, factor: object) -> Tensor:
        """Return a factor as a real tensor that has every batch axis or none."""
        link = self._chain
        held, batch = link.held, link.batch
        if isinstance(factor, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
            return number(factor, held)
        if not isinstance(factor, Tensor) or factor.is_complex():
            kind = factor.dtype if isinstance(factor, Tensor) else getattr(factor, "_NAME", type(factor).__name__)
            raise TypeError(f"a DensityMatrix is scaled by a real number or tensor, got {kind}; see also evolve")
        if factor.ndim > 0:
            checks.same_device("the factor", factor, "the state", held)
        if factor.ndim == 1 and len(batch) != 1 and factor.shape[0] == 1:
            factor = factor.squeeze(0)
        if batch and factor.ndim not in (0, len(batch)):
            raise ValueError(
                f"the factor must be one number or have the batch axes {list(batch)} of the state (axes of one "
                f"broadcast), got {list(factor.shape)}; give it no axes for the matrix itself"
            )
        return factor.to(held.device, real_dtype(held))

    @entry
    def __mul__(self, factor: Tensor | float) -> DensityMatrix:
        shared: Shared = []
        checked = self._checked_factor(factor)
        if is_dynamo_compiling() or not isinstance(factor, (int, float)):
            return self._extended(Scale(self._parent(shared), keep(checked, shared), ANY, False), shared)
        kind, mild = POSITIVE if factor >= 0 else ANY, bool(_MILD[0] <= abs(factor) <= _MILD[1])
        return self._extended(Scale(self._parent(shared), checked, kind, mild), shared)

    def __rmul__(self, factor: Tensor | float) -> DensityMatrix:
        return self.__mul__(factor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile hands over every operator that has a tensor on one side, and may swap the sides."""
        name = getattr(function, "__name__", "")
        if len(args) == 2 and not kwargs:
            rho, other = args if isinstance(args[0], DensityMatrix) else args[::-1]
            if name in ("mul", "mul_", "imul", "__mul__", "__rmul__", "__imul__"):
                return rho.__mul__(other)
            if name in (("div", "truediv", "itruediv") if rho is args[0] else ("__rdiv__", "__rtruediv__")):
                return rho.__truediv__(other)
        return _torch.call_as_usual(function, args, kwargs)  # anything else, such as a checkpoint

    @entry
    def __truediv__(self, divisor: Tensor | float) -> DensityMatrix:
        if not is_dynamo_compiling() and isinstance(divisor, (int, float)) and divisor != 0:
            return self.__mul__(1 / divisor)
        checked = self._checked_factor(divisor)
        inverse = run_in_any_precision(RECIPROCAL, checked.reshape(-1), None, 0.0)[0].view(checked.shape)
        if may_hold(zero := inverse == 0):  # the zero state over zero is zero, and any other state is infinite
            infinite = zero & checked.isfinite() & (magnitude(self) >= torch.finfo(checked.dtype).tiny)
            inverse = torch.where(infinite, torch.inf, inverse)
        return self.__mul__(inverse)

    def __neg__(self) -> DensityMatrix:
        return self.__mul__(-1.0)

    @entry
    def __add__(self, other: DensityMatrix | int) -> DensityMatrix:
        shared: Shared = []
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self._extended(self._parent(shared), shared)
        first, second = self._parent(shared), _summand(other)._parent(shared)
        links.check_pair("the left state", first, "the right state", second)
        return state_of(Sum(first, second), shared)

    def __radd__(self, other: DensityMatrix | int) -> DensityMatrix:
        return self.__add__(other)

    def __sub__(self, other: DensityMatrix) -> DensityMatrix:
        return self.__add__(_summand(other).__neg__())

    def __repr__(self) -> str:
        count, link = self.num_kets, self._chain
        label = "dense" if count is None else f"{count} ket{'' if count == 1 else 's'}"
        shape = [*link.batch, link.dim, link.dim]
        return f"DensityMatrix(shape={shape}, {label}, dtype={self.dtype}, device={self.device})"


def _picks(link: Link) -> bool:
    return isinstance(link, Index) or any([_picks(parent) for parent in link.parents])


def _summand(other: object) -> DensityMatrix:
    if not isinstance(other, DensityMatrix):
        raise TypeError(
            f"a DensityMatrix is added to another DensityMatrix, got {type(other).__name__}; "
            "wrap matrices with DensityMatrix.from_dense, or pure states with DensityMatrix.from_state"
        )
    return other


def state_of(link: Link, shared: Shared | None) -> DensityMatrix:
    """The state of a new link. In a loop it is computed now, so that no chain grows and no step is taken twice."""
    if link.flags & ENLARGED and link.length > keeping.MOST_LINKS // 2:
        link = keeping.with_room(link)
    if link.length > keeping.MOST_LINKS:
        link = keeping.folded(link)
    if (link.flags & CARRIED or link.length > keeping.MOST_LINKS) and keeping.is_due(link):
        return DensityMatrix(links.materialised(link, links.is_smaller_as_kets(link), True))
    return DensityMatrix(link, shared or ())


def in_double_precision(link: Link) -> Link:
    return link.parent if isinstance(link, Precise) else DensityMatrix(link).to(torch.float64)._chain


def read(program: Any, *arguments: Any) -> Any:
    """Run a program on arguments that may be checked states. One that is read often has its maps applied once."""
    given, mapped = list(arguments), []
    for place, state in enumerate(arguments):
        if type(state) is DensityMatrix:
            link = given[place] = state._chain
            if link.flags & MAPPED and not is_dynamo_compiling():
                mapped.append(place)
    for place in mapped:
        given[place] = keeping.to_be_read(given[place], program, given)
    return program(*given)


def magnitude(rho: DensityMatrix) -> Tensor:
    """How large each matrix is, `[...]`, in a way that no terms of opposite sign can cancel."""
    link = rho.detach()._chain
    if link.kind >= POSITIVE:
        return readers.trace(link)
    if links.is_smaller_as_kets(link):
        return readers.terms(link, False)[-1].abs().sum(-1)
    return readers.matrices(link, "packed").abs().sum((-2, -1)) / max(link.dim, 1)
