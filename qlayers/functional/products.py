"""The matrix product of two states."""

import torch
from torch import Tensor

from qlayers.ops.matmul import matmul
from qlayers.runtime.tensors import known, times
from qlayers.states import DensityMatrix, State, meeting, pure
from qlayers.states.density import as_density, check_pair


def _is_thin(rho: DensityMatrix) -> bool:
    return rho.num_kets is not None and not known(rho.num_kets > rho._dim)


def _in_two_factors(thin: DensityMatrix, other: DensityMatrix) -> tuple[Tensor, Tensor]:
    """Rows x_r and z_r `[..., R, D]` with ρσ = Σ_r x_r z_rᵀ."""
    rows, weights = thin._rows()
    kets = pure.written_out(rows)
    if not _is_thin(other):
        return kets, times(matmul(kets.conj(), other._to_dense()), weights.unsqueeze(-1))
    other_rows, other_weights = other._rows()
    other_kets = pure.written_out(other_rows)
    products = matmul(kets.conj(), other_kets.mT) * (weights.unsqueeze(-1) * other_weights.unsqueeze(-2))
    return kets, matmul(products, other_kets.conj())


def product(a: State, b: State, diagonal: bool = False) -> Tensor:
    """Multiply two states as matrices, ρσ. The result is no state, and is Hermitian only if they commute.

    Args:
        a: ρ, a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        b: σ, of the same dimension; the batch axes broadcast.
        diagonal: return only the diagonal, whose sum is `overlap`. Mixtures of few kets then form no matrix.

    Returns:
        Complex `[..., D, D]`, or with `diagonal` `[..., D]`.

    Example:
        >>> product(torch.tensor([1.0, 0.0]), torch.tensor([0.6, 0.8])).real
        tensor([[0.3600, 0.4800],
                [0.0000, 0.0000]])
        >>> product(torch.tensor([1.0, 0.0]), torch.tensor([0.6, 0.8]), diagonal=True).real
        tensor([0.3600, 0.0000])
    """
    rho, sigma = as_density("a", a), as_density("b", b)
    batch = check_pair("a", rho, "b", sigma)
    if not isinstance(diagonal, bool):
        raise TypeError(f"diagonal must be True or False, got {diagonal!r}")
    ours, theirs, dim = rho.num_kets, sigma.num_kets, rho._dim
    if diagonal and ours is not None and theirs is not None and meeting.suits(rho.device, ours, theirs):
        # Through the kets it takes 7 R S D multiply-adds, and through the matrices about 2 (R + S) D².
        if not known(7 * ours * theirs > 2 * (ours + theirs + 64) * dim):
            return meeting.diagonal(rho, sigma, batch)
    if _is_thin(rho) and not (_is_thin(sigma) and known(theirs < ours)):  # type: ignore[operator]
        left, right = _in_two_factors(rho, sigma)
    elif _is_thin(sigma):  # ρσ = (σρ)†
        right, left = [x.conj() for x in _in_two_factors(sigma, rho)]
    elif diagonal:
        return torch.linalg.vecdot(sigma._to_dense(), rho._to_dense())
    else:
        return matmul(rho._to_dense(), sigma._to_dense())
    return (left * right).sum(-2) if diagonal else matmul(left.mT, right)
