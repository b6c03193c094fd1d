"""Products of two states, and their traces."""

from torch import Tensor

from qlayers.planning import operations, readers
from qlayers.runtime.entry import entry
from qlayers.states import State
from qlayers.states.arguments import as_matrix_state, readable
from qlayers.states.density_matrix import read
from qlayers.states.links import check_pair


@entry
def overlap(a: State, b: State) -> Tensor:
    """Take tr(ρσ), which for pure states is |⟨ψ|φ⟩|². Mixtures of few kets are compared through their Gram matrix.

    Args:
        a: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        b: another; the batch axes broadcast, so `overlap(a[:, None], b[None])` compares all pairs.

    Returns:
        Real `[...]`.

    Example:
        >>> import torch
        >>> overlap(torch.tensor([1.0, 0.0]), torch.tensor([1, 1j]))
        tensor(0.5000)
    """
    (first, ours), (second, theirs) = readable("a", a), readable("b", b)
    check_pair("a", ours, "b", theirs)
    return read(readers.overlap, first, second)


@entry
def purity(rho: State) -> Tensor:
    """Take tr ρ², which runs from 1/D for the maximally mixed state to one for a pure state.

    Args:
        rho: a `DensityMatrix` `[..., D, D]` or a composite pure state. A bare tensor raises `TypeError`.

    Returns:
        Real `[...]`.

    Example:
        >>> import torch
        >>> from qlayers import DensityMatrix
        >>> purity(DensityMatrix.from_dense(torch.eye(4) / 4))
        tensor(0.2500)
    """
    return read(readers.purity, as_matrix_state("rho", rho))


@entry
def product(a: State, b: State, diagonal: bool = False) -> Tensor:
    """Multiply two states as matrices, ρσ. The result is a plain tensor, and is Hermitian only if they commute.

    Args:
        a: ρ, a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        b: σ, of the same dimension; the batch axes broadcast.
        diagonal: return only the diagonal, whose sum is `overlap`. Mixtures of few kets then form no matrix.

    Returns:
        Complex `[..., D, D]`, or with `diagonal` `[..., D]`.

    Example:
        >>> import torch
        >>> product(torch.tensor([1.0, 0.0]), torch.tensor([0.6, 0.8])).real
        tensor([[0.3600, 0.4800],
                [0.0000, 0.0000]])
        >>> product(torch.tensor([1.0, 0.0]), torch.tensor([0.6, 0.8]), diagonal=True).real
        tensor([0.3600, 0.0000])
    """
    (first, ours), (second, theirs) = readable("a", a), readable("b", b)
    check_pair("a", ours, "b", theirs)
    if not isinstance(diagonal, bool):
        raise TypeError(f"diagonal must be True or False, got {diagonal!r}")
    return read(operations.product, first, second, diagonal)
