"""Joining states along a batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.planning import readers
from qlayers.planning.chain.bases import Dense, Precise
from qlayers.planning.chain.link import Link
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import broadcast, certain, expand
from qlayers.states import DensityMatrix, ProductState, State, keeping, links, pure
from qlayers.states.arguments import as_density, as_state
from qlayers.states.base import Batched, over_batch
from qlayers.states.density_matrix import in_double_precision

# Joins one tensor of each state, given the number of their axes that follow the batch.
Joiner = Callable[[list[Tensor], int], Tensor]


def _checked(states: Sequence[State]) -> list[State]:
    if not isinstance(states, (tuple, list)) or not states:
        raise ValueError("states must be a list or tuple of at least one state")
    checked = [as_state(f"states[{position}]", state) for position, state in enumerate(states)]
    held, dim = pure.held(checked[0]), pure.dim_of(checked[0])
    for position, state in enumerate(checked):
        checks.compatible(f"states[{position}]", pure.held(state), "states[0]", held)
        if pure.dim_of(state) != dim:
            raise ValueError(
                f"states[0] has the dimension {dim} but states[{position}] has {pure.dim_of(state)}; "
                "all must be states of one space"
            )
    return checked


def _are_alike(chains: list[Link]) -> bool:
    """Whether they are the same chain of tensors that differ only in their batch axes, so that those can be joined."""
    first = chains[0]
    if not all([own or x is None for own, x in zip(first.batched() or [False], first.tensors, strict=False)]):
        return False
    for chain in chains[1:]:
        if chain.signature != first.signature or chain.batched() != first.batched():
            return False
        for x, y in zip(chain.tensors, first.tensors, strict=True):
            ours, theirs = [() if z is None else z.shape[len(link.batch) :] for z, link in ((x, chain), (y, first))]
            if (x is None) != (y is None) or not all([certain(a == b) for a, b in zip(ours, theirs, strict=True)]):
                return False
    return True


def _computed(state: DensityMatrix) -> Link:
    """The states of a loop extend each other, so each starts from the result for the one before."""
    if not is_dynamo_compiling():
        keeping.keep_result(state._chain)
    return state._parent([])


def _joined(states: list[State], join: Joiner) -> State:
    if not any([isinstance(state, DensityMatrix) for state in states]):
        found = pure.join(states, lambda tensors: join(tensors, 1))  # type: ignore[arg-type]
        return pure.as_complex(found) if isinstance(found, Tensor) else found
    held = pure.held(states[0])
    if held.dtype not in DOUBLE and any([isinstance(x, DensityMatrix) and links.is_precise(x._chain) for x in states]):
        wide = [DensityMatrix(in_double_precision(as_density("states", state)._chain)) for state in states]
        joined: Any = _joined([*wide], join)
        return DensityMatrix(Precise(joined._chain, held.new_empty(0, dtype=torch.float32)))
    chains = [_computed(state) if isinstance(state, DensityMatrix) else links.kets_link(state) for state in states]
    first, kind, counts = chains[0], min([chain.kind for chain in chains]), [chain.num_kets for chain in chains]
    if _are_alike(chains):
        columns = zip(
            *[[x if x is None else over_batch(x, chain.batch) for x in chain.tensors] for chain in chains], strict=True
        )
        tensors = [None if xs[0] is None else join(list(xs), xs[0].ndim - len(first.batch)) for xs in columns]
        return DensityMatrix(links.rebuilt(first, tensors))
    if not all([links.is_smaller_as_kets(chain) for chain in chains]):
        layout = "hermitian" if all([chain.is_real for chain in chains]) else "packed"
        return DensityMatrix(Dense(join([links.packed_matrices(chain) for chain in chains], 2), layout, kind))
    most, factors, weights = max(counts), [], []
    for chain in chains:
        *own, shares = readers.balanced_rows(chain)
        own = own[0].unbind(-2) if own[0].ndim > shares.ndim + 1 else [expand(x, shares.shape, 1) for x in own]
        factors.append(pure.product_of([pad(x, (0, 0, 0, most - x.shape[-2])) for x in own]))
        weights.append(pad(shares, (0, most - shares.shape[-1])))
    kets = pure.join(factors, lambda tensors: join(tensors, 2))
    return DensityMatrix(
        links.from_rows([*(kets.factors if isinstance(kets, ProductState) else [kets]), join(weights, 1)], kind)
    )


@entry
def stack(states: Sequence[State], dim: int = 0) -> State:
    """Join states along a new batch axis, like `torch.stack`, for example the steps of a recurrent cell.

    Args:
        states: states of one dimension, of any kinds; their batch axes broadcast.
        dim: the place of the new axis among the batch axes; -1 puts it last, where `mix` looks for tokens.

    Returns:
        Kets or a `ProductState` if all are pure, else a `DensityMatrix`. The states are copied at once.

    Example:
        >>> from qlayers.functional import mix
        >>> stack([mix(torch.randn(4, 2, 8)), torch.randn(4, 8)], dim=1)
        DensityMatrix(shape=[4, 2, 8, 8], 2 kets, dtype=torch.complex64, device=cpu)
    """
    checked = _checked(states)
    batch = broadcast("states", *[pure.batch_of(state) for state in checked])
    if not -len(batch) - 1 <= dim <= len(batch):
        raise IndexError(f"dim must be a place among the batch axes, {-len(batch) - 1} to {len(batch)}, got {dim}")
    return _joined(checked, lambda xs, own: torch.stack([expand(x, batch, own) for x in xs], dim % (len(batch) + 1)))


@entry
def cat(states: Sequence[State], dim: int = 0) -> State:
    """Join states along a batch axis that they have, like `torch.cat`.

    Args:
        states: states of one dimension, of any kinds. Their other batch axes are equal.
        dim: one of the batch axes.

    Returns:
        Kets or a `ProductState` if all are pure, else a `DensityMatrix`. The states are copied at once.

    Example:
        >>> from qlayers.functional import mix
        >>> cat([mix(torch.randn(4, 2, 8)), torch.randn(3, 8)])
        DensityMatrix(shape=[7, 8, 8], 2 kets, dtype=torch.complex64, device=cpu)
    """
    checked = _checked(states)
    batches = [list(pure.batch_of(state)) for state in checked]
    if not -len(batches[0]) <= checks.integer("dim", dim) < len(batches[0]):
        raise IndexError(f"dim must be one of the batch axes {batches[0]}, got {dim}")
    axis = dim % len(batches[0])
    for batch in batches[1:]:
        if (
            len(batch) != len(batches[0])
            or batch[:axis] + batch[axis + 1 :] != batches[0][:axis] + batches[0][axis + 1 :]
        ):
            raise ValueError(
                f"the batch axes of states must be equal but for axis {axis}, got {batches[0]} and {batch}"
            )
    return _joined(checked, lambda tensors, _: torch.cat(tensors, axis))


_torch.register_collator(Batched, stack)
