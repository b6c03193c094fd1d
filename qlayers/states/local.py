"""Operators that act on some subsystems and leave the others alone. No Kronecker product is formed."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops.linalg.apply_local_gate import APPLY_LOCAL_GATE
from qlayers.ops.linalg.matmul import matmul
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import broadcast, expand, known
from qlayers.states import pure
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.weighted import from_rows

_SMALL = 16  # the side of a gate, above which the matrix product pays for copying the kets into its order


def size_of(dims: Sequence[int], positions: Sequence[int]) -> int:
    return math.prod([dims[position] for position in positions])


def others(dims: Sequence[int], positions: Sequence[int]) -> list[int]:
    return [position for position in range(len(dims)) if position not in positions]


def regrouped(kets: Tensor, dims: Sequence[int], *groups: Sequence[int]) -> Tensor:
    """`[..., D]` with one axis for each group of subsystems."""
    order, leading = [position for group in groups for position in group], kets.ndim - 1
    # Subsystems that stay neighbours move as one, since a GPU copies tensors of at most 25 axes.
    runs = _runs(order)
    rising = sorted(runs)
    split = kets.unflatten(-1, [size_of(dims, run) for run in rising])
    moved = split.permute([*range(leading), *[leading + rising.index(run) for run in runs]])
    return moved.reshape(*kets.shape[:-1], *[size_of(dims, group) for group in groups])


def _runs(positions: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for position in positions:
        if runs and runs[-1][-1] + 1 == position:
            runs[-1].append(position)
        else:
            runs.append([position])
    return runs


def _in_rising_order(gate: Tensor, dims: list[int], on: list[int]) -> Tensor:
    sizes, order = [dims[position] for position in on], [on.index(position) for position in sorted(on)]
    return gate if on == sorted(on) else regrouped(regrouped(gate, sizes, order).mT, sizes, order).mT


def _in_one_pass(kets: Tensor, gate: Tensor, dims: list[int], runs: list[list[int]]) -> Tensor:
    batch = broadcast("the state and the operator", kets.shape[:-1], gate.shape[:-2])
    shape = [1] * (len(batch) + 2 - gate.ndim) + list(gate.shape[:-2])
    axes = len(batch)
    while axes and known(shape[axes - 1] == 1):  # the kets along these share a gate
        axes -= 1
    gates = expand(gate.reshape(*shape[:axes], *gate.shape[-2:]), batch[:axes], 2)
    ends = [end for run in runs for end in (run[0], run[-1] + 1)]
    before, *rest = [math.prod(dims[start:end]) for start, end in itertools.pairwise([0, *ends, len(dims)])]
    sizes = rest if len(runs) == 2 else [rest[0], 1, 1, rest[1]]
    count = math.prod(batch[:axes])
    state = expand(kets, batch, 1).reshape(count, math.prod(batch[axes:]) * before, *sizes)
    found = run_in_any_precision(APPLY_LOCAL_GATE, state, gates.reshape(count, *gate.shape[-2:]))
    return found.reshape(*batch, kets.shape[-1])


def on_kets(kets: Tensor, operator: Tensor, dims: list[int], on: list[int]) -> Tensor:
    """Apply `[..., d_out, d]` to `[..., D]`. An output of another dimension stands where the earliest of `on` stood."""
    (dim_out, dim), runs, rest = operator.shape[-2:], _runs(sorted(on)), others(dims, on)
    if dim_out == dim and 1 <= len(runs) <= 2 and not known(dim > _SMALL):
        return _in_one_pass(kets, _in_rising_order(operator, dims, on), dims, runs)
    images = matmul(regrouped(kets, dims, rest, on), operator.mT).flatten(-2)
    if dim_out == dim:
        order = rest + on
        return regrouped(images, [dims[i] for i in order], [order.index(i) for i in range(len(dims))])
    place = min(on, default=0)
    return regrouped(images, [size_of(dims, rest[:place]), size_of(dims, rest[place:]), dim_out], [0, 2, 1])


def _on_matrices(matrices: Tensor, kraus: Tensor, dims: list[int], on: list[int]) -> Tensor:
    """A matrix is a ket of twice the subsystems: K acts on those of its rows, and conj(K) on those of its columns."""
    (count, dim_out, dim), of_columns = kraus.shape[-3:], [len(dims) + position for position in on]
    side, entries = size_of(dims, others(dims, on)) * dim_out, matrices.flatten(-2)
    one_pass = known(dim * dim <= _SMALL) and len(_runs(sorted(on))) == 1
    if dim_out == dim and (one_pass or known(dim <= 2 * count)):
        joint = torch.einsum("...kia,...kjb->...ijab", kraus, kraus.conj()).flatten(-2).flatten(-3, -2)
        return on_kets(entries, joint, dims + dims, on + of_columns).unflatten(-1, (side, side))
    half = on_kets(entries.unsqueeze(-2), kraus.conj(), dims + dims, of_columns)
    whole = on_kets(half, kraus, [*dims, side], on)
    return (whole.squeeze(-2) if known(count == 1) else whole.sum(-2)).unflatten(-1, (side, side))


def apply(rho: DensityMatrix, kraus: Tensor, dims: list[int], on: list[int]) -> DensityMatrix:
    """The channel `[..., K, d_out, d]`, applied to each state by itself."""
    count = kraus.shape[-3]
    if rho.num_kets is None or known(rho.num_kets * count > 2 * rho._dim):
        return Dense(_on_matrices(rho._matrices(), kraus, dims, on))
    rows, weights = rho._rows()
    images = on_kets(pure.written_out(rows)[..., None, :, :], kraus.unsqueeze(-3), dims, on)
    weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, weights.shape[-1])
    found = from_rows(images.flatten(-3, -2), weights.flatten(-2))
    return found if known(count == 1) else found._settled()
