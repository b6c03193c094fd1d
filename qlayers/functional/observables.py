"""Traces of products: expectation values, overlap and purity."""

import math

import torch
from torch import Tensor

from qlayers.backends import native
from qlayers.functional.measuring import measure
from qlayers.ops.kets.gram import GRAM
from qlayers.ops.linalg.matmul import MATMUL, matmul, rows_times
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime import checks, plan
from qlayers.runtime.entry import entry
from qlayers.runtime.record import Operation
from qlayers.runtime.tensors import (
    broadcast,
    contract,
    known,
    may_hold,
    parts,
    runs_eagerly,
    squared_modulus,
    squared_norm,
    trace_of,
)
from qlayers.states import Dense, DensityMatrix, Pure, Reduced, Shared, State, channels, meeting, pure
from qlayers.states.density import as_density, as_matrix_state, check_pair
from qlayers.states.pure import as_complex

_PACK_FROM = 128  # observables, from which halving the product pays for the pass that packs dense matrices


def _entries(matrices: Tensor) -> Tensor:
    """Real vectors whose dot product is Re tr(A†B)."""
    return parts(matrices).flatten(-3)


def _dots(first: Tensor, second: Tensor) -> Tensor:
    """Along the last axis. Where the batches broadcast against each other, that is one matrix product."""
    if plan.counts_calls(first) and first.ndim == second.ndim:
        ours, theirs = first.shape[:-1], second.shape[:-1]
        if ours == theirs:
            return (first * second).sum(-1)
        if len(ours) == 2 and ours[1] == theirs[0] == 1:  # all pairs
            return matmul(first.squeeze(1), second.squeeze(0).mT)
    return matmul(first.unsqueeze(-2), second.unsqueeze(-1)).squeeze((-2, -1))


def reads_observables_as_kets(observables: DensityMatrix) -> bool:
    return observables.num_kets is not None and known(4 * observables.num_kets <= observables._dim)


@entry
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
    if not isinstance(observables, DensityMatrix):
        observables = as_complex(observables)
    elif reads_observables_as_kets(observables._intact()):
        kets, weights = observables._terms()
        vectors = pure.map_factors(kets, lambda factor: factor.expand(*weights.shape, -1).flatten(0, 1))
        return _confined((measure(rho, vectors).unflatten(-1, weights.shape) * weights).sum(-1), rho, observables)
    rho, pulled = rho._pulled_back(observables)
    return _confined(rho._read(lambda part: _expect_matrices(part, pulled)), rho, pulled)


def _confined(values: Tensor, rho: DensityMatrix, observables: Tensor | DensityMatrix) -> Tensor:
    def size() -> Tensor | None:
        if isinstance(observables, DensityMatrix):
            sizes = observables._size()
        else:  # the trace is zero for an observable such as Pauli's, whose small negative values must stay
            sizes = trace_of(observables.detach()).minimum(
                torch.linalg.vector_norm(_entries(observables.detach()), dim=-1)
            )
        return product_of_sizes(rho._size(), None if sizes is None else torch.nn.functional.pad(sizes, (0, 1)).amax())

    return confine(values, size)


def product_of_sizes(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """What rounding is relative to in a trace of two states' product."""
    return second if first is None else first if second is None else first * second


def _expect_matrices(rho: DensityMatrix, given: Tensor | DensityMatrix) -> Tensor:
    observables = Dense(given) if isinstance(given, Tensor) else given
    count, dim, _ = observables.shape
    if rho.num_kets is not None and known(rho.num_kets * count < dim):  # the images of the kets are smaller than ρ
        rows, weights = rho._rows()
        kets = pure.written_out(rows)
        images = (
            parts(matmul(kets, observables._matrices().flatten(0, 1).mT)).flatten(-2).unflatten(-1, (count, 2 * dim))
        )
        return contract("...rk,...rgk->...g", weights.unsqueeze(-1) * parts(kets).flatten(-2), images)
    if rho.num_kets is not None or known(count >= _PACK_FROM):
        ours, theirs = rho._packed().flatten(-2), observables._packed().flatten(-2)
    else:
        ours, theirs = _entries(rho._matrices()), _entries(observables._to_dense())
    return rows_times(ours, theirs.mT)


def _transitions(first: Pure, second: Pure) -> Tensor:
    """|⟨ψ_r|φ_s⟩|² of rows, `[..., R, S]`, factor by factor where both are products."""
    factored = pure.block_by_block(_transitions, first, second)
    if factored is not None:
        return factored
    kets = pure.written_out(first)
    return squared_modulus(matmul(kets, (kets if second is first else pure.written_out(second)).mH))


def _cheapest_way(
    batches: tuple[tuple[int, ...], ...],
    dim: int,
    ours: int,
    theirs: int | None,
    same: bool,
    fused: bool,
    device: torch.device,
) -> str:
    """Through the "kets" of both, by "applying" their matrices to our kets, or through "packed" matrices."""
    pairs, count, others = math.prod(broadcast("a and b", *batches)), math.prod(batches[0]), math.prod(batches[1])
    if known(pairs == 0):
        return "packed"
    shared, left, right = count * others // pairs, pairs // others, pairs // count
    packing: list[tuple[Operation, dict[str, int]]] = [(GRAM, {"batch": count, "tokens": ours, "dim": dim})]
    if not same:
        packing.append((GRAM, {"batch": others, "tokens": theirs or 0, "dim": dim}))
    packing.append((MATMUL, {"batch": shared, "rows": left, "terms": dim * dim, "columns": right, "parts": 1}))
    # The second step stands for the passes of plain torch over what the product gives.
    sizes = {"batch": shared, "rows": left * ours, "terms": dim, "columns": right * (dim if theirs is None else theirs)}
    direct = [(MATMUL, sizes), (MATMUL, sizes | {"terms": 0, "parts": 1 if fused else 16})]
    if fused:
        around = plan.cost_of_calls(device, fused=1)
    else:
        taken = 1 if same or theirs is None else 2
        around = taken * channels.cost_of_rows(device) + plan.cost_of_calls(device, launches=12)
    if plan.cost_of(packing, device) < plan.cost_of(direct, device) + around:
        return "packed"
    return "applying" if theirs is None else "kets"


@plan.remembered
def _planned(
    batches: tuple[tuple[int, ...], ...],
    counts: tuple[int | None, ...],
    dim: int,
    same: bool,
    fusable: bool,
    device: torch.device,
) -> tuple[bool, str, int | None]:
    """Whether the states change places, the way, and for the fused operation the leading axes that they share."""
    (ours, theirs), swap, axes = counts, counts[0] is None, None
    if fusable and ours is not None and theirs is not None and meeting.suits(device, ours, theirs):
        axes = meeting.shared_axes(batches[0], batches[1], theirs * dim)
        if axes is None:
            axes = meeting.shared_axes(batches[1], batches[0], ours * dim)
            swap = axes is not None
    if swap:
        ours, theirs, batches = theirs, ours, batches[::-1]
    if ours is None:
        return False, "packed", None
    return swap, _cheapest_way(batches, dim, ours, theirs, same, axes is not None, device), axes


def _trace_of_product(a: DensityMatrix, b: DensityMatrix) -> Tensor:
    same, fusable = a is b, not (isinstance(a, Shared) or isinstance(b, Shared))  # shared kets would be copied
    batches, counts = (a.batch_shape, b.batch_shape), (a.num_kets, b.num_kets)
    swap, way, axes = _planned(batches, counts, a._dim, same, fusable, a.device)
    a, b = (b, a) if swap else (a, b)
    if way == "kets" and axes is not None:
        a = a._unpooled()
        b = a if same else b._unpooled()
        if meeting.is_plain(a) and meeting.is_plain(b):
            return meeting.overlaps(a, b, broadcast("a and b", *batches), axes)
    if way == "packed" and same and isinstance(a, Reduced) and plan.counts_calls(a._held):
        return squared_norm(a._matrices().flatten(-2))  # they are Hermitian as they come, so packing would gain nothing
    if way == "packed":
        packed = a._packed().flatten(-2)
        return _dots(packed, packed if b is a else b._packed().flatten(-2))
    real = way == "kets" and meeting.is_real(a) and meeting.is_real(b)
    first, weights = meeting.real_rows(a) if real else a._rows()
    if way == "applying":
        kets = pure.written_out(first)
        return (weights * (parts(matmul(kets, b._matrices().mT)) * parts(kets)).sum((-2, -1))).sum(-1)
    second, other_weights = (first, weights) if b is a else meeting.real_rows(b) if real else b._rows()
    return ((_transitions(first, second) * other_weights.unsqueeze(-2)).sum(-1) * weights).sum(-1)


def _overlap(a: DensityMatrix, b: DensityMatrix) -> Tensor:
    found = _trace_of_product(a, b)
    if meeting.is_bare(a) and meeting.is_bare(b):  # no bound above; only packed matrices can round to below zero
        return (
            found if runs_eagerly(found) and native.surely_not_negative(found) else found - found.detach().clamp_max(0)
        )

    def size() -> Tensor | None:
        if not (a._is_true and b._is_true) and not may_hold(found < 0):  # only a negative value needs the traces
            return found.new_zeros(())
        return product_of_sizes(a._size(), b._size())

    return confine(found.unsqueeze(-1), size).squeeze(-1)


@entry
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


@entry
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
