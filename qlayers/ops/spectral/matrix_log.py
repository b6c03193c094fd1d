"""ln A of Hermitian matrices whose spectra are already found, with two derivatives. See `common`.

An eigenvalue that is not positive lies outside the support. There the logarithm stays at that of the solver's floor.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.operands import double_of
from qlayers.ops.spectral.common import SOLVED, change, function_of, solver_floor
from qlayers.runtime.record import Buffer, Operation, register
from qlayers.runtime.tensors import hermitian_part

_CLOSE = 1e-5  # eigenvalues, relative to their size: a difference quotient and a mean of slopes then err alike


def _logarithms(values: Tensor) -> Tensor:
    floor = solver_floor(values) if values.shape[-1] else values
    return torch.where(values > 0, values, torch.where(floor == 0, 1, floor)).log()


def _differences(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slopes, the divided differences ln[λ_i, λ_j], and the gaps λ_i − λ_j, which are infinite where close."""
    logarithms, values = _logarithms(values), values.clamp_min(0)
    slopes, gaps = torch.where(values > 0, 1 / values, 0), values.unsqueeze(-1) - values.unsqueeze(-2)
    close = gaps.abs() <= _CLOSE * values.unsqueeze(-1).maximum(values.unsqueeze(-2))
    quotients = (logarithms.unsqueeze(-1) - logarithms.unsqueeze(-2)) / gaps
    divided = torch.where(close, (slopes.unsqueeze(-1) + slopes.unsqueeze(-2)) / 2, quotients)
    return slopes, divided, torch.where(close, torch.inf, gaps)


def logarithm(matrices: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """In the eigenbasis, ln λ_i δ_ik + ln[λ_i, λ_k] E_ik + Σ_j ln[λ_i, λ_j, λ_k] E_ij E_jk."""
    values, vectors = values.detach(), vectors.detach()
    moved, (slopes, divided, gaps) = change(matrices, vectors), _differences(values)
    first, close = divided * moved, gaps.isinf()
    # ln[λ_i, λ_j, λ_k] is (ln[λ_i, λ_j] − ln[λ_j, λ_k]) / (λ_i − λ_k), which sums over j as two matrix products.
    apart = first @ moved
    repeated = torch.where(close, -divided.square() / 2, (slopes.unsqueeze(-1) - divided) / gaps).clamp(-1e290, 1e290)
    second = torch.where(close, hermitian_part((repeated * moved) @ moved), (apart - apart.mH) * gaps.reciprocal())
    diagonal = _logarithms(values) + moved.real.diagonal(0, -2, -1).abs() ** 2.5
    return vectors @ (torch.diag_embed(diagonal) + first + second) @ vectors.mH


def _forward(call: Call) -> None:
    call.result.copy_(function_of(call.vectors, _logarithms(call.values)))


def _backward(call: Call) -> list[Tensor | None]:
    vectors = call.vectors
    turned = vectors.mH @ call.result_gradient @ vectors
    gradient = vectors @ ((turned + turned.mH) * (_differences(call.values)[1] / 2)) @ vectors.mH
    return [gradient.to(call.matrices.dtype), None, None]


MATRIX_LOG = register(
    Operation(
        "matrix_log",
        logarithm,
        operands=SOLVED,
        results={"result": Buffer("... dim dim", double_of)},
        forward=_forward,
        backward=_backward,
        follows_precision=False,
    )
)
