"""Unitaries and channels, on a whole state or on some of its subsystems."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor

from qlayers.functional.subsystems import checked_dims, checked_positions
from qlayers.planning import operations, subsystems
from qlayers.planning.chain.link import RESCALED, Link
from qlayers.planning.chain.maps import Channel
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast
from qlayers.states import DensityMatrix, ProductState, Pure, State, links, pure
from qlayers.states.aliasing import keep
from qlayers.states.density_matrix import state_of

Dims = Sequence[int] | None
On = int | Sequence[int] | None
Place = tuple[tuple[int, ...], tuple[int, ...]]  # checked dims and positions


def _checked_place(dims: Dims, on: On, state: State) -> Place:
    if dims is None and not isinstance(state, (Tensor, DensityMatrix)):
        dims = state.dims
    if dims is None or on is None:
        raise ValueError(f"dims and on go together, but {'dims' if dims is None else 'on'} is missing")
    sizes = checked_dims(dims, pure.dim_of(state))
    return sizes, checked_positions("on", on, len(sizes))


def checked_operator(
    name: str, operator: Tensor, shape: str, axes: int, link: Link, place: Place | None = None
) -> Tensor:
    checks.numbers(name, operator, shape, axes)
    checks.compatible(name, operator, "state", link.held)
    dim = link.dim if place is None else subsystems.size_of(*place)
    if operator.shape[-1] != dim or (shape.endswith("D, D]") and operator.shape[-2] != dim):
        owner = "the state" if place is None else f"subsystems {list(place[1])} of dims {list(place[0])}"
        raise ValueError(
            f"{name} must have the shape {shape} with D = {dim}, the dimension of {owner}, got {list(operator.shape)}"
        )
    if operator.ndim > axes:
        if not shape.startswith("[..."):
            raise ValueError(f"{name} must have the shape {shape}, with no batch axes, got {list(operator.shape)}")
        broadcast(f"state and {name}", link.batch, operator.shape[:-axes])
    return pure.widened(operator)


def parent_of_a_map(state: State, keeps_trace: bool) -> Link:
    """The chain to which a map is added. It holds copies, so it outlives any change of what it was made from."""
    link = state._parent(None) if isinstance(state, DensityMatrix) else links.kets_link(state, None, True)
    if link.flags & RESCALED and not keeps_trace:
        # The maps and the factors between them keep each other in range only if they are applied in turn.
        return links.materialised(link, links.is_smaller_as_kets(link), True)
    return link


def mapped(state: State, kraus: Tensor, single: bool, dims: Dims = None, on: On = None, learned: bool = False) -> Any:
    """Apply operators `[..., K, D_out, D]` to a state, or with `single` one unitary `[..., D, D]`.

    `learned` ones come from a layer, which keeps them complete and hands them to no one else.
    """
    name, shape, axes = ("unitary", "[..., D, D]", 2) if single else ("kraus", "[..., K, D_out, D]", 3)
    state = state if isinstance(state, DensityMatrix) else pure.as_pure("state", state)
    place = None if dims is None and on is None else _checked_place(dims, on, state)
    if single and not isinstance(state, DensityMatrix):
        return _evolved_kets(state, checked_operator(name, kraus, shape, axes, links.kets_link(state), place), place)
    parent = parent_of_a_map(state, learned)
    kraus = checked_operator(name, kraus, shape, axes, parent, place)
    return state_of(Channel(parent, kraus if learned else keep(kraus, None), single, learned, *place or ()), None)


def _evolved_kets(state: Pure, unitary: Tensor, place: Place | None) -> Tensor | ProductState:
    if place is None or not isinstance(state, ProductState):
        return operations.evolve_kets(pure.written_out(state), unitary, *place or (None, ()), True)
    (dims, on), factors = place, pure.kept(state).factors
    ours, theirs = subsystems.touched_factors(state.dims, dims, on)
    before, after, on = factors[: ours.start], factors[ours.stop :], tuple([i - theirs.start for i in on])
    image = operations.evolve_kets(
        pure.written_out(pure.product_of(factors[ours])), unitary, dims[theirs], on, not before + after
    )
    aligned = [x[(None,) * (image.ndim - x.ndim)] if x.ndim < image.ndim else x for x in (*before, image, *after)]
    return pure.product_of(aligned)


@overload
def evolve(state: DensityMatrix, unitary: Tensor, *, dims: Dims = None, on: On = None) -> DensityMatrix: ...
@overload
def evolve(state: Pure, unitary: Tensor, *, dims: Dims = None, on: On = None) -> Any: ...
@entry
def evolve(state: State, unitary: Tensor, *, dims: Dims = None, on: On = None) -> State:
    """Evolve states by a unitary: Uψ for a pure state, which keeps its length, and UρU† for a `DensityMatrix`.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        unitary: `[D, D]`, or `[..., D, D]` with batch axes that broadcast. It is used as it is.
        dims: the dimension of each subsystem, first slowest as in `torch.kron`; by default a composite state's own.
        on: the position in `dims` of the subsystem that the unitary acts on, or several positions, in the unitary's own
            order. The unitary is then only as large as those subsystems, and no Kronecker product is formed.

    Returns:
        Kets `[..., D]` or a `DensityMatrix` `[..., D, D]`. A `ProductState` stays one if `on` leaves some of its
        factors alone; the factors from the first to the last that the unitary touches become one.

    Example:
        >>> import torch
        >>> evolve(torch.tensor([1.0, 0.0]), torch.tensor([[0, -1j], [1j, 0]])).imag
        tensor([0., 1.])
        >>> cnot = torch.eye(4)[[0, 1, 3, 2]]
        >>> evolve(torch.eye(8)[0b001], cnot, dims=(2, 2, 2), on=(2, 0)).real.argmax()  # the last qubit flips the first
        tensor(5)
    """
    return mapped(state, unitary, True, dims, on)


@entry
def apply_channel(state: State, kraus: Tensor, *, dims: Dims = None, on: On = None) -> DensityMatrix:
    """Apply the channel ρ → Σ_k K_k ρ K_k†. Nothing is applied until the result is read.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        kraus: `[K, D_out, D]`, or with batch axes that broadcast. They are used as they are, so the trace is kept only
            if Σ_k K_k† K_k is the identity.
        dims: the dimension of each subsystem, as in `evolve`.
        on: the subsystems that the channel acts on, as in `evolve`. If it changes their dimension, its output is one
            subsystem, which stands where the earliest of them stood.

    Returns:
        A `DensityMatrix` `[..., D_out, D_out]`.

    Example:
        >>> import torch
        >>> damping = torch.tensor([[[1.0, 0.0], [0.0, 0.8]], [[0.0, 0.6], [0.0, 0.0]]])
        >>> apply_channel(torch.tensor([0.0, 1.0]), damping).to_dense().real
        tensor([[0.3600, 0.0000],
                [0.0000, 0.6400]])
    """
    return mapped(state, kraus, False, dims, on)
