"""Gram-Schmidt on the columns of a matrix `[M, N]`, M ≥ N. Orthonormal ones come back as they are."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.cholesky_inverse import CHOLESKY_INVERSE
from qlayers.ops.hermitian import HERMITIAN
from qlayers.ops.matmul import matmul
from qlayers.runtime.autograd import run
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation
from qlayers.runtime.tensors import parts, plus

_FEWEST_ENTRIES = 1024  # below which Householder's one call is quicker
_MENDABLE = 1e-3  # a first round that errs by more leaves columns that span the matrix less well than Householder's


def _householder(matrix: Tensor) -> tuple[Tensor, Tensor]:
    columns, triangle = torch.linalg.qr(matrix)
    signs = 1 - 2 * (triangle.detach().diagonal(0, -2, -1).real < 0)  # the reflections leave each open
    return columns * signs.unsqueeze(-2), triangle * signs.unsqueeze(-1)


def orthonormal(matrix: Tensor) -> Tensor:
    return _householder(matrix)[0]


def _by_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """Q and R⁻†, or None if two rounds do not give orthonormal columns. One errs by the squared condition number."""
    columns, inverse, gram = matrix, None, matmul(matrix.mH, matrix)
    identity = torch.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    for _ in range(2):
        step = run(CHOLESKY_INVERSE, gram)
        columns, inverse = matmul(columns, step.mH), step if inverse is None else matmul(step, inverse)
        gram = matmul(columns.mH, columns)
        error = float(torch.linalg.vector_norm(parts(plus(gram, identity, -1)), dim=(1, 2)).max())
        if error <= 2e-6:
            return columns, inverse
        if not error <= _MENDABLE:
            break
    return None


def forward(call: Call) -> None:
    matrix = call.matrix.detach()
    # Telling whether Cholesky's way was accurate would wait for a GPU.
    found = _by_cholesky(matrix) if matrix.is_cpu and matrix.numel() >= _FEWEST_ENTRIES else None
    columns, inverse = found or _householder(matrix)
    call.result.copy_(columns)
    if call.inverse is not None:
        identity = None if found else torch.eye(call.dim, dtype=matrix.dtype, device=matrix.device)
        call.inverse.copy_(
            inverse if identity is None else torch.linalg.solve_triangular(inverse.mH, identity, upper=False)
        )


def backward(call: Call) -> list[Tensor]:
    overlaps = matmul(call.result.mH, call.result_gradient)
    mirrored = run(HERMITIAN, plus(overlaps.triu(), overlaps.triu(1)))
    return [matmul(plus(call.result_gradient, matmul(call.result, mirrored), -1), call.inverse)]


ORTHONORMAL = register(
    Operation(
        "orthonormal",
        orthonormal,
        operands={"matrix": Operand("rows dim", operands.COMPLEX)},
        results={"result": Buffer("rows dim", torch.complex64, for_backward=True)},
        kept={"inverse": Buffer("dim dim", torch.complex64, for_backward=True)},
        forward=forward,
        backward=backward,
        follows_precision=False,
    )
)
