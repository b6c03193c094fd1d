"""From tensors and pure states to the links that hold them, and from a chain to a link with its work done."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers.backends import native
from qlayers.planning import readers
from qlayers.planning.chain.bases import Dense, Kets, KetSum, Precise, are_sites
from qlayers.planning.chain.link import Link
from qlayers.planning.chain.views import Expand
from qlayers.runtime import checks
from qlayers.runtime.plans import grow
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.tensors import broadcast, certain, known, runs_eagerly
from qlayers.states.aliasing import Shared, collapsed, keep
from qlayers.states.pure import EntangledState, Pure


def carrier(like: Tensor, *shape: Any) -> Tensor:
    """An empty tensor `[*shape, 0]`. It hands a shape to a plan, also one that a tracer takes to be dynamic."""
    return like.new_empty((*shape, 0), dtype=torch.bool)


def numbering(link: Link) -> Tensor:
    """Each state's place in the flattened batch."""
    return torch.arange(math.prod(link.batch), device=link.held.device).view(link.batch)


def picks_of(link: Link, index: tuple[Any, ...]) -> Tensor:
    """The places in the flattened batch that an index selects. For a list of states, ids in range are those places."""
    ids = index[0]
    are_ids = len(link.batch) == len(index) == 1 and isinstance(ids, Tensor) and ids.dtype is torch.int64
    if are_ids and link.held.is_cpu and runs_eagerly(ids) and native.surely_in_range(ids, link.batch[0]):
        return ids.clone()
    return numbering(link)[index]


def over_repeats(tensor: Tensor, own_axes: int, make: Any) -> Link:
    """make(tensor), where the work for an expanded batch axis is done once."""
    once = tensor if is_dynamo_compiling() or tensor.is_contiguous() else collapsed(tensor, own_axes)
    return make(once) if once is tensor else Expand(make(once), carrier(tensor, *tensor.shape[:-own_axes]))


def kets_link(state: Pure, shared: Shared | None = None, lasting: bool = False) -> Link:
    """The link of a checked pure state. For one that is `lasting`, see `aliasing.keep`."""
    if isinstance(state, Tensor):
        if is_dynamo_compiling() or state.is_contiguous():
            return Kets(keep(state, shared) if lasting else state, None, 1)
        return over_repeats(state, 1, lambda kets: Kets(keep(kets, shared) if lasting else kets, None, 1))
    factors, gate = state.factors, state.gate if isinstance(state, EntangledState) else None
    if gate is None and (stacked := _side_by_side(state)) is not None:
        return Kets(keep(stacked, shared) if lasting else stacked, None, len(factors))
    rank = max([factor.ndim for factor in factors])  # a state that was built by hand may have factors with fewer axes
    tensors = [*[x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in factors], gate]
    return Kets(*[keep(x, shared) if lasting else x for x in tensors], 1)


def _side_by_side(state: Any) -> Tensor | None:
    """Many small factors of one shape as one tensor, so that no later step is taken once for each."""
    factors = state.factors
    if not is_dynamo_compiling() and state._stacked is not None and state._stacked[0] is factors:
        return state._stacked[1].flatten(-2)
    first = factors[0]
    if not are_sites(state.dims) or any(
        [x.ndim != first.ndim or not all(map(certain, map(_same, x.shape, first.shape))) for x in factors]
    ):
        return None
    return torch.cat(list(factors), -1)


def _same(first: Any, second: Any) -> Any:
    return first == second


def check_pair(name: str, first: Link, other_name: str, second: Link) -> tuple[int, ...]:
    """Check that two states share a dimension, device and precision, and return their common batch shape."""
    checks.compatible(other_name, second.held, name, first.held)
    if first.dim != second.dim:
        raise ValueError(
            f"{name} has the dimension {first.dim} but {other_name} has {second.dim}; both must be states of one space"
        )
    return broadcast(f"{name} and {other_name}", first.batch, second.batch)


def rebuilt(link: Link, tensors: Sequence[Any]) -> Link:
    """The same chain, of other tensors."""
    return grow(link.signature, iter(tensors))


def with_tensors(link: Link, tensors: Sequence[Any]) -> Link:
    """`rebuilt`, which leaves alone the earlier links whose tensors stay."""
    if all(map(operator.is_, tensors, link.tensors)):
        return link
    parents, start = [], 0
    for parent in link.parents:
        parents.append(with_tensors(parent, tensors[start : start + len(parent.tensors)]))
        start += len(parent.tensors)
    return link.remade(parents, tensors[start:])


def from_rows(found: Sequence[Tensor], kind: int, carried: bool = False) -> Link:
    """The link of the factors and the weights that a plan gave."""
    if found[0].ndim > found[-1].ndim + 1:
        return KetSum(found[0].flatten(-2), found[-1], found[0].shape[-2], kind, carried)
    return KetSum(*found, 1, kind, carried)


def from_matrices(entries: Tensor, source: Link, kind: int, carried: bool = False) -> Link:
    """The link of matrices that a plan made from the source. Real ones are packed."""
    return Dense(entries, "any" if entries.is_complex() else "hermitian" if source.is_real else "packed", kind, carried)


def packed_matrices(link: Link) -> Tensor:
    if isinstance(link, Dense) and link.layout != "any" and not link.held.is_complex():
        return link.held
    return readers.matrices(link, "packed")


def is_precise(link: Link) -> bool:
    """Whether any of it is held in double precision, although it presents itself as single."""
    return isinstance(link, Precise) or any([is_precise(parent) for parent in link.parents])


def is_smaller_as_kets(link: Link, parts: int = 1) -> bool:
    """Whether its kets, with so many real numbers in an entry, take no more room than a real matrix."""
    count, width = link.num_kets, sum(link.factor_dims or (link.dim,))
    return count is not None and not known(parts * count * width > link.dim * link.dim)


def materialised(link: Link, as_kets: bool, carried: bool = False) -> Link:
    """The same states as one base, of rows or of matrices. It is made in full precision, since it lasts."""
    if isinstance(link, Precise):
        return link
    device_type = link.held.device.type
    with torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else contextlib.nullcontext():
        if as_kets:
            return from_rows(readers.balanced_rows(link), link.kind, carried)
        entries = readers.cheaper_matrices(link) if carried else readers.matrices(link, "packed")
    return from_matrices(entries, link, link.kind, carried)
