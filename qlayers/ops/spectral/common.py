"""Functions of the spectra of Hermitian matrices, in float64, with derivatives that are finite at every matrix.

The derivative of an eigenvector is infinite where eigenvalues meet, as they do in pure and maximally mixed states. So
no derivative passes through a solver here. With A₀ = V diag(λ) V† held fixed, E = V†(A − A₀)V is zero but carries the
derivatives of A, and each function is written as its series in E to second order. Third derivatives are NaN.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.backends import Call
from qlayers.ops.operands import like_first, positive
from qlayers.ops.spectral.eigh import ANY_MATRICES, EIGH, eigh, finite_only, in_double
from qlayers.ops.spectral.rules import Terms, terms_of
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.runtime.programs import run
from qlayers.runtime.record import Buffer, Operand, Operation, Work, name_of, register
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import hermitian_part, squared_modulus

EPSILON = 2.0**-52

# The operands of a function of matrices whose spectrum is given. Only the matrices get a gradient. The vectors are
# complex if the matrices are.
SOLVED = {
    "matrices": Operand("... dim dim", ANY_MATRICES),
    "values": Operand("... dim", (torch.float64,), draw=positive),
    "vectors": Operand("... dim dim", (torch.complex128, torch.float64)),
}


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Tensor
    floor: Tensor


def solver_floor(values: Tensor) -> Tensor:
    return values.abs().amax(-1, True) * (4 * values.shape[-1] * EPSILON)


def spectrum_of(matrices: Tensor) -> Spectrum:
    """Of the Hermitian part, detached. Real matrices have real eigenvectors."""
    values, vectors = run(EIGH, matrices.detach())
    return Spectrum(values, vectors, solver_floor(values))


def change(matrices: Tensor, vectors: Tensor) -> Tensor:
    """The change of the matrices in their eigenbasis, E: zero, but with their derivatives."""
    matrices = hermitian_part(matrices.to(vectors.dtype))
    return vectors.mH @ (matrices - matrices.detach()) @ vectors


def function_of(vectors: Tensor, values: Tensor) -> Tensor:
    """V diag(values) V†."""
    return (vectors * values.unsqueeze(-2)) @ vectors.mH


def series(matrices: Tensor, rule: str, alpha: float, border: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """tr f(A) = Σ f(λ_i) + Σ f'(λ_i) E_ii + ½ Σ f'[λ_i, λ_j] |E_ij|², where f'[·, ·] is the divided difference.

    With a border (B, tr C), the matrix is [[A, B], [B†, C]], where B and C are zero but carry derivatives.
    """
    values, vectors, floor = spectrum_of(matrices)
    values, value, slope, curvature = terms_of(pad(values, (0, 1)), floor, rule, alpha)  # the last is the border's
    gap = values.unsqueeze(-1) - values.unsqueeze(-2)
    close = gap.abs() <= 1e-5 * values.abs().unsqueeze(-1)  # where the two forms err alike, by 1e-10
    mean_curvature = (curvature.unsqueeze(-1) + curvature.unsqueeze(-2)) / 2
    divided = torch.where(close, mean_curvature, (slope.unsqueeze(-1) - slope.unsqueeze(-2)) / gap).clamp(-1e290, 1e290)
    moved = change(matrices, vectors)
    diagonal, second = moved.real.diagonal(dim1=-2, dim2=-1), (divided[..., :-1, :-1] * squared_modulus(moved)).sum(-1)
    # The last term and its first two derivatives are zero. Its third is NaN, where the series would be quietly wrong.
    rest = (slope[..., :-1] * diagonal + second / 2 + diagonal.abs() ** 2.5).sum(-1)
    if border is not None:
        across = (divided[..., :-1, -1:] * squared_modulus(vectors.mH @ border[0])).sum((-2, -1))
        rest = rest + across + slope[..., -1] * border[1]
    if rule == "renyi":  # its terms are those of the argument of the logarithm
        rest = rest - (1 - alpha) / 2 * rest.square()
    return value.sum(-1) + rest


def solve(matrices: Tensor, rule: str, alpha: float, train: bool) -> tuple[Terms, Tensor | None]:
    """By torch's solver: the terms of the eigenvalues and of one more that is zero, and for training the vectors."""
    if train:
        values, vectors = eigh(matrices)
    else:
        matrices, factor = finite_only(hermitian_part(in_double(matrices)))
        values, vectors = torch.linalg.eigvalsh(matrices) * factor, None
    return terms_of(pad(values, (0, 1)), solver_floor(values), rule, alpha), vectors


def solver_work(batch: int, side: int, length: int, real: bool) -> Work:
    """Of matrices that are the products of `side` rows of this length. A float64 multiply-add counts as two."""
    multiply_adds = side * side * (3 * side + 1.5 * length) * (2 if real else 8)
    return Work(batch * multiply_adds, batch * side * max(side, length) * (0.5 if real else 1), 0, batch * side * side)


def _adjoint(call: Call) -> list[Slot]:
    """Each operand's slopes, times the gradient of the matrix's one result."""
    upstream, found = call.result_gradient.flatten(), []
    for slopes, own in ((call.slopes, 2), (getattr(call, "weight_slopes", None), 1)):
        if slopes is not None:
            rows = slopes.flatten(-own).flatten(0, -2)
            found.append(emit(EINSUM, rows, upstream, "ab,a->ab", rows.shape, 1.0, name_of(rows.dtype)))
    return found


def with_slopes(
    name: str,
    formula: Callable[..., Tensor],
    forward: Callable[[Call], None],
    operands: Mapping[str, Operand],
    options: Mapping[str, tuple[Any, ...]],
    work: Callable[..., Work],
) -> Operation:
    """The record of a real function of matrices, whose forward pass also finds its gradient."""
    kept = {"slopes": Buffer(operands["matrices"].axes, like_first, for_backward=True)}
    if "weights" in operands:
        kept["weight_slopes"] = Buffer(operands["weights"].axes, lambda dtype: dtype.to_real(), for_backward=True)
    return register(
        Operation(
            name,
            formula,
            operands=operands,
            results={"result": Buffer("...", lambda dtype: dtype.to_real())},
            options=options,
            kept=kept,
            work=work,
            forward=forward,
            adjoint=_adjoint,
            follows_precision=False,
        )
    )
