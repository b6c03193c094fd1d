"""The sum of a matrix's singular values. They are never squared, so small ones are not lost in rounding."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.backends import Call
from qlayers.ops.spectral.common import series, solver_floor, solver_work, with_slopes
from qlayers.ops.spectral.eigh import ANY_MATRICES, finite_only, widened
from qlayers.runtime.record import Operand, Work


def nuclear_norm(matrices: Tensor) -> Tensor:
    """The Hermitian part of [[0, M], [0, 0]] has the eigenvalues ±σ / 2."""
    rows, columns = matrices.shape[-2:]
    return series(pad(matrices, (rows, 0, 0, columns)), "absolute", 1.0).to(matrices.real.dtype)


def _forward(call: Call) -> None:
    matrices, factor = finite_only(widened(call.matrices))
    if call.slopes is None:
        values = torch.linalg.svdvals(matrices)
    else:
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        call.slopes.copy_((left * ((values > solver_floor(values)) * factor).unsqueeze(-2)) @ right)
    call.result.copy_((values * factor).sum(-1))


def work(batch: int, rows: int, columns: int, real: bool = False) -> Work:
    return solver_work(batch, min(rows, columns), 2 * max(rows, columns), real)


NUCLEAR_NORM = with_slopes(
    "nuclear_norm", nuclear_norm, _forward, {"matrices": Operand("... rows columns", ANY_MATRICES)}, {}, work
)
