"""Gram-Schmidt on the columns of a matrix `[M, N]`, M ≥ N. Orthonormal ones come back as they are."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.linalg.cholesky_inverse import CHOLESKY_INVERSE
from qlayers.ops.linalg.convert_hermitian import CONVERT_HERMITIAN
from qlayers.ops.linalg.matmul import MATMUL
from qlayers.ops.tensor.add import ADD
from qlayers.ops.tensor.constant import CONSTANT
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.programs import planned, run
from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import parts

_FEWEST_ENTRIES = 1024  # below which Householder's one call is quicker
_MENDABLE = 1e-3  # a first round that errs by more leaves columns that span the matrix less well than Householder's


def _phases(triangle: Tensor) -> Tensor:
    """The reflections leave the sign of each column open, and on several threads MKL's leave a square's last phase."""
    diagonal = triangle.detach().diagonal(0, -2, -1)
    return torch.where(diagonal.abs() < torch.finfo(diagonal.dtype).tiny, 1, diagonal.sgn())


@on_cpu_for_mps
def _by_householder(matrix: Tensor, inverts: bool) -> tuple[Tensor, Tensor]:
    """Q and, if that is wanted, R⁻†."""
    columns, triangle = torch.linalg.qr(matrix)
    phases = _phases(triangle)
    if inverts:
        identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
        triangle = torch.linalg.solve_triangular(triangle.mH * phases, identity, upper=False)
    return columns * phases, triangle


@on_cpu_for_mps
def orthonormal(matrix: Tensor) -> Tensor:
    columns, triangle = torch.linalg.qr(matrix)
    return columns * _phases(triangle).unsqueeze(-2)


def _product(first: Slot, second: Slot, equation: str) -> Slot:
    """Of two matrices. The equation gives their terms for `matmul`."""
    sizes = {
        x: size
        for term, slot in zip(equation.split(","), (first, second), strict=True)
        for x, size in zip(term, slot.shape, strict=False)
    }
    options = f"{equation}->abc", (1, sizes["b"], sizes["c"], sizes["d"]), name_of(first.dtype)
    return emit(MATMUL, first, second, *options).reshape(sizes["b"], sizes["c"])


_multiply = planned(_product)


def _by_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """Q and R⁻†, or None if two rounds do not give orthonormal columns. One errs by the squared condition number."""
    columns, inverse, gram = matrix, None, _multiply(matrix, matrix, "db*,dc")
    identity = torch.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    for _ in range(2):
        step = run(CHOLESKY_INVERSE, gram)
        columns, inverse = (
            _multiply(columns, step, "bd,cd*"),
            step if inverse is None else _multiply(step, inverse, "bd,dc"),
        )
        gram = _multiply(columns, columns, "db*,dc")
        error = float(torch.linalg.vector_norm(parts(gram) - parts(identity), dim=(1, 2)).max())
        if error <= 2e-6:
            return columns, inverse
        if not error <= _MENDABLE:
            break
    return None


def forward(call: Call) -> None:
    matrix, found = call.matrix.detach(), None
    if matrix.numel() >= _FEWEST_ENTRIES and matrix.dtype == torch.complex64 and matrix.is_cpu:
        found = _by_cholesky(matrix)
    columns, inverse = found or _by_householder(matrix, call.inverse is not None)
    call.result.copy_(columns)
    if call.inverse is not None:
        call.inverse.copy_(inverse)


def _adjoint(call: Call) -> list[Slot]:
    """(G − Q H) R⁻†, where H is the Hermitian matrix whose upper half is that of Q†G."""
    dim, dtype = call.dim, call.matrix.dtype
    overlaps = _product(call.result, call.result_gradient, "db*,dc").flatten()
    upper = emit(CONSTANT, overlaps.block.draft.anchor, "upper", dim, dim, name_of(dtype.to_real())).flatten()
    halves = emit(EINSUM, overlaps, upper, "a,a->a", upper.shape, -1.0, name_of(dtype)).reshape(dim, dim)
    removed = _product(call.result, emit(CONVERT_HERMITIAN, halves, name_of(dtype)), "bd,dc")
    across = emit(ADD, call.result_gradient.flatten(), removed.flatten()).reshape(*removed.shape)
    return [_product(across, call.inverse, "bd,dc")]


ORTHONORMALIZE = register(
    Operation(
        "orthonormalize",
        orthonormal,
        operands={"matrix": Operand("rows dim", operands.COMPLEX)},
        results={"result": Buffer("rows dim", torch.complex64, for_backward=True)},
        kept={"inverse": Buffer("dim dim", torch.complex64, for_backward=True)},
        forward=forward,
        adjoint=_adjoint,
        follows_precision=False,
        tiled_by=(),
    )
)
