"""Traces of products: expectation values, overlap and purity."""

import torch
from torch import Tensor

from qlayers.functional.measuring import measure
from qlayers.ops.confine import confine
from qlayers.runtime import checks
from qlayers.runtime.tensors import contract, hermitian_part, known, parts, squared_modulus, trace_of
from qlayers.states import DensityMatrix, Pure, State, pure
from qlayers.states.density import as_density, as_matrix_state, check_pair
from qlayers.states.pure import as_complex

_PACK_FROM = 64  # observables, from which halving the product pays for the passes that pack the matrices


def _entries(matrices: Tensor) -> Tensor:
    """Real vectors whose dot product is Re tr(A†B)."""
    return parts(matrices).flatten(-3)


def _packed(hermitian: Tensor) -> Tensor:
    """Re A + Im A, flattened: half as long as `_entries`, with the same dot products between Hermitian matrices."""
    real, imaginary = parts(hermitian).unbind(-1)
    return (real + imaginary).flatten(-2)


def reads_observables_as_kets(observables: DensityMatrix) -> bool:
    return observables.num_kets is not None and known(4 * observables.num_kets <= observables._dim)


def expectation(state: State, observables: Tensor | DensityMatrix) -> Tensor:
    """Take the expectation values tr(ρ A_g), which for the effects of a POVM are its probabilities.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        observables: Hermitian `[G, D, D]`; of any other matrix the Hermitian part is taken. A `DensityMatrix` of that
            shape, such as the `partial_trace` of measurement vectors, is read as its matrices.

    Returns:
        Real `[..., G]`.

    Example:
        >>> import torch
        >>> pauli = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
        >>> expectation(torch.tensor([2, 1j]), pauli)
        tensor([0.0000, 0.8000, 0.6000])
    """
    rho = as_density("state", state)
    if not isinstance(observables, DensityMatrix):
        checks.numbers("observables", observables, "[G, D, D]", 3)
    checks.compatible("observables", pure.held(observables), "state", rho._held)
    dim, shape = rho.shape[-1], observables.shape
    if len(shape) != 3 or shape[1] != dim or shape[2] != dim:
        raise ValueError(
            f"observables must have the shape [G, {dim}, {dim}] for a state of dimension {dim}, got {list(shape)}"
        )
    if isinstance(observables, DensityMatrix):
        sizes = observables._intact()._size()
        if reads_observables_as_kets(observables):
            kets, weights = observables._terms()
            vectors = pure.map_factors(kets, lambda factor: factor.expand(*weights.shape, -1).flatten(0, 1))
            found = (measure(rho, vectors).unflatten(-1, weights.shape) * weights).sum(-1)
            return confine(found, product_of_sizes(rho._size(), _largest(sizes)))
        matrices = observables._matrices()
    else:
        matrices = as_complex(observables)
        # The trace is zero for an observable such as Pauli's, whose small negative values must stay.
        sizes = trace_of(matrices.detach()).minimum(torch.linalg.matrix_norm(matrices.detach()))
    found = rho._read(lambda part: _expect_matrices(part, matrices))
    return confine(found, product_of_sizes(rho._size(), _largest(sizes)))


def _largest(sizes: Tensor | None) -> Tensor | None:
    return None if sizes is None else torch.nn.functional.pad(sizes, (0, 1)).amax()


def product_of_sizes(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """What rounding is relative to in a trace of two states' product."""
    return second if first is None else first if second is None else first * second


def _expect_matrices(rho: DensityMatrix, observables: Tensor) -> Tensor:
    count, dim, _ = observables.shape
    if rho.num_kets is not None and known(rho.num_kets * count < dim):  # the images of the kets are smaller than ρ
        rows, weights = rho._rows()
        kets = pure.written_out(rows)
        images = parts(kets @ observables.flatten(0, 1).mT).flatten(-2).unflatten(-1, (count, 2 * dim))
        return contract("...rk,...rgk->...g", weights.unsqueeze(-1) * parts(kets).flatten(-2), images)
    hermitian = hermitian_part(observables)
    if known(count >= _PACK_FROM):
        return contract("...k,gk->...g", _packed(rho.to_dense()), _packed(hermitian))
    return contract("...k,gk->...g", _entries(rho._matrices()), _entries(hermitian))


def _transitions(first: Pure, second: Pure) -> Tensor:
    """|⟨ψ_r|φ_s⟩|² of rows, `[..., R, S]`, factor by factor where both are products."""
    factored = pure.block_by_block(_transitions, first, second)
    if factored is not None:
        return factored
    kets = pure.written_out(first)
    bras = (kets if second is first else pure.written_out(second)).conj()
    return squared_modulus(contract("...rd,...sd->...rs", kets, bras))


def _trace_of_product(a: DensityMatrix, b: DensityMatrix) -> Tensor:
    dim, ours, theirs = a.shape[-1], a.num_kets, b.num_kets
    if ours is not None and theirs is not None and not known(ours * theirs > dim * dim):
        first, first_weights = a._rows()
        second, second_weights = (first, first_weights) if b is a else b._rows()
        return (first_weights.unsqueeze(-1) * _transitions(first, second) * second_weights.unsqueeze(-2)).sum((-2, -1))
    for few, other in ((a, b), (b, a)):
        if few.num_kets is not None and known(few.num_kets < dim):
            rows, weights = few._rows()
            kets = pure.written_out(rows)
            images = contract("...ij,...rj->...ri", other._matrices(), kets)
            return (weights * (parts(images) * parts(kets)).sum((-2, -1))).sum(-1)
    entries = _entries(a._to_dense())  # one Hermitian side leaves only the Hermitian part of the other
    return contract("...k,...k->...", entries, entries if b is a else _entries(b._matrices()))


def _overlap(a: DensityMatrix, b: DensityMatrix) -> Tensor:
    size = a._size()
    return confine(
        _trace_of_product(a, b).unsqueeze(-1), product_of_sizes(size, size if b is a else b._size())
    ).squeeze(-1)


def overlap(a: State, b: State) -> Tensor:
    """Take tr(ρσ), which for pure states is |⟨ψ|φ⟩|². Mixtures of few kets are compared through their Gram matrix.

    Args:
        a: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        b: another; the batch axes broadcast, so `overlap(a[:, None], b[None])` compares all pairs.

    Returns:
        Real `[...]`.

    Example:
        >>> import torch
        >>> overlap(torch.tensor([1.0, 0.0]), torch.tensor([1, 1j]))
        tensor(0.5000)
    """
    rho, sigma = as_density("a", a), as_density("b", b)
    check_pair("a", rho, "b", sigma)
    return _overlap(rho, sigma)


def purity(rho: State) -> Tensor:
    """Take tr ρ², which runs from 1/D for the maximally mixed state to one for a pure state.

    Args:
        rho: a `DensityMatrix` `[..., D, D]` or a composite pure state. A bare tensor raises `TypeError`.

    Returns:
        Real `[...]`.

    Example:
        >>> import torch
        >>> purity(DensityMatrix.from_dense(torch.eye(4) / 4))
        tensor(0.2500)
    """
    state = as_matrix_state("rho", rho)
    return _overlap(state, state)
