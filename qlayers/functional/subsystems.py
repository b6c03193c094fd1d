"""Parts of composite systems."""

import math
import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.planning import operations
from qlayers.planning.chain.bases import Dense
from qlayers.planning.chain.link import ANY, TRUE
from qlayers.planning.chain.maps import PartialTrace
from qlayers.planning.subsystems import Dims, others, size_of
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, is_readable, known
from qlayers.states import DensityMatrix, Pure, State, links, pure
from qlayers.states.aliasing import Shared
from qlayers.states.arguments import as_state, parent_link, readable
from qlayers.states.density_matrix import read, state_of


def _integers(name: str, values: object) -> Dims:
    if isinstance(values, (tuple, list, range)):
        try:
            return tuple(map(operator.index, values))
        except TypeError:
            pass
    raise TypeError(f"{name} must be a sequence of ints, got {values!r}")


def checked_dims(dims: Sequence[int], dim: int) -> Dims:
    sizes = _integers("dims", dims)
    if not sizes or min(sizes) < 1 or math.prod(sizes) != dim:
        raise ValueError(f"dims must be positive and multiply to {dim}, the dimension of the state, got {list(sizes)}")
    return sizes


def checked_positions(name: str, value: int | Sequence[int], count: int) -> Dims:
    if type(value) is int and 0 <= value < count:
        return (value,)
    given = _integers(name, [value] if isinstance(value, (int, numbers.Integral)) else value)
    positions = tuple([position % count for position in given if -count <= position < count])
    if len(set(positions)) < len(given):
        raise ValueError(f"{name} must list positions in dims, 0 to {count - 1}, each at most once, got {list(given)}")
    return positions


@entry
def partial_trace(state: State, dims: Sequence[int], keep: int | Sequence[int]) -> DensityMatrix:
    """Give the state of some subsystems alone, by summing the others out, as for a marginal distribution.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        dims: the dimension of each subsystem, first slowest as in `torch.kron`; their product is D.
        keep: the positions in `dims` of the subsystems to keep, in the order that they are to have.

    Returns:
        A `DensityMatrix` of the kept subsystems.

    Example:
        >>> bell = torch.tensor([1.0, 0.0, 0.0, 1.0])
        >>> partial_trace(bell, dims=(2, 2), keep=[0]).to_dense().real
        tensor([[0.5000, 0.0000],
                [0.0000, 0.5000]])
    """
    shared: Shared = []
    link = parent_link(as_state("state", state), shared)
    sizes = checked_dims(dims, link.dim)
    return state_of(PartialTrace(link, sizes, checked_positions("keep", keep, len(sizes))), shared)


@entry
def condition(state: State, ket: Pure, dims: Sequence[int], on: int | Sequence[int]) -> tuple[DensityMatrix, Tensor]:
    """Condition on measuring a subsystem with the outcome φ, as for a conditional distribution.

    That outcome has the probability p = tr ⟨φ|ρ|φ⟩, and leaves the other subsystems in the state ⟨φ|ρ|φ⟩ / p.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        ket: φ, a pure state `[..., dims[on]]`; the batch axes broadcast, and its length does not matter.
        dims: the dimension of each subsystem, first slowest as in `torch.kron`; their product is D.
        on: the position of the subsystem in `dims`, or several, in the order that they have in the ket.

    Returns:
        The `DensityMatrix` of the other subsystems, at trace one, and the probability `[...]`. Both are zero for an
        outcome whose probability is zero to within rounding.

    Example:
        >>> rho, p = condition(torch.tensor([1.0, 0, 0, 1]), torch.tensor([0.6, 0.8]), dims=(2, 2), on=0)
        >>> rho.to_dense().real, p
        (tensor([[0.3600, 0.4800],
                [0.4800, 0.6400]]), tensor(0.5000))
    """
    (source, link), found = readable("state", state), links.kets_link(pure.as_pure("ket", ket))
    sizes = checked_dims(dims, link.dim)
    positions = checked_positions("on", on, len(sizes))
    checks.compatible("ket", found.held, "state", link.held)
    if found.dim != size_of(sizes, positions):
        raise ValueError(
            f"ket must have the shape [..., {size_of(sizes, positions)}], for subsystems {list(positions)} of dims "
            f"{list(sizes)}, got {[*found.batch, found.dim]}"
        )
    broadcast("state and ket", link.batch, found.batch)
    count, kind = link.num_kets, ANY if link.kind == ANY else TRUE
    as_kets = count is not None and (
        link.factor_dims is not None or not known(count > size_of(sizes, others(sizes, positions)))
    )
    careful = kind == ANY or not is_readable(link.held)
    probability, raw, *left = read(operations.condition, source, found, sizes, positions, as_kets, careful)
    if not careful and not torch.equal(probability, raw) and (raw[probability == 0] > 0).any():
        probability, _, *left = read(operations.condition, source, found, sizes, positions, as_kets, True)
    if as_kets:
        return DensityMatrix(links.from_rows(left, kind)), probability
    return DensityMatrix(Dense(left[0], "hermitian" if link.is_real and found.is_real else "packed", kind)), probability
