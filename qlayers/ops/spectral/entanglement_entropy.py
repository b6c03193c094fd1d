"""A rule's function of the state X X† / ‖X‖², for any matrix X, and zero at zero. See `rules`.

With `weights`, X is the matrix's rows at unit length times the roots of their weights, so that the state is their
mixture at trace one. Zero rows are padding. A weight of zero gets its one-sided slope, or a finite number where that is
infinite. A negative weight gives NaN.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.formulas import direction_and_norm
from qlayers.ops.operands import positive
from qlayers.ops.spectral.common import function_of, series, solve, solver_work, with_slopes
from qlayers.ops.spectral.eigh import ANY_MATRICES, widened
from qlayers.ops.spectral.rules import OPTIONS
from qlayers.runtime.record import Operand, Work
from qlayers.runtime.tensors import known, squared_modulus


def _unit_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at unit length in double precision, and their norms `[..., 1]`: infinite where a row counts as zero."""
    direction, norm = direction_and_norm(widened(x))
    zero = norm.unsqueeze(-1) < torch.finfo(x.dtype).tiny
    return torch.where(zero, 0, direction), torch.where(zero, torch.inf, norm.unsqueeze(-1))


def _unit_factor(x: Tensor) -> tuple[Tensor, Tensor]:
    """x / ‖x‖, transposed if it is tall, and ‖x‖."""
    wide = x.mT if known(x.shape[-2] > x.shape[-1]) else x
    direction, norm = _unit_rows(wide.flatten(-2))
    return direction.reshape(wide.shape), norm.unsqueeze(-1)


def _shares(weights: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """The weights `[..., rows, 1]` at sum one, and their sum, which is infinite where it counts as zero."""
    weights = torch.where(norms == torch.inf, 0, weights.double().unsqueeze(-1))
    total = torch.where(weights < 0, torch.nan, weights).sum(-2, True)
    total = torch.where(total < torch.finfo(total.dtype).tiny, torch.inf, total)
    return weights / total, total


def _positive_rule(rule: str, alpha: float) -> tuple[str, float]:
    """No eigenvalue of a state can fall below zero, so tr |A| has the slope of tr A there."""
    return ("power", 1.0) if rule == "absolute" else (rule, alpha)


def _of_mixture(rows: Tensor, shares: Tensor, rule: str, alpha: float) -> Tensor:
    if known(rows.shape[-2] >= rows.shape[-1]):
        return series((rows * shares).mT @ rows.conj(), rule, alpha)
    # In a fixed basis of the rows' span the state is small and linear in the weights, so no root hides their slopes.
    basis = torch.linalg.qr(rows.detach().mT).Q
    inside = rows @ basis.conj()
    outside = rows - inside @ basis.mT
    outside, weighted = outside - outside.detach(), (inside * shares).mT
    border = weighted @ outside.conj(), (squared_modulus(outside) * shares).sum((-2, -1))
    return series(weighted @ inside.conj(), rule, alpha, border)


def entanglement(matrices: Tensor, weights: Tensor | None, rule: str, alpha: float) -> Tensor:
    if weights is None:
        wide = _unit_factor(matrices)[0]
        total = series(wide @ wide.mH, *_positive_rule(rule, alpha))
    else:
        rows, norms = _unit_rows(matrices)
        total = _of_mixture(rows, _shares(weights, norms)[0], *_positive_rule(rule, alpha))
    return (total - total.detach().clamp_max(0)).to(matrices.real.dtype)


def _forward_with_weights(call: Call, rule: str, alpha: float) -> Tensor:
    """With F = f′(ρ), a share p has the gradient q = u†Fu, and its unit ket u has 2p (Fu − q u)."""
    rows, norms = _unit_rows(call.matrices)
    (shares, total), tall = _shares(call.weights, norms), call.rows > call.columns
    if tall:
        state = (rows * shares).mT @ rows.conj()
    else:
        roots, gram = shares.sqrt(), rows @ rows.mH
        state = roots * gram * roots.mT
    terms, vectors = solve(state, rule, alpha, call.slopes is not None)
    if vectors is None:
        return terms.values.sum(-1)
    eigenvalues, slopes, null_slope = terms.eigenvalues[..., :-1], terms.slopes[..., :-1], terms.slopes[..., -1:]
    if tall:
        images = rows @ function_of(vectors, slopes).mT
        along, images = (images * rows.conj()).real.sum(-1, True), images * shares
    else:  # ρ's eigenvectors follow from those of the weighted Gram matrix
        gains = torch.where(eigenvalues == 0, 0, (slopes - null_slope) / eigenvalues).unsqueeze(-2)
        along = null_slope.unsqueeze(-1) + (squared_modulus(gram @ (roots * vectors)) * gains).sum(-1, True)
        images = function_of(roots * vectors, slopes) @ rows
    call.slopes.copy_((images - rows * (shares * along)) * (2 / norms))
    weight_slopes = torch.where(norms == torch.inf, 0, along - (shares * along).sum(-2, True)) / total
    call.weight_slopes.copy_(weight_slopes.squeeze(-1))
    return terms.values.sum(-1)


def _forward(call: Call) -> None:
    rule, alpha = _positive_rule(call.rule, call.alpha)
    if call.weights is not None:
        call.result.copy_(_forward_with_weights(call, rule, alpha).clamp_min(0))
        return
    wide, norm = _unit_factor(call.matrices)
    terms, vectors = solve(wide @ wide.mH, rule, alpha, call.slopes is not None)
    call.result.copy_(terms.values.sum(-1).clamp_min(0))
    if vectors is not None:
        mean_slope = (terms.slopes * terms.eigenvalues).sum(-1, True)  # the share of the division by the norm
        found = function_of(vectors, terms.slopes[..., :-1] - mean_slope) @ wide * (2 / norm)
        call.slopes.copy_(found if found.shape == call.slopes.shape else found.mT)


def work(batch: int, rows: int, columns: int, real: bool = False) -> Work:
    return solver_work(batch, min(rows, columns), max(rows, columns), real)


ENTANGLEMENT_ENTROPY = with_slopes(
    "entanglement_entropy",
    entanglement,
    _forward,
    {
        "matrices": Operand("... rows columns", ANY_MATRICES),
        "weights": Operand("... rows", (torch.float32, torch.float64), optional=True, draw=positive),
    },
    OPTIONS,
    work,
)
