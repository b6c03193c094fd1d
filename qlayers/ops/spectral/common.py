"""Functions of the spectra of Hermitian matrices, in float64, with derivatives that are finite at every matrix.

The derivative of an eigenvector is infinite where eigenvalues meet, as they do in pure and maximally mixed states. So
no derivative passes through a solver here. With A₀ = V diag(λ) V† held fixed, E = V†(A − A₀)V is zero but carries the
derivatives of A, and each function is written as its series in E to second order. Third derivatives are NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.spectral.eigh import EIGH, eigh
from qlayers.runtime.programs import run
from qlayers.runtime.record import register
from qlayers.runtime.record import Buffer, Operand, Operation
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.runtime.record import name_of
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import hermitian_part, parts, squared_modulus

EPSILON = 2.0**-52

# From eigenvalues [..., n] and the floor below which they are rounding noise: the eigenvalues with noise set to zero,
# and a function's value, slope and curvature at each.
Rule = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]

# The operands of a function of matrices whose spectrum is given. Only the matrices get a gradient.
SOLVED = {
    "matrices": Operand("... dim dim", (torch.complex64, torch.complex128)),
    "values": Operand("... dim", (torch.float64,)),
    "vectors": Operand("... dim dim", (torch.complex128,)),
}


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Tensor
    floor: Tensor


def solver_floor(values: Tensor) -> Tensor:
    return values.abs().amax(-1, True) * (4 * values.shape[-1] * EPSILON)


def spectrum_of(matrices: Tensor) -> Spectrum:
    """Of the Hermitian part, detached."""
    values, vectors = run(EIGH, matrices.detach().to(torch.complex128))
    return Spectrum(values, vectors, solver_floor(values))


def change(matrices: Tensor, vectors: Tensor) -> Tensor:
    """E."""
    matrices = hermitian_part(matrices.to(torch.complex128))
    return vectors.mH @ (matrices - matrices.detach()) @ vectors


def series(rule: Rule, matrices: Tensor) -> Tensor:
    """tr f(A) = Σ f(λ_i) + Σ f'(λ_i) E_ii + ½ Σ f'[λ_i, λ_j] |E_ij|², where f'[·, ·] is the divided difference."""
    values, vectors, floor = spectrum_of(matrices)
    values, value, slope, curvature = rule(values, floor)
    gap = values.unsqueeze(-1) - values.unsqueeze(-2)
    close = gap.abs() <= 1e-5 * values.abs().unsqueeze(-1)  # where the two forms err alike, by 1e-10
    mean_curvature = (curvature.unsqueeze(-1) + curvature.unsqueeze(-2)) / 2
    divided = torch.where(close, mean_curvature, (slope.unsqueeze(-1) - slope.unsqueeze(-2)) / gap).clamp(-1e290, 1e290)
    moved = change(matrices, vectors)
    diagonal = moved.real.diagonal(dim1=-2, dim2=-1)
    # The last term and its first two derivatives are zero. Its third is NaN, where the series would be quietly wrong.
    terms = value + slope * diagonal + (divided * squared_modulus(moved)).sum(-1) / 2 + diagonal.abs() ** 2.5
    return terms.sum(-1)


def value_and_slopes(rule: Rule, matrices: Tensor, train: bool) -> tuple[Tensor, Tensor | None]:
    """tr f(A) and, for training, its gradient, which costs little while the eigenvectors are at hand."""
    values, vectors = eigh(matrices.to(torch.complex128))
    _, value, slope, _ = rule(values, solver_floor(values))
    return value.sum(-1), (vectors * slope.unsqueeze(-2)) @ vectors.mH if train else None


def spectral_sum(
    name: str,
    axes: str,
    formula: Callable[[Tensor], Tensor],
    solve: Callable[[Tensor, bool], tuple[Tensor, Tensor | None]],
) -> Operation:
    """The record of a real function of complex matrices, whose forward pass also finds its gradient."""

    def forward(call: Call) -> None:
        value, slopes = solve(call.matrices, call.slopes is not None)
        call.result.copy_(value)
        if slopes is not None:
            call.slopes.copy_(slopes)

    def adjoint(call: Call) -> list[Slot]:
        slopes = call.slopes.flatten(-2).flatten(0, -2)
        options = "ab,a->ab", slopes.shape, 1.0, name_of(slopes.dtype)
        return [emit(EINSUM, slopes, call.result_gradient.flatten(), *options)]

    return register(
        Operation(
            name,
            lambda matrices: formula(matrices).to(matrices.real.dtype),
            operands={"matrices": Operand(axes, (torch.complex64, torch.complex128))},
            results={"result": Buffer("...", lambda dtype: dtype.to_real())},
            kept={"slopes": Buffer(axes, lambda dtype: dtype, for_backward=True)},
            forward=forward,
            adjoint=adjoint,
            follows_precision=False,
        )
    )
