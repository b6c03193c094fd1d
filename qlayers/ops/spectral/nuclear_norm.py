"""The sum of a matrix's singular values. They are never squared, so small ones are not lost in rounding."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.backends import Call
from qlayers.ops.spectral.common import series, solver_floor, solver_work, with_slopes
from qlayers.ops.spectral.eigh import ANY_MATRICES, finite_only, in_double
from qlayers.runtime.record import DOUBLE, Operand, Work
from qlayers.runtime.tensors import carries_derivatives


def _is_rounding(matrices: Tensor, left: Tensor, values: Tensor, right: Tensor) -> Tensor:
    """Which singular values could have been made by rounding the entries twice to single precision. They get no slope.

    That happens where two rows are multiples of each other, as they are for a ket that is mixed in twice.
    """
    return values <= ((left.abs().mT @ matrices.abs()) * right.abs()).sum(-1) * 2.0**-23


def nuclear_norm(matrices: Tensor) -> Tensor:
    """The Hermitian part of [[0, M], [0, 0]] has the eigenvalues ±σ / 2."""
    (rows, columns), cleared = matrices.shape[-2:], in_double(matrices)
    if matrices.dtype not in DOUBLE and carries_derivatives(matrices):
        finite = finite_only(cleared.detach())[0]
        left, values, right = torch.linalg.svd(finite, full_matrices=False)
        cleared = cleared - (left * (values * _is_rounding(finite, left, values, right)).unsqueeze(-2)) @ right
    return series(pad(cleared, (rows, 0, 0, columns)), "absolute", 1.0).to(matrices.real.dtype)


def _forward(call: Call) -> None:
    matrices, factor = finite_only(in_double(call.matrices))
    if call.slopes is None:
        values = torch.linalg.svdvals(matrices)
    else:
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        counts = values > solver_floor(values)
        if call.matrices.dtype not in DOUBLE:
            counts &= ~_is_rounding(matrices, left, values, right)
        call.slopes.copy_((left * (counts * factor).unsqueeze(-2)) @ right)
    call.result.copy_((values * factor).sum(-1))


def work(batch: int, rows: int, columns: int, real: bool = False) -> Work:
    return solver_work(batch, min(rows, columns), 2 * max(rows, columns), real)


NUCLEAR_NORM = with_slopes(
    "nuclear_norm", nuclear_norm, _forward, {"matrices": Operand("... rows columns", ANY_MATRICES)}, {}, work
)
