"""The sum of a matrix's singular values. They are never squared, so small ones are not lost in rounding."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops.spectral.common import series, solver_floor, spectral_sum
from qlayers.ops.spectral.eigh import finite_only
from qlayers.ops.spectral.trace_norm import magnitude_rule


def nuclear_norm(matrices: Tensor) -> Tensor:
    """The Hermitian part of [[0, M], [0, 0]] has the eigenvalues ±σ / 2."""
    rows, columns = matrices.shape[-2:]
    return series(magnitude_rule, pad(matrices, (rows, 0, 0, columns)))


def _solve(matrices: Tensor, train: bool) -> tuple[Tensor, Tensor | None]:
    matrices, factor = finite_only(matrices.to(torch.complex128))
    if not train:
        return (torch.linalg.svdvals(matrices) * factor).sum(-1), None
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    return (values * factor).sum(-1), (left * ((values > solver_floor(values)) * factor).unsqueeze(-2)) @ right


NUCLEAR_NORM = spectral_sum("nuclear_norm", "... rows columns", nuclear_norm, _solve)
