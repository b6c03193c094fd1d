"""Checks of the states that public functions are given. Each returns the form that its caller works with."""

from torch import Tensor

from qlayers.planning.chain.link import MAPPED, Link
from qlayers.states import links, pure
from qlayers.states.aliasing import Shared
from qlayers.states.density_matrix import DensityMatrix
from qlayers.states.pure import Pure


def as_state(name: str, state: object, shape: str = "[..., D]", axes: int = 1) -> Pure | DensityMatrix:
    """Check for a state of any kind, and leave a pure one pure."""
    return state._intact() if isinstance(state, DensityMatrix) else pure.as_pure(name, state, shape, axes)


def parent_link(state: Pure | DensityMatrix, shared: Shared | None) -> Link:
    """The chain of a checked state, to be made part of a state that outlives the call."""
    return state._parent(shared) if isinstance(state, DensityMatrix) else links.kets_link(state, shared, True)


def readable(name: str, state: object) -> tuple[DensityMatrix | Link, Link]:
    """Check for a state of any kind. Return what `read` takes, and the chain that has its shape."""
    if isinstance(state, DensityMatrix):
        link = state._intact()._chain
        return state if link.flags & MAPPED else link, link
    link = links.kets_link(pure.as_pure(name, state))
    return link, link


def as_density(name: str, state: object) -> DensityMatrix:
    """Check for a state of any kind, and hold it as a `DensityMatrix` for the length of a call."""
    return (
        state._intact()
        if isinstance(state, DensityMatrix)
        else DensityMatrix(links.kets_link(pure.as_pure(name, state)))
    )


def as_matrix_state(name: str, state: object) -> DensityMatrix:
    """`as_density` for a function that says nothing about a pure state, so that a bare tensor must be a mistake."""
    if isinstance(state, Tensor):
        raise TypeError(
            f"{name} is a bare tensor, which means kets; wrap matrices with DensityMatrix.from_dense({name}), "
            f"or kets with DensityMatrix.from_state({name})"
        )
    return as_density(name, state)
