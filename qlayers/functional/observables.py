"""Traces of products: expectation values, overlap and purity."""

import math

import torch
from torch import Tensor

from qlayers.functional.measuring import measure
from qlayers.ops.confine import confine
from qlayers.ops.gram import GRAM
from qlayers.ops.matmul import MATMUL, matmul
from qlayers.runtime import checks, plan
from qlayers.runtime.record import Operation
from qlayers.runtime.tensors import broadcast, contract, known, parts, squared_modulus, trace_of
from qlayers.states import Dense, DensityMatrix, Pure, State, pure
from qlayers.states.density import as_density, as_matrix_state, check_pair
from qlayers.states.pure import as_complex

_PACK_FROM = 64  # observables, from which halving the product pays for the pass that packs dense matrices


def _entries(matrices: Tensor) -> Tensor:
    """Real vectors whose dot product is Re tr(A†B)."""
    return parts(matrices).flatten(-3)


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """Along the last axis. Where the batches broadcast against each other, that is one matrix product."""
    return matmul(first.unsqueeze(-2), second.unsqueeze(-1)).squeeze((-2, -1))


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
    rho, matrices = rho._pulled_back(matrices)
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
        images = parts(matmul(kets, observables.flatten(0, 1).mT)).flatten(-2).unflatten(-1, (count, 2 * dim))
        return contract("...rk,...rgk->...g", weights.unsqueeze(-1) * parts(kets).flatten(-2), images)
    if rho.num_kets is not None or known(count >= _PACK_FROM):
        ours, theirs = rho._packed().flatten(-2), Dense(observables)._packed().flatten(-2)
    else:
        ours, theirs = _entries(rho._matrices()), _entries(Dense(observables)._to_dense())
    return matmul(ours.unsqueeze(-2), theirs.mT).squeeze(-2)


def _transitions(first: Pure, second: Pure) -> Tensor:
    """|⟨ψ_r|φ_s⟩|² of rows, `[..., R, S]`, factor by factor where both are products."""
    factored = pure.block_by_block(_transitions, first, second)
    if factored is not None:
        return factored
    kets = pure.written_out(first)
    return squared_modulus(matmul(kets, (kets if second is first else pure.written_out(second)).mH))


def _cheapest_way(a: DensityMatrix, b: DensityMatrix) -> str:
    """Through the "kets" of both, by "applying" the matrices of b to the kets of a, or through "packed" matrices."""
    dim, ours, theirs = a._dim, a.num_kets, b.num_kets
    if ours is None:
        return "packed"
    pairs = math.prod(broadcast("a and b", a.batch_shape, b.batch_shape))
    count, others = math.prod(a.batch_shape), math.prod(b.batch_shape)
    if known(pairs == 0):
        return "packed"
    shared, left, right = count * others // pairs, pairs // others, pairs // count
    packing: list[tuple[Operation, dict[str, int]]] = [(GRAM, {"batch": count, "tokens": ours, "dim": dim})]
    if b is not a:
        packing.append((GRAM, {"batch": others, "tokens": theirs or 0, "dim": dim}))
    packing.append((MATMUL, {"batch": shared, "rows": left, "terms": dim * dim, "columns": right, "parts": 1}))
    # The second step stands for the passes of plain torch over what the product gives.
    sizes = {"batch": shared, "rows": left * ours, "terms": dim, "columns": right * (dim if theirs is None else theirs)}
    direct = [(MATMUL, sizes), (MATMUL, sizes | {"terms": 0, "parts": 16})]
    if plan.cost_of(packing, a.device) < plan.cost_of(direct, a.device):
        return "packed"
    return "applying" if theirs is None else "kets"


def _trace_of_product(a: DensityMatrix, b: DensityMatrix) -> Tensor:
    if a.num_kets is None and b.num_kets is not None:
        a, b = b, a
    way = _cheapest_way(a, b)
    if way == "packed":
        packed = a._packed().flatten(-2)
        return _dots(packed, packed if b is a else b._packed().flatten(-2))
    first, weights = a._rows()
    if way == "applying":
        kets = pure.written_out(first)
        return (weights * (parts(matmul(kets, b._matrices().mT)) * parts(kets)).sum((-2, -1))).sum(-1)
    second, other_weights = (first, weights) if b is a else b._rows()
    return ((_transitions(first, second) * other_weights.unsqueeze(-2)).sum(-1) * weights).sum(-1)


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
