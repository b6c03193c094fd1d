"""The matrix product of two states."""

from torch import Tensor

from qlayers.ops.linalg.matmul import matmul
from qlayers.ops.overlap.matrix_product_diagonal import MATRIX_PRODUCT_DIAGONAL
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import known, times
from qlayers.states import DensityMatrix, State, meeting, pure
from qlayers.states.channels import as_kets
from qlayers.states.density import as_density, check_pair


def _has_fewer_kets(rho: DensityMatrix, other: DensityMatrix) -> bool:
    return rho.num_kets is not None and other.num_kets is not None and known(rho.num_kets < other.num_kets)


def _meet_through_kets(rho: DensityMatrix, sigma: DensityMatrix) -> bool:
    """That takes 7 R S D multiply-adds; the matrices take about 2 (R + S) D², and some passes over them."""
    ours, theirs = rho.num_kets, sigma.num_kets
    if ours is None or theirs is None or not meeting.suits(rho.device, ours, theirs):
        return False
    return (as_kets(rho) and as_kets(sigma)) or not known(7 * ours * theirs > 2 * (ours + theirs + 64) * rho._dim)


def _in_two_factors(thin: DensityMatrix, other: DensityMatrix) -> tuple[Tensor, Tensor]:
    """Rows x_r and z_r `[..., R, D]` with ρσ = Σ_r x_r z_rᵀ."""
    real = meeting.is_real(thin) and meeting.is_real(other) and as_kets(other)
    rows, weights = meeting.real_rows(thin) if real else thin._rows()
    kets = pure.written_out(rows)
    if not as_kets(other):
        return kets, times(matmul(kets.conj(), other._to_dense()), weights.unsqueeze(-1))
    other_rows, other_weights = meeting.real_rows(other) if real else other._rows()
    other_kets = pure.written_out(other_rows)
    products = matmul(kets.conj(), other_kets.mT) * (weights.unsqueeze(-1) * other_weights.unsqueeze(-2))
    return kets, matmul(products, other_kets.conj())


def _diagonal_of_matrices(rho: DensityMatrix, sigma: DensityMatrix) -> Tensor:
    ours, theirs = rho.batch_shape, sigma.batch_shape
    if (
        rho.device.type == "cpu"
        and len(ours) == len(theirs)
        and all([known(x == y) for x, y in zip(ours, theirs, strict=True)])
    ):
        return run_in_any_precision(MATRIX_PRODUCT_DIAGONAL, rho._matrices(), sigma._matrices())
    # Where the batches broadcast against each other, each entry of the diagonal is one matrix product.
    return matmul(rho._to_dense().unsqueeze(-2), sigma._to_dense().conj().unsqueeze(-1)).squeeze((-2, -1))


@entry
def product(a: State, b: State, diagonal: bool = False) -> Tensor:
    """Multiply two states as matrices, ρσ. The result is no state, and is Hermitian only if they commute.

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
    rho, sigma = as_density("a", a), as_density("b", b)
    batch = check_pair("a", rho, "b", sigma)
    if not isinstance(diagonal, bool):
        raise TypeError(f"diagonal must be True or False, got {diagonal!r}")
    if diagonal and _meet_through_kets(rho, sigma):
        return meeting.diagonal(rho, sigma, batch)
    if as_kets(rho) and not _has_fewer_kets(sigma, rho):
        left, right = _in_two_factors(rho, sigma)
    elif as_kets(sigma):  # ρσ = (σρ)†
        right, left = [x.conj() for x in _in_two_factors(sigma, rho)]
    elif diagonal:
        return _diagonal_of_matrices(rho, sigma)
    else:
        return matmul(rho._to_dense(), sigma._to_dense())
    return pure.as_complex((left * right).sum(-2) if diagonal else matmul(left.mT, right))
