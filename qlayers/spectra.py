"""Functions of the spectra of Hermitian matrices, in float64, with derivatives that are finite at every matrix.

The derivative of an eigenvector is infinite where eigenvalues meet, as they do in pure and maximally mixed states. So
no derivative passes through a solver here. With A₀ = V diag(λ) V† held fixed, E = V†(A − A₀)V is zero but carries the
derivatives of A, and each function is written as its series in E to second order. Third derivatives are NaN.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qlayers import backends, passes
from qlayers.backends import jacobi, reference
from qlayers.batching import contract

EPSILON = 2.0**-52
_PRODUCT = "...ij,...jr->...ir"

# From eigenvalues [..., n] and the floor below which they are rounding noise: the eigenvalues with noise set to zero,
# and a function's value, slope and curvature at each.
Rule = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


def _entropy_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """−x ln x. Its slope is infinite at zero, so it stops growing at the floor."""
    logarithm = torch.maximum(values, floor).log()
    noise = values <= floor
    slope = torch.where(floor == 0, 0, -1 - logarithm)
    value, curvature = torch.where(noise, 0, -values * logarithm), torch.where(noise, 0, -1 / values)
    return torch.where(noise, 0, values), value, slope, curvature


def _magnitude_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values = torch.where(values.abs() <= floor, 0, values)
    return values, values.abs(), values.sign(), torch.zeros_like(values)


def _root_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """√x, with a slope of zero at zero, which is exact for changes that keep the rank."""
    noise = values <= floor
    values = torch.where(noise, 0, values)
    slope = torch.where(noise, 0, values.rsqrt() / 2)
    return values, values.sqrt(), slope, -2 * slope**3


_RULES: dict[str, Rule] = {"entropy": _entropy_rule, "trace_norm": _magnitude_rule, "entanglement": _entropy_rule}


def _torch_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """torch's solver, which would raise for the whole batch if one matrix held a NaN."""
    finite = matrix.isfinite().flatten(-2).all(-1, keepdim=True)
    values, vectors = torch.linalg.eigh(torch.where(finite.unsqueeze(-1), matrix, 0))
    return torch.where(finite, values, torch.nan), torch.where(finite.unsqueeze(-1), vectors, torch.nan)


def eigh(matrix: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    """Eigenvalues, in no order, and eigenvectors as columns, of Hermitian complex128 matrices. Both are detached."""
    matrix = matrix.detach()
    return _torch_eigh(matrix) if backend == "reference" else torch.ops.qlayers.eigh(matrix, backend)


def _adjoint(matrix: Tensor) -> Tensor:
    """Like `.mH`, whose lazy conjugate is ignored in an operator's kernel while a dispatch mode is on."""
    return torch.complex(matrix.real, -matrix.imag).mT


def _hermitian_part(matrix: Tensor) -> Tensor:
    half = matrix.to(torch.complex128) / 2
    return half + _adjoint(half)


def _decompose(matrix: Tensor, backend: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues, eigenvectors, and the floor that the solver's rounding sets."""
    values, vectors = eigh(matrix, backend)
    return values, vectors, values.abs().amax(-1, True) * (4 * values.shape[-1] * EPSILON)


def _change(matrix: Tensor, vectors: Tensor) -> Tensor:
    return vectors.mH @ (matrix - matrix.detach()) @ vectors


def _series(rule: Rule, matrix: Tensor, values: Tensor, vectors: Tensor, floor: Tensor) -> Tensor:
    """tr f(A) = Σ f(λ_i) + Σ f'(λ_i) E_ii + ½ Σ f'[λ_i, λ_j] |E_ij|², where f'[·, ·] is the divided difference."""
    values, value, slope, curvature = rule(values, floor)
    gap = values.unsqueeze(-1) - values.unsqueeze(-2)
    close = gap.abs() <= 1e-5 * values.abs().unsqueeze(-1)  # where the two forms err alike, by 1e-10
    mean_curvature = (curvature.unsqueeze(-1) + curvature.unsqueeze(-2)) / 2
    divided = torch.where(close, mean_curvature, (slope.unsqueeze(-1) - slope.unsqueeze(-2)) / gap).clamp(-1e290, 1e290)
    change = _change(matrix, vectors)
    diagonal = change.real.diagonal(dim1=-2, dim2=-1)
    # The last term and its first two derivatives are zero. Its third is NaN, where the series would be quietly wrong.
    terms = value + slope * diagonal + (divided * reference.squared_modulus(change)).sum(-1) / 2 + diagonal.abs() ** 2.5
    return terms.sum(-1)


def _unit_factor(x: Tensor) -> tuple[Tensor, Tensor]:
    """x / ‖x‖ in complex128, transposed if it is tall, and ‖x‖, which is infinite where x counts as zero."""
    wide = (x if x.shape[-2] <= x.shape[-1] else x.mT).to(torch.complex128)
    direction, norm = reference.direction_and_norm(wide.flatten(-2))
    zero = norm[..., None, None] < torch.finfo(x.dtype).tiny
    return torch.where(zero, 0, direction.reshape(wide.shape)), torch.where(zero, torch.inf, norm[..., None, None])


def _formula(kind: str, x: Tensor, backend: str | None) -> Tensor:
    wide = _unit_factor(x)[0] if kind == "entanglement" else None
    matrix = _hermitian_part(x if wide is None else wide @ _adjoint(wide))
    total = _series(_RULES[kind], matrix, *_decompose(matrix, backend))
    return (total if wide is None else total - total.detach().clamp_max(0)).to(x.real.dtype)


def _solve_with_torch(kind: str, x: Tensor, total: Tensor, gradient: Tensor | None) -> None:
    """Do what `jacobi.solve` does, for matrices of any size on any device."""
    if kind == "entanglement":
        wide, norm = _unit_factor(x)
    matrix = wide @ _adjoint(wide) if kind == "entanglement" else _hermitian_part(x)
    values, vectors, floor = _decompose(matrix, "reference")
    _, value, slope, _ = _RULES[kind](values, floor)
    total.copy_(value.sum(-1).clamp_min(0) if kind == "entanglement" else value.sum(-1))
    if gradient is None:
        return
    if kind != "entanglement":
        gradient.copy_((vectors * slope.unsqueeze(-2)) @ _adjoint(vectors))
        return
    slope = slope + 1 - value.sum(-1, True)  # the offset is the share of the division by the norm
    found = (vectors * slope.unsqueeze(-2)) @ _adjoint(vectors) @ wide * (2 / norm)
    gradient.copy_(found if found.shape == x.shape else found.mT)


def spectral_sum(kind: str, x: Tensor) -> Tensor:
    """Reduce complex matrices `[..., M, N]` to real numbers `[...]` of the same precision.

    The kind "entropy" is −tr A ln A and "trace_norm" is tr |A|, for the Hermitian part A of x. "entanglement" is the
    entropy of x x† / ‖x‖², and zero at zero.
    """
    if x.numel() == 0:
        return x.real.sum((-2, -1))
    backend = backends.forced()
    if backend == "reference" or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _formula(kind, x, backend)
    return torch.ops.qlayers.spectral_sum(x, kind, x.requires_grad and torch.is_grad_enabled(), backend)[0]


def _decompose_in_basis(rho: Tensor, basis: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decompose B†ρB, with a floor that also covers the rounding of ρ's own entries.

    A root turns the noise of 1e-8 in a pure complex64 matrix into 1e-4. The bound is taken entry by entry, so that a
    small eigenvalue which the entries do fix, as in a diagonal matrix, is kept.
    """
    matrix = _hermitian_part(rho if basis is None else basis.mH @ contract(_PRODUCT, rho.to(torch.complex128), basis))
    values, vectors, floor = _decompose(matrix, backends.forced())
    reach = (vectors if basis is None else basis.detach() @ vectors).abs()
    noise = (reach * contract(_PRODUCT, rho.detach().abs().double(), reach)).sum(-2) * (2 * torch.finfo(rho.dtype).eps)
    return matrix, values, vectors, torch.maximum(floor, noise)


def trace_of_root(rho: Tensor, basis: Tensor | None = None) -> Tensor:
    """tr √(B†ρB) in float64, for positive semidefinite ρ `[..., D, D]` and complex128 B `[..., D, R]`, or B = I."""
    if rho.numel() == 0 or (basis is not None and basis.numel() == 0):
        return (rho if basis is None else rho.to(basis.dtype) @ basis).real.sum((-2, -1)).double()
    return _series(_root_rule, *_decompose_in_basis(rho, basis))


def factor(rho: Tensor) -> Tensor:
    """A complex128 F with F F† = ρ, for positive semidefinite ρ. Its derivatives are those that keep the rank."""
    if rho.numel() == 0:
        return rho.to(torch.complex128)
    matrix, values, vectors, floor = _decompose_in_basis(rho, None)
    roots = _root_rule(values, floor)[1]
    sums = roots.unsqueeze(-1) + roots.unsqueeze(-2)
    inverse = torch.where(sums == 0, 0, 1 / sums)
    first = _change(matrix, vectors) * inverse  # the terms of (diag(roots) + first + second)² = diag(λ) + E
    return vectors @ (torch.diag_embed(roots) + first - (first @ first) * inverse)


def _eigh_kernel(matrix: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    values, vectors = _fake_eigh(matrix, backend)
    if jacobi.serves(matrix, backend):
        jacobi.solve("eigen", passes.plain(matrix), values, vectors)
        return values, vectors
    found = _torch_eigh(passes.plain(matrix))
    return values.copy_(found[0]), vectors.copy_(found[1])


def _fake_eigh(matrix: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    return matrix.new_empty(matrix.shape[:-1], dtype=matrix.dtype.to_real()), matrix.new_empty(matrix.shape)


def _batched_eigh(info: Any, axes: tuple[int, None], matrix: Tensor, backend: str | None) -> tuple[Any, Any]:
    return torch.ops.qlayers.eigh(matrix.movedim(axes[0], 0), backend), (0, 0)


def _sum_kernel(x: Tensor, kind: str, train: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    """The sums and, for training, the gradient of each, which costs little while the eigenvectors are at hand."""
    total, gradient = _fake_sum(x, kind, train, backend)
    solve = jacobi.solve if jacobi.serves(x, backend) else _solve_with_torch
    solve(kind, passes.plain(x), total, gradient if train else None)
    return total, gradient


def _fake_sum(x: Tensor, kind: str, train: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[:-2], dtype=x.dtype.to_real()), x.new_empty(x.shape if train else (0,))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.kind, ctx.train, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, output[1])


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, gradient = ctx.saved_tensors
    if upstream is None:
        return None, None, None, None
    if torch.is_grad_enabled():
        return torch.autograd.grad(_formula(ctx.kind, x, ctx.backend), x, upstream, create_graph=True)[0], *[None] * 3
    if not ctx.train:  # a program that was exported for inference
        gradient = torch.ops.qlayers.spectral_sum(x, ctx.kind, True, ctx.backend)[1]
    return torch.view_as_complex(upstream[..., None, None, None] * torch.view_as_real(gradient)), None, None, None


_library = torch.library.Library("qlayers", "FRAGMENT")
_library.define("eigh(Tensor matrix, str? backend) -> (Tensor, Tensor)")
_library.impl("eigh", _eigh_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("qlayers::eigh", _fake_eigh, lib=_library)
torch.library.register_vmap("qlayers::eigh", _batched_eigh, lib=_library)
_library.define("spectral_sum(Tensor x, str kind, bool train, str? backend) -> (Tensor, Tensor)")
_library.impl("spectral_sum", _sum_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("qlayers::spectral_sum", _fake_sum, lib=_library)
torch.library.register_autograd("qlayers::spectral_sum", _differentiate, setup_context=_keep, lib=_library)
