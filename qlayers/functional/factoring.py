"""States in double precision as ρ = A A†, for the functions that take roots of them.

A root has no finite slope at zero, so the derivatives of a factor are those that keep the rank. What a state would
gain outside its support is carried apart, as a term that is zero but has the missing slope.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers.ops.spectral.common import EPSILON, Spectrum, change, spectrum_of
from qlayers.ops.spectral.eigh import in_double
from qlayers.planning import readers
from qlayers.planning.chain.link import POSITIVE, TRUE
from qlayers.planning.operations import einsum
from qlayers.planning.spectral import kets_for_spectra
from qlayers.runtime import checks
from qlayers.runtime.precision import ROUNDING, rounding_of
from qlayers.runtime.programs import run
from qlayers.runtime.record import DOUBLE, Operation
from qlayers.runtime.tensors import (
    carries_derivatives,
    contract,
    expand,
    hermitian_part,
    is_readable,
    known,
    kron,
    may_hold,
    real_dtype,
    runs_eagerly,
    squared_modulus,
    squared_norm,
)
from qlayers.states import DensityMatrix, ProductState, Pure, pure
from qlayers.states.arguments import as_density
from qlayers.states.density_matrix import magnitude, read
from qlayers.states.links import check_pair

_NEGATIVE = (
    "the state holds kets of negative weight, from a subtraction or a negative factor; "
    "if it is positive all the same, pass DensityMatrix.from_dense(rho.to_dense())"
)
_PRODUCT = "...ij,...jr->...ir"

_LARGEST_WRITTEN_OUT = 64  # a product state up to this dimension is cheaper to multiply out than to keep in factors


class Source:
    """A state whose spectrum is wanted, as kets if `num_kets` is not None. They are real if the state is `real`."""

    def __init__(self, state: DensityMatrix, real: bool = True) -> None:
        link = state._chain
        self.state, self.link, self.real = state, link, real and link.is_real
        self.num_kets, self.dim, self.held = kets_for_spectra(link), link.dim, link.held
        self.is_true, self.is_positive = link.kind == TRUE, link.kind >= POSITIVE
        self.real_dtype = real_dtype(link.held)

    def _in_its_field(self, tensor: Tensor) -> Tensor:
        return tensor if self.real else pure.as_complex(tensor)

    def terms(self) -> tuple[Pure, Tensor]:
        """Unit kets `[..., R, D]` and their weights `[..., R]`."""
        *factors, weights = read(readers.terms, self.state, False)
        return pure.product_of([self._in_its_field(factor) for factor in factors]), weights

    def matrices(self) -> Tensor:
        """Matrices whose Hermitian parts are the state."""
        return self._in_its_field(read(readers.matrices, self.state, "any"))

    def magnitude(self) -> Tensor:
        return magnitude(self.state)

    def in_double(self) -> Source:
        return Source(self.state.to(torch.float64), self.real)

    def is_read_in_full_precision(self) -> bool:
        """Whether the values that its readers give can be looked at, and are not coarsened by autocast or the like."""
        return is_readable(self.held) and rounding_of(self.held) <= ROUNDING["float32"]

    def may_learn_a_zero_weight(self) -> bool:
        """A root has no slope there, so such a weight needs care if it is to come back."""
        return any([carries_derivatives(x) and may_hold(x == 0) for x in self.link.weightings()])


def sources(a: object, b: object) -> tuple[Source, Source, tuple[int, ...]]:
    """Two checked states, both real or both complex, and their common batch shape."""
    rho, sigma = as_density("a", a), as_density("b", b)
    ours, theirs = rho._chain, sigma._chain
    return Source(rho, theirs.is_real), Source(sigma, ours.is_real), check_pair("a", ours, "b", theirs)


def whole(kets: Pure) -> Tensor:
    """Unit kets, written out."""
    return kets if isinstance(kets, Tensor) else functools.reduce(kron, kets.factors)


class Factor(NamedTuple):
    """ρ = Σ_r roots_r² x_r x_r† over the rows x_r of `kets`."""

    kets: Pure
    roots: Tensor
    returning: Pure  # rows n_r among which are all the directions that have no weight yet
    gain: Callable[[Tensor], Tensor] | None  # P → tr P†EP, for the change Σ E_rs n_r n_s† that ρ makes in those


def solved(operation: Operation, matrices: Tensor, *others: Any) -> Tensor:
    """Run a spectral operation. The solvers take no empty matrices, whose sums are zero."""
    return matrices.real.sum((-2, -1)) if matrices.numel() == 0 else run(operation, matrices, *others)


def fits_as_whole_kets(rho: Source) -> bool:
    """Whether the planned readers suit the state. They multiply out a product, which is dear if it is large."""
    return rho.link.factor_dims is None or known(rho.dim <= _LARGEST_WRITTEN_OUT)


def has_few_kets(rho: Source) -> bool:
    count = rho.num_kets
    return count is not None and known(count <= rho.dim)


def units(kets: Pure) -> Pure:
    return pure.map_factors(kets, lambda factor: pure.normalised(in_double(factor)))


def inner(first: Pure, second: Pure) -> Tensor:
    """⟨a_r|b_s⟩ of rows `[..., R, D]` and `[..., S, D]`."""
    if isinstance(first, ProductState) and isinstance(second, ProductState) and first.dims == second.dims:
        product = inner(first.factors[0], second.factors[0])
        for left, right in zip(first.factors[1:], second.factors[1:], strict=True):
            product = product * inner(left, right)
        return product
    return einsum("...rd*,...sd->...rs", whole(first), whole(second))


def _inverse_lengths(squares: Tensor) -> Tensor:
    return torch.where(squares < torch.finfo(torch.float32).tiny ** 2, torch.inf, squares).rsqrt()


def unit_gram(kets: Pure) -> Tensor:
    """`inner` of unit kets with themselves. No square of a float32 overflows a float64, so those are scaled last."""
    if not isinstance(kets, Tensor) or kets.dtype in DOUBLE:
        rows = units(kets)
        return inner(rows, rows)
    rows = in_double(kets)
    gram = (rows @ rows.mH).mT
    scales = _inverse_lengths(gram.diagonal(0, -2, -1).real)
    return gram * (scales.unsqueeze(-1) * scales.unsqueeze(-2))


def outer_sum(rows: Pure, weights: Tensor) -> Tensor:
    rows = whole(rows)
    return (weights.unsqueeze(-1) * rows).mT @ rows.conj()


def matrices(rho: Source) -> Tensor:
    """Those made of kets are made in double precision, so that rounding adds nothing to their rank."""
    if rho.num_kets is None:
        return rho.matrices()
    kets, weights = rho.terms()
    return outer_sum(units(kets), weights)


def forbid_negative(weights: Tensor) -> None:
    checks.forbid_negative(weights, None, _NEGATIVE)


def roots(weights: Tensor) -> Tensor:
    """Square roots of weights, with a gradient of zero at zero."""
    forbid_negative(weights)
    if runs_eagerly(weights) and not carries_derivatives(weights):
        return weights.sqrt()
    zero = weights == 0
    return torch.where(zero, 0, torch.where(zero, 1, weights).sqrt())


def may_return(kets: Pure, weights: Tensor) -> Tensor | None:
    """Which weights of zero are learned and belong to a ket, or None if surely none."""
    if not (carries_derivatives(weights) and may_hold(weights == 0)):
        return None
    idle = weights == 0
    for factor in (kets,) if isinstance(kets, Tensor) else kets.factors:
        idle = idle & (factor != 0).any(-1)
    return idle if may_hold(idle) else None


def of_kets(kets: Pure, weights: Tensor) -> Factor:
    idle, rows = may_return(kets, weights), units(kets)

    def gain(reach: Tensor) -> Tensor:
        assert idle is not None
        return (weights * idle * squared_modulus(reach).sum(-1)).sum(-1)

    return Factor(rows, roots(weights.double()), rows, None if idle is None else gain)


def of_both_kets(first: tuple[Pure, Tensor], second: tuple[Pure, Tensor]) -> tuple[Factor, Factor]:
    """Their overlaps are never squared, so the kets keep their precision unless a weight of zero needs its slope."""
    if may_return(*first) is not None or may_return(*second) is not None:
        return of_kets(*first), of_kets(*second)
    ours, theirs = first[0], second[0]
    return Factor(ours, roots(first[1]), ours, None), Factor(theirs, roots(second[1]), theirs, None)


def of_kets_in_double(kets: Pure, weights: Tensor) -> Factor:
    """`of_kets` for a reader of overlaps alone. Kets in single precision keep their lengths, which the roots undo."""
    if not isinstance(kets, Tensor) or kets.dtype in DOUBLE or may_return(kets, weights) is not None:
        return of_kets(kets, weights)
    rows = in_double(kets)
    return Factor(rows, roots(weights.double()) * _inverse_lengths(squared_norm(rows)), rows, None)


def above_noise(spectrum: Spectrum, entries: Tensor, basis: Tensor | None = None) -> Spectrum:
    """Raise the floor to the rounding of single-precision entries, since a root turns their 1e-8 into 1e-4.

    The entries err at random, by what their size suggests or a negative eigenvalue shows. No eigenvalue can err by more
    than if all were against it, so a small one that the entries do fix, as in a diagonal matrix, is kept.
    """
    if entries.dtype in DOUBLE:
        return spectrum
    values, vectors, floor = spectrum
    reach = (vectors if basis is None else basis.detach().mT @ vectors).abs()
    sizes, rounding = entries.detach().abs().double(), 2 * torch.finfo(entries.dtype).eps
    worst = (reach * contract(_PRODUCT, sizes, reach)).sum(-2) * rounding
    likely = ((reach.square() * sizes.square().sum(-1, True)).sum(-2) * reach.square().sum(-2)).sqrt() * rounding
    return Spectrum(values, vectors, floor.maximum(worst.minimum(likely.maximum(-2 * values.amin(-1, True)))))


def _root_and_gain(matrix: Tensor, spectrum: Spectrum) -> tuple[Tensor, Tensor, Tensor]:
    """In the eigenbasis: √ρ to second order, and what ρ gains outside its support; and which directions lie outside."""
    outside = spectrum.values <= spectrum.floor
    diagonal = torch.where(outside, 0, spectrum.values).sqrt()
    sums = diagonal.unsqueeze(-1) + diagonal.unsqueeze(-2)
    inverse, moved = torch.where(sums == 0, 0, 1 / sums), change(matrix, spectrum.vectors)
    first = moved * inverse  # the terms of (diag(roots) + first + second)² = diag(λ) + E
    squared = first @ first
    return torch.diag_embed(diagonal) + first - squared * inverse, torch.where(sums == 0, moved - squared, 0), outside


def of_matrices(rho: Tensor, basis: Tensor | None = None) -> Factor:
    """Of positive semidefinite ρ `[..., D, D]`, or of ⟨b_r|ρ|b_s⟩ for the rows of a complex128 basis `[..., R, D]`."""
    matrix = rho if basis is None else basis.conj() @ contract(_PRODUCT, in_double(rho), basis.mT)
    spectrum = above_noise(spectrum_of(matrix), rho, basis)
    root, gained, outside = _root_and_gain(matrix, spectrum)

    def gain(reach: Tensor) -> Tensor:
        return (reach.conj() * (gained @ reach)).real.sum((-2, -1))

    wanted = carries_derivatives(matrix) and may_hold(outside)
    return Factor(
        (spectrum.vectors @ root).mT, torch.ones_like(spectrum.values), spectrum.vectors.mT, gain if wanted else None
    )


def in_span(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Rows `[..., R, R]` with the given Gram matrix, and which of its eigenvalues are lost in rounding."""
    spectrum = spectrum_of(gram)
    root, _, outside = _root_and_gain(gram, spectrum)
    return (spectrum.vectors @ root).conj(), outside


def in_common_span(ours: Pure, theirs: Pure, batch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`in_span` for two sets of unit kets, one after the other."""
    # The Gram matrix is made in blocks, so that kets which broadcast are not copied.
    across = expand(inner(ours, theirs), batch, 2)
    top = torch.cat([expand(inner(ours, ours), batch, 2), across], -1)
    bottom = torch.cat([across.mH, expand(inner(theirs, theirs), batch, 2)], -1)
    return in_span(torch.cat([top, bottom], -2))


def _coarser(first: Tensor, second: Tensor) -> torch.dtype:
    return first.dtype if first.dtype == second.dtype else torch.float32 if not first.is_complex() else torch.complex64


def may_gain_rank(first: Tensor, second: Tensor) -> bool:
    """Whether two states are learned and may both lack some direction, by a test far cheaper than a spectrum."""
    if not (carries_derivatives(first) or carries_derivatives(second)):
        return False
    total = in_double(first.detach()) + second.detach()
    return not _above(total, 4 * max(torch.finfo(_coarser(first, second)).eps, total.shape[-1] * EPSILON))


def _above(matrices: Tensor, share: float) -> bool:
    """Whether every eigenvalue surely passes this share of its matrix's trace."""
    if not is_readable(matrices):
        return False
    shifted = hermitian_part(matrices.detach())
    diagonal = shifted.diagonal(0, -2, -1).real
    diagonal -= share * diagonal.sum(-1, True).abs()
    return not torch.linalg.cholesky_ex(shifted).info.any()


def far_from_singular(matrices: Tensor) -> bool:
    return _above(matrices, 1e-5)


def outside_support(first: Tensor, second: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
    """Whatever either state gains where both have nothing adds to tr |ρ − σ|, though the eigenvalues there are zero.

    Return the difference, cleared of rounding in those directions, and a zero that has this slope.
    """
    total = in_double(first) + second
    values, vectors, floor = above_noise(spectrum_of(total), total.to(_coarser(first, second)))
    turned = vectors.mH @ ((difference + difference.mH) / 2).detach() @ vectors
    # The second test fails only for matrices that are not positive.
    outside = (values.abs() <= floor) & (squared_modulus(turned).sum(-1) <= 4 * floor * values.abs().amax(-1, True))
    noise = vectors @ torch.where(outside.unsqueeze(-1) & outside.unsqueeze(-2), turned, 0) @ vectors.mH
    moved, inverse = change(total, vectors), torch.where(values.abs() <= floor, 0, 1 / values)
    gained = moved.real.diagonal(0, -2, -1) - (squared_modulus(moved) * inverse.unsqueeze(-2)).sum(-1)
    return difference - noise, (gained * outside).sum(-1)
