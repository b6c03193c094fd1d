"""Give the eigenvalues of Hermitian matrices, which are already found, their derivatives. See `common`.

Eigenvalues that meet have no derivatives of their own, so each gets those of their mean. A symmetric function of them
then has its true gradient, whichever eigenvectors the solver chose.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.spectral.common import SOLVED, change, solver_floor
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation
from qlayers.runtime.tensors import squared_modulus, times


def _gaps(values: Tensor) -> tuple[Tensor, Tensor]:
    gaps = values.unsqueeze(-1) - values.unsqueeze(-2)
    return gaps, ~(gaps.abs() > solver_floor(values).unsqueeze(-1))


def _shared(terms: Tensor, meeting: Tensor) -> Tensor:
    return (meeting * (terms / meeting.sum(-1)).unsqueeze(-2)).sum(-1)


def eigenvalues(matrices: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """λ_i + E_ii + Σ_j |E_ij|² / (λ_i − λ_j)."""
    if values.shape[-1] == 0:
        return matrices.real.sum(-1).double()
    values, moved = values.detach(), change(matrices, vectors.detach())
    (gaps, meeting), diagonal = _gaps(values), moved.real.diagonal(0, -2, -1)
    second = (squared_modulus(moved) / torch.where(meeting, torch.inf, gaps)).sum(-1)
    return values + _shared(diagonal + second, meeting) + diagonal.abs() ** 2.5


def _forward(call: Call) -> None:
    call.result.copy_(call.values)


def _backward(call: Call) -> list[Tensor | None]:
    slopes = _shared(call.result_gradient, _gaps(call.values)[1]) if call.values.shape[-1] else call.result_gradient
    gradient = times(call.vectors.mT, slopes.unsqueeze(-1)).mT @ call.vectors.mH
    return [gradient.to(call.matrices.dtype), None, None]


EIGENVALUES = register(
    Operation(
        "eigenvalues",
        eigenvalues,
        operands=SOLVED,
        results={"result": Buffer("... dim", torch.float64)},
        forward=_forward,
        backward=_backward,
        follows_precision=False,
    )
)
