"""L⁻¹ for the lower triangular L with L L† = A. It has no derivative, and means nothing unless A is positive."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, register


def cholesky_inverse(gram: Tensor) -> Tensor:
    identity = torch.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


def _positive(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    rows = torch.randn(shape[0], 4 * shape[0], dtype=dtype, generator=generator)
    return rows @ rows.mH


CHOLESKY_INVERSE = register(
    Operation(
        "cholesky_inverse",
        cholesky_inverse,
        operands={"gram": Operand("dim dim", operands.COMPLEX, draw=_positive)},
        results={"result": Buffer("dim dim", torch.complex64)},
        follows_precision=False,
        invariant=lambda result: result,
    )
)
