"""The state that is left when a subsystem is found in a given ket."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.functional.subsystems import checked_dims, checked_positions
from qlayers.ops.kets.project import PROJECT
from qlayers.ops.linalg.matmul import matmul, rows_times
from qlayers.ops.linalg.unit_trace import UNIT_TRACE, inverse_of
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.runtime import checks, plan
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, known, may_hold, squared_modulus
from qlayers.states import Dense, DensityMatrix, ProductState, Pure, State, local, meeting, pure
from qlayers.states.batched import keep
from qlayers.states.density import as_density
from qlayers.states.weighted import from_rows


def _project_matrices(matrices: Tensor, ket: Tensor, dims: list[int], on: list[int]) -> DensityMatrix:
    rest = local.others(dims, on)
    side, (on_columns, rest_columns) = local.size_of(dims, rest), [[len(dims) + i for i in x] for x in (on, rest)]
    blocks = local.regrouped(matrices.flatten(-2), dims + dims, on, rest + on_columns + rest_columns)
    half = rows_times(ket.conj(), blocks).unflatten(-1, (side, ket.shape[-1], side))
    return Dense((half * ket[..., None, :, None]).sum(-2))


def _project_kets(rows: Pure, weights: Tensor, ket: Tensor, dims: list[int], on: list[int]) -> DensityMatrix:
    rest = local.others(dims, on)
    if isinstance(rows, ProductState) and on and rest:
        blocks = [rows.factors[ours] for ours, _ in pure.common_blocks(rows.dims, dims)]
        if len(blocks) == len(dims):  # each subsystem is made of whole factors
            found, left = [pure.product_of([x for i in group for x in blocks[i]]) for group in (on, rest)]
            shares = squared_modulus(matmul(pure.written_out(found), ket.conj().unsqueeze(-1)).squeeze(-1))
            return from_rows(left, weights * shares)
    kets = pure.written_out(rows)
    count, side = kets.shape[-2], local.size_of(dims, rest)
    # Many kets against one state then make one matrix product.
    columns = local.regrouped(kets.flatten(-2), [count, *dims], [i + 1 for i in on], [0, *[i + 1 for i in rest]])
    state = from_rows(rows_times(ket.conj(), columns).unflatten(-1, (count, side)), weights)
    return state if plan.counts_calls(ket) else state._settled()  # a reader's own call can form the matrices


def _suits_one_pass(rho: DensityMatrix, kets: int, dims: list[int], on: list[int]) -> bool:
    """One mixture against many kets, which leave small matrices. On a GPU, torch's product is the better."""
    if not on or on != list(range(on[0], on[-1] + 1)) or not rho._held.is_cpu or not meeting.is_plain(rho):
        return False
    side = local.size_of(dims, local.others(dims, on))
    small = known(side <= 8) or (known(side <= 16) and rho.num_kets is not None and known(side <= 2 * rho.num_kets))
    return small and known(math.prod(rho.batch_shape) == 1) and not known(kets < 2)


def _project_in_one_pass(rho: DensityMatrix, kets: Tensor, dims: list[int], on: list[int]) -> DensityMatrix:
    scaled, sizes = rho._is_true, (math.prod(dims[: on[0]]), kets.shape[-1], math.prod(dims[on[-1] + 1 :]))
    rows, *weighing = meeting.mixture_of(rho, scaled, False).shaped(())
    assert rows is not None
    vectors = kets if kets.ndim > len(rho.batch_shape) else kets[(None,) * (len(rho.batch_shape) + 1 - kets.ndim)]
    arguments = vectors, rows.unflatten(-1, sizes), *weighing, "trace" if scaled else "length"
    return Dense(run_in_any_precision(PROJECT, *arguments), hermitian=True)


def _without_interference(rho: DensityMatrix, ket: Pure, dims: list[int], on: list[int]) -> Tensor:
    """The probability if no terms cancelled, to which its rounding is relative."""
    if rho.num_kets is None:
        diagonal = rho._matrices().real.diagonal(0, -2, -1).abs()
    else:
        rows, weights = rho._rows()
        diagonal = (weights.abs().unsqueeze(-1) * squared_modulus(pure.written_out(rows))).sum(-2)
    marginal = local.regrouped(diagonal, dims, on, local.others(dims, on)).sum(-1)
    return (marginal * squared_modulus(pure.unit_kets(ket))).sum(-1)


@entry
def condition(state: State, ket: Pure, dims: Sequence[int], on: int | Sequence[int]) -> tuple[DensityMatrix, Tensor]:
    """Find a subsystem in the ket φ: the others are left in ⟨φ|ρ|φ⟩ / p, where p = tr ⟨φ|ρ|φ⟩ is the probability.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        ket: φ, a pure state `[..., dims[on]]`; the batch axes broadcast, and its length does not matter.
        dims: the dimension of each subsystem, first slowest as in `torch.kron`; their product is D.
        on: the position of the subsystem in `dims`, or several, in the order that they have in the ket.

    Returns:
        The `DensityMatrix` of the other subsystems, at trace one, and the probability `[...]`. Both are zero for an
        outcome that cannot occur, or only by rounding.

    Example:
        >>> import torch
        >>> rho, p = condition(torch.tensor([1.0, 0, 0, 1]), torch.tensor([0.6, 0.8]), dims=(2, 2), on=0)
        >>> rho.to_dense().real, p
        (tensor([[0.3600, 0.4800],
                [0.4800, 0.6400]]), tensor(0.5000))
    """
    rho, found = as_density("state", state), pure.as_pure("ket", ket)
    sizes = checked_dims(dims, rho._dim)
    positions = checked_positions("on", on, len(sizes))
    checks.compatible("ket", pure.held(found), "state", rho._held)
    if found.shape[-1] != local.size_of(sizes, positions):
        raise ValueError(
            f"ket must have the shape [..., {local.size_of(sizes, positions)}], for subsystems {positions} of dims "
            f"{sizes}, got {list(found.shape)}"
        )
    batch = broadcast("state and ket", rho.batch_shape, found.shape[:-1])
    count, dim, states, pairs = rho.num_kets, rho._dim, math.prod(rho.batch_shape), math.prod(batch)
    rounding = 4 * torch.finfo(rho.dtype).eps
    through_matrices = count is None or known(2 * (states * count + pairs) * dim < pairs * count)
    if through_matrices:
        left = _project_matrices(rho._matrices(), pure.unit_kets(found), sizes, positions)
    elif isinstance(found, Tensor) and _suits_one_pass(rho, pairs, sizes, positions):
        left = _project_in_one_pass(rho, found, sizes, positions)
    else:
        left = _project_kets(*rho._rows(), pure.unit_kets(found), sizes, positions)
    probability, floor = left._trace(), rounding if through_matrices else rounding**2
    size = probability.detach().abs()
    if may_hold(size <= (floor if rho._is_true else 2 * dim * floor * rho._magnitude())):
        lost = size <= floor * _without_interference(rho.detach(), found.detach(), sizes, positions)
        left, probability = left._cleared(~lost), probability - torch.where(lost, probability.detach(), 0)
    if isinstance(left, Dense):
        left = Dense(run_in_any_precision(UNIT_TRACE, left.matrix), left.hermitian)
    else:
        left = keep(left._scaled(inverse_of(probability)))
    return left, confine(probability.unsqueeze(-1), rho._size).squeeze(-1)
