"""Eigenvalues, in no order, and eigenvectors as columns, of Hermitian matrices. It is given detached ones only."""

import torch
from torch import Tensor

from qlayers.ops.operands import double_of
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.tensors import hermitian_part, may_hold

ANY_MATRICES = (torch.complex64, torch.complex128, torch.float32, torch.float64)


def in_double(matrices: Tensor) -> Tensor:
    return matrices.to(double_of(matrices.dtype))


def finite_only(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """torch's solvers raise for the whole batch if one matrix holds a NaN. Zero those, with a factor of NaN."""
    if matrices.is_cpu and not may_hold(~matrices.sum().isfinite()):  # far quicker than a look at each entry
        return matrices, torch.ones(1, device=matrices.device)
    finite = matrices.isfinite().flatten(-2).all(-1, keepdim=True)
    return torch.where(finite.unsqueeze(-1), matrices, 0), torch.where(finite, 1, torch.nan).float()


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    matrices, factor = finite_only(hermitian_part(in_double(matrices)))
    values, vectors = torch.linalg.eigh(matrices)
    return values * factor, vectors * factor.unsqueeze(-1)


EIGH = register(
    Operation(
        "eigh",
        eigh,
        operands={"matrices": Operand("... dim dim", ANY_MATRICES)},
        results={"values": Buffer("... dim", torch.float64), "vectors": Buffer("... dim dim", double_of)},
        invariant=lambda values, vectors: (vectors * values.unsqueeze(-2)) @ vectors.mH,
        follows_precision=False,
    )
)
